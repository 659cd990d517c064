_target_: mart.metrics.MeanAveragePrecision
