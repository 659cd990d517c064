"""Splits, samplers and loaders."""

from mart.datamodules.detection import DetectionDataModule, collate

__all__ = ["DetectionDataModule", "collate"]
