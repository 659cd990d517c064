"""An earlier spelling of `mart.evaluation.journal`."""

from mart.evaluation.journal import Journal

__all__ = ["Journal"]
