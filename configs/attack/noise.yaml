# The control: a random change that uses the whole budget.
noise:
  _target_: mart.attacks.noise
  eps: 8
  norm: linf
  masked: false
  save_images: 16
