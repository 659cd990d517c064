# The control: a random change that uses the whole budget. What is null follows the run's attacks.
noise:
  _target_: mart.attacks.noise
  eps: null
  norm: null
  masked: null
  save_images: 16
