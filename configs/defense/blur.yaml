blur:
  _target_: mart.detectors.Blur
  sigma: 1 # in pixels
  gradient: auto # or true, straight_through, unmasked
