"""An earlier spelling of `mart.callbacks.exports`."""

from mart.callbacks.exports import Examples

__all__ = ["Examples"]
