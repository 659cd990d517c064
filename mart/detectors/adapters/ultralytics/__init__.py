"""The YOLOs of ultralytics."""
