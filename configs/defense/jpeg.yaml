jpeg:
  _target_: mart.detectors.Jpeg
  quality: 75
