"""torchmetrics' own mAP class, behind our gathering and our keys."""

from collections.abc import Mapping

import torch

from mart.errors import UserError, warn
from mart.metrics.average_precision import COCO_LIMIT, MeanAveragePrecision, detection_limit_for
from mart.metrics.base import DetectionMetric, Scores
from mart.metrics.records import Records, xywh_to_xyxy
from mart.runtime.compat import torchmetrics_map

NO_OTHER_RULES = (
    "metric=torchmetrics_map knows neither VOC's difficult objects nor LVIS's rules, and this "
    "data has them. Use metric=average_precision."
)
_FIGURES = (
    *("map", "map_50", "map_75", "map_small", "map_medium", "map_large"),
    *("mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"),
)


class TorchmetricsMAP(DetectionMetric):
    """For comparison with figures from torchmetrics. It is slow, and 0.6.0 ignores crowd flags."""

    def __init__(
        self, *, class_names: Mapping[int, str] | None = None, max_detections: int = COCO_LIMIT
    ) -> None:
        _require_coco_limit(max_detections)
        super().__init__(class_names=class_names)

    def score(self, records: Records) -> Scores:
        if len(records.detection_labels) == 0 or len(records.truth_labels) == 0:
            # Nothing can match, and torchmetrics' releases disagree on what to say then.
            return MeanAveragePrecision(class_names=self.class_names).score(records)
        if records.truth_difficult.any() or records.detection_excused.any():
            raise UserError(NO_OTHER_RULES)
        if records.detection_counts.max() > COCO_LIMIT:
            _require_coco_limit(detection_limit_for(records.most_objects()))
        if records.truth_crowds.any():
            warn(
                "The data has crowd regions, which torchmetrics 0.6.0 scores as objects. "
                "metric=average_precision gives COCO's figures."
            )
        found = {
            "boxes": xywh_to_xyxy(records.detection_boxes),
            "scores": records.detection_scores,
            "labels": records.detection_labels,
        }
        truth = {
            "boxes": xywh_to_xyxy(records.truth_boxes),
            "labels": records.truth_labels,
            "iscrowd": records.truth_crowds.astype(int),
            "area": records.truth_areas,
        }
        metric = torchmetrics_map()
        for detections, truths in records.image_slices():
            metric.update(
                [{key: torch.from_numpy(values[detections]) for key, values in found.items()}],
                [{key: torch.from_numpy(values[truths]) for key, values in truth.items()}],
            )
        result = {
            key: torch.where(value < 0, torch.nan, value) for key, value in metric.compute().items()
        }
        per_class = result["map_per_class"].reshape(-1).tolist()
        per_label = dict(zip(records.labels().tolist(), per_class, strict=True))
        return {
            **{key: result[key].item() for key in _FIGURES},
            "map_per_class": self.by_class_name(per_label),
        }


def _require_coco_limit(limit: int) -> None:
    if limit != COCO_LIMIT:
        raise UserError(
            f"metric=torchmetrics_map scores {COCO_LIMIT} detections an image, but the data or "
            f"model.detections_per_image needs {limit}. Use metric=average_precision."
        )
