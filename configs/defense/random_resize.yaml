random_resize:
  _target_: mart.detectors.RandomResize
  smallest: 0.8 # as a share of the size
  gradient: auto # or true, straight_through, unmasked
