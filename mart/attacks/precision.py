"""An earlier spelling of `mart.attacks.smooth_ap`."""

from mart.attacks.smooth_ap import Erode, Flood, Outrank

__all__ = ["Erode", "Flood", "Outrank"]
