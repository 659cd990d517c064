_target_: mart.datamodules.DetectionDataModule
ims_per_batch: 2 # over all ranks
num_workers: null # none on a CPU; for a GPU, as many as the cores allow
flip: true
synthesize_if_missing: false
train_dataset: { root: null, annFile: null, modalities: null }
val_dataset: { root: null, annFile: null, modalities: null }
test_dataset: { root: null, annFile: null, modalities: null }
