defaults: [/attack/noise@_here_, _self_]

noise:
  eps: 8
  clean_share: 0.0
  warmup_steps: 0
