# Made on a surrogate, which is a run folder, a file of weights or a pretrained model's name.
transfer:
  _target_: mart.attacks.transfer
  surrogate: ???
  eps: 8
  steps: 40
  save_images: 16
