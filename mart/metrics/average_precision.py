"""COCO's mean average precision (Lin et al., 2014, arXiv:1405.0312), computed by hotcoco."""

import math
from collections.abc import Mapping

import hotcoco
import numpy as np
from torch.distributed import ProcessGroup

from mart.errors import require_int, warn
from mart.metrics.base import DetectionMetric, Scores
from mart.metrics.records import Array, Records
from mart.runtime.freezing import require_own_process

COCO_LIMIT = 100  # the detections of a class that COCO scores in an image
IOUS = np.linspace(0.5, 0.95, 10)  # the thresholds that `map` averages over
_EVERYWHERE = [-1e9, -1e9, 2e9, 2e9]  # a box around any picture
_SIZES = {"small": 1, "medium": 2, "large": 3}  # positions on hotcoco's area axis
_IOU_50, _IOU_75 = 0, 5  # positions on its IoU axis


def detection_limit_for(most_objects: int) -> int:
    """The detections to allow in an image, where the fullest image has so many objects.

    That is COCO's 100 wherever it is enough. Above, it is twice the objects, in whole hundreds,
    so that false detections don't crowd the true ones out.
    """
    if most_objects <= COCO_LIMIT:
        return COCO_LIMIT
    return 100 * math.ceil(2 * most_objects / 100)


