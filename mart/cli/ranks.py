"""An earlier spelling of `mart.ranks`."""

from mart.ranks import Ranks, first_host, launched_ranks

__all__ = ["Ranks", "first_host", "launched_ranks"]
