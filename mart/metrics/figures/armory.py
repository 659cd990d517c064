"""The detection metrics of Armory, the test bed that the CARLA data comes from.

Armory's rules are not COCO's, and so its matching and its AP are written out here. An overlap must
be above 0.5, a detection whose best object is taken gets no second choice, crowds count as objects,
and the AP is the 11-point one of PASCAL VOC (Everingham et al., 2010), rounded to two decimals.
"""

from typing import Literal

import numpy as np
import torch
from torchvision.ops import box_iou

from mart.metrics.figures.base import Figure, MatchedSet
from mart.metrics.records import Array, Records, xywh_to_xyxy
from mart.types import Figures

# Armory's own thresholds, which an IoU or a score must exceed.
_OVERLAP = 0.5
_CONFIDENT = 0.5


def armory_figures(records: Records) -> Figures:
    """Give `armory_map`, three rates and `hallucinations_per_image`.

    The rates are means over the images that have objects.
    """
    records = records.without_difficult()
    found_boxes = torch.from_numpy(xywh_to_xyxy(records.detection_boxes))
    true_boxes = torch.from_numpy(xywh_to_xyxy(records.truth_boxes))
    hits = np.zeros(len(found_boxes), dtype=bool)
    right_rates, wrong_rates, hallucinations = [], [], []
    for found, true in records.image_slices():
        scores = records.detection_scores[found]
        confident = scores > _CONFIDENT
        iou = np.nan_to_num(box_iou(found_boxes[found], true_boxes[true]).numpy())
        same_class = records.detection_labels[found, None] == records.truth_labels[None, true]
        overlaps = (iou > _OVERLAP)[confident]
        excused = records.detection_excused[found][confident]
        hallucinations.append(int(np.count_nonzero(~overlaps.any(axis=1) & ~excused)))
        if iou.shape[1]:
            right = same_class[confident]
            right_rates.append((overlaps & right).any(axis=0).mean())
            wrong_rates.append((overlaps & ~right).any(axis=0).mean())
            hits[found] = _match_first_choices(iou * same_class, scores)

    counted = hits | ~records.detection_excused
    records, hits = records.with_detections(counted), hits[counted]
    precisions = [_eleven_point_ap(records, hits, label) for label in records.labels()]
    right_rate, wrong_rate = _mean(right_rates), _mean(wrong_rates)
    return {
        "armory_map": _mean(precisions),
        "true_positive_rate": right_rate,
        "misclassification_rate": wrong_rate,
        "disappearance_rate": 1 - right_rate - wrong_rate,
        "hallucinations_per_image": _mean(hallucinations),
    }


def _match_first_choices(iou: Array, scores: Array) -> Array:
    """Give (N,) bool for an image's `iou` (N, M): the detections that are true.

    Each detection chooses the object that it overlaps most, the last on a tie. Of those that choose
    one object, the one with the highest score is true.
    """
    choices = iou.shape[1] - 1 - iou[:, ::-1].argmax(axis=1)
    order = np.argsort(-scores, kind="stable")
    choosing = order[iou.max(axis=1)[order] > _OVERLAP]
    _, first = np.unique(choices[choosing], return_index=True)
    hits = np.zeros(len(scores), dtype=bool)
    hits[choosing[first]] = True
    return hits


def _eleven_point_ap(records: Records, hits: Array, label: int) -> float:
    of_class = records.detection_labels == label
    ranked_hits = hits[of_class][np.argsort(-records.detection_scores[of_class], kind="stable")]
    true_positives = np.cumsum(ranked_hits)
    precision = true_positives / (np.arange(1, len(ranked_hits) + 1) + 1e-8)
    recall = true_positives / max(np.count_nonzero(records.truth_labels == label), 1)
    points = [precision[recall >= point].max(initial=0) for point in np.linspace(0, 1, 11)]
    return float(np.round(np.mean(points), 2))


def _mean(values: list[float] | list[int]) -> float:
    return float(np.mean(values)) if values else float("nan")


def _all_five(matched: MatchedSet) -> Figures:
    return armory_figures(matched.records)


def _figure(key: str, label: str, better: Literal["higher", "lower"]) -> Figure:
    return Figure(key, label, better, lambda matched: matched.once(_all_five)[key], "armory")


FIGURES = [
    _figure("armory_map", "11-point mean average precision", "higher"),
    _figure("true_positive_rate", "share of objects overlapped by the right label", "higher"),
    _figure("misclassification_rate", "share of objects overlapped by a wrong label", "lower"),
    _figure("disappearance_rate", "1 minus both of those shares", "lower"),
    _figure("hallucinations_per_image", "detections on no object, per image", "lower"),
]
