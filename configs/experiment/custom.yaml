# @package _global_
# Your own data: set root and annFile of datamodule.train_dataset, val_dataset and test_dataset.
task_name: custom
