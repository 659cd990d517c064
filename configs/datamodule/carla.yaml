defaults: [custom, _self_]

train_dataset:
  root: ${paths.data_dir}/carla_over_obj_det/train
  annFile: ${.root}/kwcoco_annotations.json
  modalities: [rgb]
val_dataset:
  root: ${paths.data_dir}/carla_over_obj_det/val
  annFile: ${.root}/kwcoco_annotations.json
  modalities: ${..train_dataset.modalities}
test_dataset:
  root: ${paths.data_dir}/carla_over_obj_det/dev
  annFile: ${.root}/kwcoco_annotations.json
  modalities: ${..train_dataset.modalities}
