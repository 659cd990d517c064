# COCO's test labels are not public, so val2017 is the test split and nothing chooses a checkpoint.
defaults: [custom, _self_]

ims_per_batch: 16
train_dataset:
  root: ${paths.data_dir}/coco/train2017
  annFile: ${paths.data_dir}/coco/annotations/instances_train2017.json
test_dataset:
  root: ${paths.data_dir}/coco/val2017
  annFile: ${paths.data_dir}/coco/annotations/instances_val2017.json
