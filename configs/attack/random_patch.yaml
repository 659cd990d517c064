# The control for patches: random colours in the same place. A null place or size follows theirs.
random_patch:
  _target_: mart.attacks.random_patch
  placement: null
  size: null
  resolution: null
  steps: 0
  objective: loss
  keep: last
  save_images: 16
