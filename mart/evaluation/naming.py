"""Name the classes of a detector that carries no names, and try that guess on a few pictures."""

from collections.abc import Collection

import torch
from torch import Tensor
from torchvision.ops import box_iou

from mart.boxes import learnable_target
from mart.data import CocoDetection, labels_by_name, names_for_unnamed_head
from mart.detectors import Adapter
from mart.errors import UserError, warn
from mart.isolation import frozen

_PICTURES, _FEWEST_BOXES = 8, 3


def name_after_data(
    detector: Adapter, dataset: CocoDetection, mapped: Collection[str] = ()
) -> None:
    """Give the detector the names that its head and the data's categories suggest.

    Args:
        mapped: The detector's classes that a class map names.
    """
    if (count := detector.class_count) is not None:
        names = names_for_unnamed_head(
            dataset.annotations,
            count + 1,
            may_lack_background=detector.may_lack_background,
            mapped=mapped,
        )
    elif dataset.unlabelled:
        raise UserError(
            "Pictures without labels need the detector's model.class_names=[...] (in Python: "
            "class_names=)."
        )
    else:
        names = dataset.class_names
    detector.name_classes(names)
    if dataset.annotations.ids_are_ours and not mapped:
        _check_order(detector, dataset)


def _check_order(detector: Adapter, dataset: CocoDetection) -> None:
    """Warn if another order would name far more of the boxes that the detector finds."""
    names, annotations = detector.class_names or [], dataset.annotations
    if len(names) < 2 or not len(annotations.boxes):
        return
    labels = torch.tensor(labels_by_name(annotations, names))
    votes = torch.zeros(len(names), len(names))  # by true label and by the detector's
    with frozen(detector), torch.no_grad():
        for index in _most_varied(dataset):
            image, target = dataset[index]
            target["labels"] = labels[annotations.box_categories[annotations.rows(index)].tolist()]
            (found,) = detector([image.to(detector.device)]).detections
            truth, found = learnable_target(target, image), {k: v.cpu() for k, v in found.items()}
            overlaps = box_iou(truth["boxes"], found["boxes"]) > 0.5
            for label, hits in zip(truth["labels"], overlaps, strict=True):
                if hits.any():  # the first has the best score
                    votes[label - 1, found["labels"][hits][0] - 1] += 1
    order = _best_order(votes)
    now, best = int(votes.trace()), int(votes[order, range(len(names))].sum())
    if best >= max(1.5 * now, now + _FEWEST_BOXES):
        better = ",".join(names[row] or "null" for row in order)
        warn(
            f"The weights carry no class names, and the order taken for them names {now} of "
            f"{int(votes.sum())} found boxes rightly. Another names {best}, so the figures are "
            f'likely far too low. Add "model.class_names=[{better}]".'
        )


def _most_varied(dataset: CocoDetection) -> list[int]:
    annotations = dataset.annotations
    spread = range(0, len(dataset), max(len(dataset) // 1000, 1))
    kinds = {index: set(annotations.box_categories[annotations.rows(index)]) for index in spread}
    chosen: list[int] = []
    seen: set[int] = set()
    while kinds and len(chosen) < _PICTURES:
        chosen.append(max(kinds, key=lambda index: (len(kinds[index] - seen), len(kinds[index]))))
        seen |= kinds.pop(chosen[-1])
    return chosen


def _best_order(votes: Tensor) -> list[int]:
    """Give each column its row, the strongest pairs first. Without votes, a label keeps its own."""
    left, order = votes + torch.eye(len(votes)) / 2, [0] * len(votes)
    for _ in range(len(votes)):
        row, column = divmod(int(left.argmax()), len(votes))
        order[column] = row
        left[row, :] = left[:, column] = -1
    return order
