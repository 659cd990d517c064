defaults: [/attack/pgd@_here_, _self_]

pgd:
  clean_share: 0.0
  warmup_steps: 0
