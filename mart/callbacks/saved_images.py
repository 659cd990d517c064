"""An earlier spelling of `mart.evaluation.saved_images`."""

from mart.evaluation.saved_images import SavedImages

__all__ = ["SavedImages"]
