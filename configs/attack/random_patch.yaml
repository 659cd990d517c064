# The control for patches: random colours in the same place.
random_patch:
  _target_: mart.attacks.patch
  placement: auto
  size: 0.25
  resolution: null
  steps: 0
  objective: loss
  keep: last
  save_images: 16