class MeanAveragePrecision(DetectionMetric):
    """COCO's twelve box figures and `map_per_class`, equal to pycocotools'.

    A figure with no ground truth is NaN. `max_detections` is the limit per image and class.
    By default it is COCO's 100, and more if an image has more objects. `mar_1`, `mar_10` and
    `mar_100` keep their own. `DetectionMetric` has the other arguments.
    """

    def __init__(
        self,
        *,
        class_names: Mapping[int, str] | None = None,
        max_detections: int | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(class_names=class_names, process_group=process_group)
        if max_detections is not None:
            require_int("max_detections", max_detections, minimum=1)
        self.max_detections = max_detections

    def score(self, records: Records) -> Scores:
        limit = limit_on(records, self.max_detections)
        if records.most_objects() > limit:
            warn(
                f"An image has {records.most_objects()} objects, so max_detections={limit} caps "
                "recall. Left out, the limit follows the data."
            )
        limits = sorted({1, 10, COCO_LIMIT, limit})
        precision, recall = _evaluate(records, limits)
        precision = precision[..., limits.index(limit)]
        recall_at_limit = recall[..., limits.index(limit)]
        per_label = {
            int(label): _mean(precision[:, :, index, 0])
            for index, label in enumerate(records.labels())
        }
        return {
            "map": _mean(precision[..., 0]),
            "map_50": _mean(precision[_IOU_50, ..., 0]),
            "map_75": _mean(precision[_IOU_75, ..., 0]),
            **{f"map_{size}": _mean(precision[..., area]) for size, area in _SIZES.items()},
            **{f"mar_{n}": _mean(recall[:, :, 0, limits.index(n)]) for n in (1, 10, COCO_LIMIT)},
            **{f"mar_{size}": _mean(recall_at_limit[..., area]) for size, area in _SIZES.items()},
            "map_per_class": self.by_class_name(per_label),
        }


def limit_on(records: Records, max_detections: int | None) -> int:
    """The limit that was asked for, or else the one that these images need."""
    return max_detections or detection_limit_for(records.most_objects())


def map_and_map_50(records: Records, max_detections: int | None = None) -> tuple[float, float]:
    """Give just these two figures, at a fraction of the cost of all twelve."""
    precision, _ = _evaluate(records, [limit_on(records, max_detections)], by_size=False)
    return _mean(precision), _mean(precision[_IOU_50])


def precision_at_recalls(records: Records, max_detections: int | None = None) -> list[float]:
    """The precision at IoU 0.5 for recalls 0, 0.01, ... 1, as a mean over the classes."""
    precision, _ = _evaluate(records, [limit_on(records, max_detections)], by_size=False)
    return [_mean(at_recall) for at_recall in precision[_IOU_50]]


def _evaluate(records: Records, limits: list[int], *, by_size: bool = True) -> tuple[Array, Array]:
    """Give precision (IoU, recall, class, area, limit) and recall (IoU, class, area, limit).

    An entry is -1 where there is no object. The first area is that of all objects.
    """
    labels = records.labels()
    if records.truth_difficult.all():  # or there is no truth at all
        shape = (len(labels), 1 + len(_SIZES), len(limits))
        return np.full((10, 101, *shape), -1.0), np.full((10, *shape), -1.0)

    if not records.truth_difficult.any():
        return _curves(coco_evaluation(records, limits, by_size=by_size))
    # Which detections lie on a difficult object depends on the IoU, so each is scored alone.
    overlaps, curves = records.difficult_overlaps(), []
    for iou in IOUS.tolist():
        counted = records.with_detections(overlaps < iou)
        curves.append(_curves(coco_evaluation(counted, limits, by_size=by_size, iou=iou)))
    precisions, recalls = zip(*curves, strict=True)
    return np.concatenate(precisions), np.concatenate(recalls)


def _curves(evaluation: hotcoco.COCOeval) -> tuple[Array, Array]:
    evaluation.evaluate()
    evaluation.accumulate()
    curves = evaluation.eval
    assert curves is not None
    return np.asarray(curves["precision"]), np.asarray(curves["recall"])


def coco_evaluation(
    records: Records, limits: list[int], *, by_size: bool = False, iou: float | None = None
) -> hotcoco.COCOeval:
    """Hand the records to hotcoco, without their difficult objects.

    Args:
        records: hotcoco's classes are positions in their `labels()`.
        limits: The counts of detections, for an image and class, at which to score.
        by_size: Whether to score small, medium and large objects too.
        iou: The one threshold to use, in place of COCO's ten.
    """
    require_own_process()
    # hotcoco gets positions for ids: it reads results as floats, which lose ids above 2**53.
    labels, positions = records.labels(), np.arange(len(records))
    rows = np.flatnonzero(~records.truth_difficult)
    # To excuse a class in an image, as LVIS does, is to cover the image with a crowd of it.
    pairs = np.column_stack([records.detection_images(), records.detection_labels])
    excused = np.unique(pairs[records.detection_excused], axis=0)
    covers = len(excused)
    truth = hotcoco.COCO.from_arrays(
        [{"id": position, "width": 0, "height": 0} for position in range(len(records))],
        [{"id": index, "name": str(index)} for index in range(len(labels))],
        np.concatenate([records.truth_images()[rows], excused[:, 0]]),
        np.searchsorted(labels, np.concatenate([records.truth_labels[rows], excused[:, 1]])),
        np.concatenate([records.truth_boxes[rows], np.tile(_EVERYWHERE, (covers, 1))]),
        ids=1 + np.concatenate([rows, len(records.truth_labels) + np.arange(covers)]),
        area=np.concatenate([records.truth_areas[rows], np.ones(covers)]),
        iscrowd=np.concatenate([records.truth_crowds[rows], np.ones(covers, dtype=bool)]),
    )
    results = np.column_stack(
        [
            np.repeat(positions, records.detection_counts),
            records.detection_boxes,
            records.detection_scores,
            np.searchsorted(labels, records.detection_labels),
        ]
    )
    evaluation = hotcoco.COCOeval(truth, truth.load_res(results), "bbox")
    parameters = evaluation.params
    parameters.max_dets = limits
    if iou is not None:
        parameters.iou_thrs = [iou]
    if not by_size:
        parameters.area_rng = parameters.area_rng[:1]
        parameters.area_rng_lbl = parameters.area_rng_lbl[:1]
    evaluation.params = parameters
    return evaluation


def _mean(values: Array) -> float:
    """Average over the entries that are defined, which hotcoco tells by -1."""
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else float("nan")
