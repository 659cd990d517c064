# @package _global_
# Two batches of each stage.
trainer:
  fast_dev_run: 2
