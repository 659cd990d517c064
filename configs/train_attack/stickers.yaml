# Against standard_patch: a new sticker for each image, on half of the objects and elsewhere.
stickers:
  _target_: mart.attacks.stickers
  classes: null # all
  size: 0.2 # of the box's diagonal
  share: 0.5
  decoys: true
  steps: 1
  step_size: 64
  objective: loss
  clean_share: 0.0
  warmup_steps: 0
