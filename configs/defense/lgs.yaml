lgs:
  _target_: mart.detectors.LocalGradientSmoothing
  strength: 2.3
  window: 15 # its side, in pixels
  overlap: 5
  threshold: 0.1 # of a window's mean gradient magnitude, from 0 to 1
  gradient: auto # or true, straight_through, unmasked
