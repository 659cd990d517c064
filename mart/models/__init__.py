"""The LightningModule, and what it needs to train and to keep score."""

from mart.models.lit_modular import LitModular
from mart.models.optimizers import Optimization
from mart.models.scoreboard import ImageResult, Outcome, Scoreboard

__all__ = ["ImageResult", "LitModular", "Optimization", "Outcome", "Scoreboard"]
