"""The engine: from batches to outcomes, scores, a journal, saved images and results.

It knows neither Lightning nor Hydra. `evaluate` and `LitModular` are its two clients.
"""

from mart.evaluation.call import evaluate
from mart.evaluation.evaluator import Evaluator, OutcomeStore
from mart.evaluation.results import Results
from mart.evaluation.scoreboard import ImageResult, Outcome, Scoreboard
from mart.evaluation.store.folder import RunFolder

__all__ = [
    "Evaluator",
    "ImageResult",
    "Outcome",
    "OutcomeStore",
    "Results",
    "RunFolder",
    "Scoreboard",
    "evaluate",
]
