"""An earlier spelling of `mart.evaluation.scoreboard`."""

from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard

__all__ = ["ImageResult", "Outcome", "Scoreboard"]
