"""The engine: from batches to outcomes, scores, a journal, saved images and results.

It knows neither Lightning nor Hydra. `evaluate` and `LitModular` are its two clients.
"""

from mart.evaluation.call import evaluate
from mart.evaluation.results import Results

__all__ = ["Results", "evaluate"]
