"""The losses of transformers' detectors, by the library's own `loss_function`."""

import copy
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_convert

from mart.detectors.fast.prepared import widened
from mart.distributed import is_distributed, world_size
from mart.runtime.determinism import repeatable_kernels
from mart.types import Losses, Target


class Labels(TypedDict):
    """One image's truth, as the losses of transformers take it."""

    class_labels: Tensor  # (M,), from 0
    boxes: Tensor  # (M, 4) cxcywh, as shares


class Predictions(NamedTuple):
    """The outputs for B images that a loss reads, in float32.

    Attributes:
        proposals: The encoder's logits and boxes, by the names under which the loss takes them.
            Only the losses of LW-DETR and RF-DETR need them.
    """

    logits: Tensor  # (B, Q, classes)
    boxes: Tensor  # (B, Q, 4) cxcywh, as shares
    proposals: dict[str, Tensor]

    def of_image(self, index: int) -> "Predictions":
        proposals = {name: values[[index]] for name, values in self.proposals.items()}
        return Predictions(self.logits[[index]], self.boxes[[index]], proposals)


def as_labels(target: Target, extent: Tensor) -> Labels:
    boxes = box_convert(target["boxes"] / extent, "xyxy", "cxcywh")
    return {"class_labels": target["labels"] - 1, "boxes": boxes}


def read_predictions(model: Any, outputs: Any) -> Predictions:
    # In training, denoising queries come before the real ones.
    denoising = getattr(outputs, "denoising_meta_values", None)
    first = denoising["dn_num_split"][0] if denoising else 0
    proposals = {}
    if hasattr(model.config, "group_detr"):
        proposals["enc_outputs_class"] = widened(outputs.enc_outputs_class)
        proposals["enc_outputs_coord"] = widened(outputs.enc_outputs_coord_logits)
    logits, boxes = widened(outputs.logits[:, first:]), widened(outputs.pred_boxes[:, first:])
    return Predictions(logits, boxes, proposals)


def all_losses(config: Any, outputs: Any) -> Losses:
    """Split the loss of a pass that was given labels into named terms."""
    losses = _weighted(config, outputs.loss_dict)
    losses["loss_auxiliary"] = outputs.loss - sum(losses.values())
    return losses


def final_losses(model: Any, predictions: Predictions, labels: list[Labels]) -> Losses:
    """Give the terms that the model's loss has without its auxiliary ones."""
    config = copy.copy(model.config)
    config.auxiliary_loss = False
    # Only training makes several groups of queries, but transformers' loss always expects them.
    if hasattr(config, "group_detr") and not model.training:
        config.group_detr = 1
    logits, boxes, proposals = predictions
    # Matching raises on an overflow. A loss that isn't finite gets the step redone instead.
    total = sum((each.sum() for each in proposals.values()), start=logits.sum() + boxes.sum())
    overflow = 0 * total.detach()
    finite = {name: values.nan_to_num(0, 0, 0) for name, values in proposals.items()}
    with (
        torch.autocast(logits.device.type, enabled=False),
        repeatable_kernels(),
        _OnThisRank() if is_distributed() and not model.training else nullcontext(),
    ):
        _, terms, _ = model.loss_function(
            logits.nan_to_num(0, 0, 0), labels, logits.device, boxes.nan_to_num(), config, **finite
        )
    return {name: term * (1 + overflow) for name, term in _weighted(config, terms).items()}


def _weighted(config: Any, terms: Losses) -> Losses:
    """Leave out the auxiliary terms, and give the others the weights that the model's loss does."""
    if "loss_ce" not in terms:  # RT-DETR and its descendants have weighted them
        return {name: term for name, term in terms.items() if re.fullmatch("loss_[a-z]+", name)}
    has_proposals = "loss_ce_enc" in terms
    weights = {
        "loss_ce": config.class_loss_coefficient if has_proposals else 1,
        "loss_bbox": config.bbox_loss_coefficient,
        "loss_giou": config.giou_loss_coefficient,
    }
    if has_proposals:
        weights |= {f"{name}_enc": weight for name, weight in weights.items()}
    return {name: terms[name] * weight for name, weight in weights.items()}


class _OnThisRank(TorchFunctionMode):
    """Answers a sum over all ranks as if each had this rank's value.

    Some losses average their count of objects over the ranks. In an attack each rank takes its own
    number of steps, so they would wait for one another for ever.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.distributed.all_reduce:
            args[0].mul_(world_size())
            return None
        return func(*args, **(kwargs or {}))
