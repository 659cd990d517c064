"""The LightningModule, and what it needs to train."""

from mart.models.lit_modular import LitModular
from mart.models.optimizers import Optimization

__all__ = ["LitModular", "Optimization"]
