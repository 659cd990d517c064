# eps is the Euclidean length of the whole change, in levels.
pgd_l2:
  _target_: mart.attacks.pgd
  eps: 255
  norm: l2
  masked: false
  steps: 10
  step_size: null
  restarts: 1
  draws: null
  gradient: null
  objective: loss
  classes: null
  stepper: sign
  random_start: true
  keep: objective
  labels: truth
  depth_eps_m: null
  save_images: 16
