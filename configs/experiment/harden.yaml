# @package _global_
# Tests weights=, trains them against harden.eps on your data, tests them again and exports them.
defaults:
  - /harden.threat: linf

task_name: harden
datamodule:
  ims_per_batch: 4
  val_dataset: { limit: 50 } # each of them is attacked at every validation
