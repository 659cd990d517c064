"""Lightning callbacks: the monitors that users choose, and what every run needs."""

from mart.callbacks.device_stats import DeviceStatsMonitor, get_device_stats
from mart.callbacks.speed import SpeedMonitor

__all__ = ["DeviceStatsMonitor", "SpeedMonitor", "get_device_stats"]
