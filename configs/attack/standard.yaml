# The fixed cascade. max_gradients is for comparisons at equal effort.
standard:
  _target_: mart.attacks.standard
  eps: 8
  version: 3
  max_gradients: null
  save_images: 16
