# The attack whose figures are meant to be quoted. max_gradients is for comparisons at equal effort.
standard:
  _target_: mart.attacks.standard
  eps: 8
  max_gradients: null
  objective: null # or hide
  classes: null
  save_images: 16
