defaults: [csv, tensorboard]
