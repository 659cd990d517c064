defaults: [/attack/noise@_here_, _self_]

noise:
  clean_share: 0.0
  warmup_steps: 0
