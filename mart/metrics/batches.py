"""Join a batch's detections and truth into one tensor for each of a metric's states.

A tensor operation costs more than its few values do, so as few as possible are made per image.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mart.boxes import excused_by_lvis
from mart.types import RULE_KEYS, Detections, Target


def batch_states(preds: Sequence[Detections], targets: Sequence[Target]) -> dict[str, Tensor]:
    """Give the states by name, with the images' rows end to end.

    They are copies, so that the shared memory of a loader's worker is released.
    """
    found_boxes = [_boxes(found["boxes"]) for found in preds]
    true_boxes = [_boxes(truth.get("bbox", truth["boxes"])) for truth in targets]
    detections = [boxes.shape[0] for boxes in found_boxes]
    truths = [boxes.shape[0] for boxes in true_boxes]
    labels = _column(preds, "labels", detections).long()
    return {
        "image_ids": _column(targets, "image_id", [1] * len(targets), default=0),
        "has_id": torch.tensor(["image_id" in truth for truth in targets]),
        "detection_counts": torch.tensor(detections),
        "detection_boxes": concatenate(found_boxes),
        "detection_scores": _column(preds, "scores", detections),
        "detection_labels": labels,
        "detection_excused": _excused(labels, detections, targets),
        "truth_counts": torch.tensor(truths),
        "truth_boxes": concatenate(true_boxes),
        "truth_is_xywh": torch.from_numpy(np.repeat(["bbox" in each for each in targets], truths)),
        "truth_labels": _column(targets, "labels", truths).long(),
        "truth_crowds": _column(targets, "iscrowd", truths, default=False).bool(),
        "truth_difficult": _column(targets, "difficult", truths, default=False).bool(),
        "truth_areas": _column(targets, "area", truths, default=torch.nan),
    }


def _excused(labels: Tensor, counts: list[int], targets: Sequence[Target]) -> Tensor:
    """Give (N,) bool: the batch's detections that LVIS's rules excuse."""
    if not any(key in truth for truth in targets for key in RULE_KEYS):
        return torch.zeros(len(labels), dtype=torch.bool)
    return concatenate(list(map(excused_by_lvis, labels.split(counts), targets)))


def _boxes(given: Tensor | Sequence[Sequence[float]]) -> Tensor:
    boxes = torch.as_tensor(given)
    return boxes if boxes.shape[1:] == (4,) else boxes.reshape(-1, 4)


def _column(
    images: Sequence[Mapping[str, object]],
    key: str,
    counts: list[int],
    default: float | None = None,
) -> Tensor:
    """Join the images' `key`, with `counts` values each. With a `default`, it may be absent."""
    if default is not None and not any(key in image for image in images):
        return torch.full((sum(counts),), default)
    parts = []
    for image, count in zip(images, counts, strict=True):
        if default is None or key in image:
            values = torch.as_tensor(image[key])
        else:
            values = torch.full((count,), default)
        if values.numel() != count:
            raise ValueError(f"An image has {values.numel()} values of {key!r}, and needs {count}.")
        parts.append(values if values.ndim == 1 else values.reshape(-1))
    return concatenate(parts)


def concatenate(parts: list[Tensor]) -> Tensor:
    """Join into a plain tensor, on the accelerator if any part lies there.

    Defaults are made on the CPU, and may meet another image's values from a device.
    """
    device = next((part.device for part in parts if not part.is_cpu), None)
    if device is not None:
        parts = [part.to(device, non_blocking=device.type == "cuda") for part in parts]
    return torch.cat(parts).detach().as_subclass(Tensor)
