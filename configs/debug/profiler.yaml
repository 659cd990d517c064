# @package _global_
trainer:
  profiler: simple
