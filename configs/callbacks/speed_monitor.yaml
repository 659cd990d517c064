speed_monitor:
  _target_: mart.callbacks.SpeedMonitor
  enabled: true
  window_size: 100
  peak_flops_per_device: null
  count_flops: true
  time_unit: hours
