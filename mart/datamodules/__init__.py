"""Splits and their loaders."""

from mart.datamodules.detection import DetectionDataModule
from mart.evaluation.batches import collate

__all__ = ["DetectionDataModule", "collate"]
