# standard_patch on the demo's vehicles, with a short fit.
defaults:
  - standard_patch

standard_patch:
  classes: [vehicle]
  max_gradients: 200
