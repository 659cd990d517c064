bit_depth:
  _target_: mart.detectors.BitDepth
  bits: 4
  gradient: auto # or true, straight_through, unmasked
