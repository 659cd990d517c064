"""The LightningModule, and what it needs to train and to keep score."""

from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard
from mart.models.lit_modular import LitModular
from mart.models.optimizers import Optimization

__all__ = ["ImageResult", "LitModular", "Optimization", "Outcome", "Scoreboard"]
