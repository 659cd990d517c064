defaults: [/attack/mask@_here_, _self_]

mask:
  clean_share: 0.0
  warmup_steps: 0
