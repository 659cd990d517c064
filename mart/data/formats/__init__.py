"""The readers of COCO, VOC and YOLO annotations, and what they share."""
