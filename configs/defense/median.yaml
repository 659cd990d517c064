median:
  _target_: mart.detectors.Median
  size: 3 # the window's side, in pixels
  gradient: auto # or true, straight_through, unmasked
