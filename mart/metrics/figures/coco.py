"""COCO's box figures. The run's metric computes them, in every stage."""

from mart.metrics.figures.base import Figure

FIGURES = [
    Figure("map", "mean average precision over IoUs from 0.5 to 0.95", "higher", None),
    Figure("map_50", "mean average precision at an IoU of 0.5", "higher", None),
    Figure("map_75", "mean average precision at an IoU of 0.75", "higher", None, "coco"),
    Figure("map_small", "up to 32 x 32 pixels", "higher", None, "sizes"),
    Figure("map_medium", "up to 96 x 96", "higher", None, "sizes"),
    Figure("map_large", "above that", "higher", None, "sizes"),
    Figure("mar_1", "mean average recall with 1 detection", "higher", None, "coco"),
    Figure("mar_10", "mean average recall with 10 detections", "higher", None, "coco"),
    Figure("mar_100", "mean average recall with 100 detections", "higher", None, "coco"),
    Figure("mar_small", "mean average recall of small objects", "higher", None, "coco"),
    Figure("mar_medium", "mean average recall of medium objects", "higher", None, "coco"),
    Figure("mar_large", "mean average recall of large objects", "higher", None, "coco"),
    Figure("map_per_class", "AP by class", "higher", None, "classes"),
    # Only `corruptions` has this one, which is computed where its parts are pooled.
    Figure("relative_map", "share of the clean map that is left (rPC)", "higher", None, "attack"),
]
