_target_: mart.metrics.TorchmetricsMAP
