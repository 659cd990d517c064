bit_depth:
  _target_: mart.detectors.BitDepth
  bits: 4
