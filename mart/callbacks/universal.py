"""An earlier spelling of `mart.callbacks.exports`."""

from mart.callbacks.exports import UniversalFitting

__all__ = ["UniversalFitting"]
