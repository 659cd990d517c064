# One patch on all objects of some classes, fitted on the training split unless a file is given.
standard_patch:
  _target_: mart.attacks.standard_patch
  classes: null # all
  size: 0.2 # of the box's diagonal; a list runs each
  max_gradients: null # 1,000 for the whole fit
  file: null
  width_cm: null # in print.pdf
  save_images: 16
