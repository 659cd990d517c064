noise:
  _target_: mart.detectors.Noise
  sigma: 8 # in 8-bit levels
  gradient: auto # or true, straight_through, unmasked
