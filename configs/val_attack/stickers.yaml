# A quick stand-in for standard_patch: a sticker made for each image, on all its objects.
stickers:
  _target_: mart.attacks.stickers
  classes: null # all
  size: 0.2 # of the box's diagonal
  steps: 5
  step_size: 64
  objective: hide
