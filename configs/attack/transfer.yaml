# Made on a surrogate, which is a run folder, a file of weights or a pretrained model's name.
transfer:
  _target_: mart.attacks.transfer
  surrogate: ???
  eps: 8
  steps: 40
  objective: null # or hide
  classes: null
  save_images: 16
