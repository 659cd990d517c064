# @package attack
# A short fit on the demo's vehicles. The experiment can't set this, or attack= couldn't replace it.
defaults:
  - /attack/standard_patch@_here_

standard_patch:
  classes: [vehicle]
  max_gradients: 200
