# A random search that needs nothing but detections.
square:
  _target_: mart.attacks.square
  eps: 8
  queries: 1000
  objective: null # or hide
  classes: null
  save_images: 16
