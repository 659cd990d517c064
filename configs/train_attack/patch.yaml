defaults: [/attack/patch@_here_, _self_]

patch:
  clean_share: 0.0
  warmup_steps: 0
