"""What the adapters of torchvision's detectors share: resizing, the backbone and the anchors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import resize_boxes

from mart.detectors.folding import can_fold, folded_features
from mart.types import Target


@dataclass
class Encoded:
    """A batch after the backbone. Targets and anchors are in the resized images' pixels."""

    images: ImageList
    targets: list[Target]
    features: dict[str, Tensor]
    original_sizes: list[list[int]]

    def anchors(self, generator: nn.Module) -> list[Tensor]:
        # The generator takes its dtype from the features, and half precision would move anchors.
        shapes = [
            level.new_empty((0, *level.shape[-2:]), dtype=torch.float32)
            for level in self.features.values()
        ]
        return list(generator(self.images, shapes))

    def to_original(self, boxes: Tensor, index: int) -> Tensor:
        """Scale boxes (..., 4) of image `index` back to the picture as it was given."""
        sizes = self.images.image_sizes[index], self.original_sizes[index]
        return torch.as_tensor(resize_boxes(boxes.reshape(-1, 4), *sizes)).reshape(boxes.shape)


class TorchvisionDetector(nn.Module):
    """Holds a stock torchvision detector as `.model` and calls its parts, which stay as they are.

    Args:
        fast_paths: Use channels-last memory and the shortcuts that apply to this model. They change
            results by rounding only.
    """

    def __init__(self, model: nn.Module, *, fast_paths: bool = True) -> None:
        super().__init__()
        self.model: Any = model
        self.fast_paths = fast_paths
        self.training = model.training

    def encode(self, images: Sequence[Tensor], targets: Sequence[Target] | None = None) -> Encoded:
        plain = None
        if targets is not None:
            plain = [{"boxes": t["boxes"], "labels": t["labels"]} for t in targets]
        resized, resized_targets = self.model.transform(list(images), plain)
        backbone, pixels = self.model.backbone, resized.tensors
        if self.fast_paths:
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        if self.fast_paths and can_fold(backbone):
            features = folded_features(backbone, pixels)
        else:
            features = backbone(pixels)
        return Encoded(
            images=resized,
            targets=resized_targets or [],
            features={"0": features} if isinstance(features, Tensor) else features,
            original_sizes=[list(image.shape[-2:]) for image in images],
        )


def count_outputs(weights: Mapping[str, Tensor]) -> int | None:
    """Read the number of classes, with the background, from a torchvision state dict."""
    if (scores := weights.get("roi_heads.box_predictor.cls_score.weight")) is not None:
        return len(scores)
    scores = weights.get("head.classification_head.cls_logits.weight")
    boxes = weights.get("head.regression_head.bbox_reg.weight")
    return None if scores is None or boxes is None else len(scores) // max(len(boxes) // 4, 1)
