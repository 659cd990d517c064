jpeg:
  _target_: mart.detectors.Jpeg
  quality: 75
  gradient: auto # or true, straight_through, unmasked
