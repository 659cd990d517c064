"""The YOLOs and the RT-DETR of ultralytics."""
