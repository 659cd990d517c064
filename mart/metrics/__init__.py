"""Detection metrics. They work from plain PyTorch code, on any number of ranks."""

from mart.metrics.average_precision import MeanAveragePrecision
from mart.metrics.base import DetectionMetric
from mart.metrics.bootstrap import bootstrap_intervals
from mart.metrics.flatten import flatten_metrics
from mart.metrics.torchmetrics_map import TorchmetricsMAP

__all__ = [
    "DetectionMetric",
    "MeanAveragePrecision",
    "TorchmetricsMAP",
    "bootstrap_intervals",
    "flatten_metrics",
]
