# Armory's published CARLA patch attack.
armory_patch:
  _target_: mart.attacks.patch
  placement: corners
  resolution: null
  enlarge: 0.06 # 3% on each side
  shade: true
  steps: 500
  step_size: 12.75
  restarts: 1
  draws: null
  gradient: null
  objective: loss
  classes: null
  stepper: adam
  random_start: true
  keep: last
  labels: truth
  depth_eps_m: null
  save_images: 16
