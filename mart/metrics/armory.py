"""The detection metrics of Armory, the test bed that the CARLA data comes from."""

import numpy as np
import torch
from torchvision.ops import box_iou

from mart.metrics.records import Array, Records, xywh_to_xyxy
from mart.types import Figures

_OVERLAP = 0.5
_CONFIDENT = 0.5


def armory_figures(records: Records) -> Figures:
    """Give `armory_map`, three rates and `hallucinations_per_image`. Crowds count as objects."""
    records = records.without_difficult()
    found_boxes = torch.from_numpy(xywh_to_xyxy(records.detection_boxes))
    true_boxes = torch.from_numpy(xywh_to_xyxy(records.truth_boxes))
    hits = np.zeros(len(found_boxes), dtype=bool)
    right_rates, wrong_rates, hallucinations = [], [], []
    for found, true in records.image_slices():
        scores = records.detection_scores[found]
        iou = np.nan_to_num(box_iou(found_boxes[found], true_boxes[true]).numpy())
        same_class = records.detection_labels[found, None] == records.truth_labels[None, true]
        overlaps = (iou > _OVERLAP)[scores > _CONFIDENT]
        excused = records.detection_excused[found][scores > _CONFIDENT]
        hallucinations.append(int(np.count_nonzero(~overlaps.any(axis=1) & ~excused)))
        if iou.shape[1]:
            right = same_class[scores > _CONFIDENT]
            right_rates.append((overlaps & right).any(axis=0).mean())
            wrong_rates.append((overlaps & ~right).any(axis=0).mean())
            hits[found] = _match(iou * same_class, scores)

    counted = hits | ~records.detection_excused
    records, hits = records.with_detections(counted), hits[counted]
    precisions = [_eleven_point_precision(records, hits, label) for label in records.labels()]
    right_rate, wrong_rate = _mean(right_rates), _mean(wrong_rates)
    return {
        "armory_map": _mean(precisions),
        "true_positive_rate": right_rate,
        "misclassification_rate": wrong_rate,
        "disappearance_rate": 1 - right_rate - wrong_rate,
        "hallucinations_per_image": _mean(hallucinations),
    }


def _match(iou: Array, scores: Array) -> Array:
    """Each detection asks for its best true box, the last on a tie, and gets no second choice."""
    choices = iou.shape[1] - 1 - iou[:, ::-1].argmax(axis=1)
    order = np.argsort(-scores, kind="stable")
    asking = order[iou.max(axis=1)[order] > _OVERLAP]
    _, first = np.unique(choices[asking], return_index=True)
    hits = np.zeros(len(scores), dtype=bool)
    hits[asking[first]] = True
    return hits


def _eleven_point_precision(records: Records, hits: Array, label: int) -> float:
    of_class = records.detection_labels == label
    ranked_hits = hits[of_class][np.argsort(-records.detection_scores[of_class], kind="stable")]
    true_positives = np.cumsum(ranked_hits)
    precision = true_positives / (np.arange(1, len(ranked_hits) + 1) + 1e-8)
    recall = true_positives / max(np.count_nonzero(records.truth_labels == label), 1)
    points = [precision[recall >= point].max(initial=0) for point in np.linspace(0, 1, 11)]
    return float(np.round(np.mean(points), 2))


def _mean(values: list[float] | list[int]) -> float:
    return float(np.mean(values)) if values else float("nan")
