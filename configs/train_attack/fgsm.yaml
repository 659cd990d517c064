# The cheap form: one step from a random start, without which a model learns to hide its gradient.
defaults: [/attack/fgsm@_here_, _self_]

fgsm:
  random_start: true
  clean_share: 0.0
  warmup_steps: 0
