device_stats:
  _target_: mart.callbacks.DeviceStatsMonitor
  enabled: true
  full: false
