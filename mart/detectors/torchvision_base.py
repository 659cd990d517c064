"""What the adapters of torchvision's detectors share: resizing, the backbone and the anchors."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d

from mart.checkpoints import find_weight
from mart.detectors.adapter import Adapter, plain_attributes
from mart.detectors.box_coding import Size, rescaled
from mart.detectors.folding import can_fold, folded_features
from mart.detectors.prepared import constant, joined, kept
from mart.detectors.true_gradients import true_gradients
from mart.detectors.winograd import is_listened_to
from mart.types import Target

# Of the heads of RetinaNet and FCOS, of SSD, and of SSDlite.
_LAST_LAYERS = ("cls_logits", "bbox_reg"), ("module_list.0",) * 2, ("module_list.0.1",) * 2
# Gives the block in which one image of a batch draws at random.
Drawing = Callable[[int], AbstractContextManager[None]]


def shared_draws(_index: int) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass
class Encoded:
    """A batch after the backbone. Targets and anchors are in the resized images' pixels."""

    images: ImageList
    targets: list[Target]
    features: dict[str, Tensor]
    original_sizes: list[Size]
    original_boxes: list[Tensor] = field(default_factory=list)

    def anchors(self, generator: nn.Module) -> list[Tensor]:
        """Give each image's anchors. They may be shared, and are only to be read."""
        pixels, sizes = self.images.tensors, self.images.image_sizes
        grids = tuple(level.shape[-2:] for level in self.features.values())
        if type(generator) is not AnchorGenerator or is_listened_to(generator):
            return list(generator(self.images, _empty_levels(grids, pixels.device)))
        # Bounded, because a data set may have hundreds of sizes.
        recall = kept(("anchors", generator), lambda: lru_cache(4)(partial(_anchors, generator)))
        return [recall(pixels.shape[-2:], grids, pixels.device)] * len(sizes)

    def to_original(self, boxes: Tensor, index: int) -> Tensor:
        """Scale boxes (..., 4) of image `index` back to the picture as it was given."""
        return rescaled(boxes, self.images.image_sizes[index], self.original_sizes[index])


def _anchors(generator: nn.Module, size: Size, grids: Sequence[Size], device: torch.device) -> Any:
    with torch.inference_mode(False):
        (pixels,) = _empty_levels([size], device)
        return generator(ImageList(pixels, [size]), _empty_levels(grids, device))[0]


def _empty_levels(grids: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
    # A generator takes its dtype from the features, and half precision would move anchors.
    return [torch.empty(0, *grid, dtype=torch.float32, device=device) for grid in grids]


class TorchvisionDetector(Adapter):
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
        self.uses_every_weight = True

    @property
    def class_count(self) -> int | None:
        outputs = count_outputs(self.model.state_dict())
        return None if outputs is None else outputs - 1

    @property
    def detection_limit(self) -> int | None:
        return int(getattr(self.model, "roi_heads", self.model).detections_per_img)

    @property
    def blueprint(self) -> dict[str, Any] | None:
        """torchvision sets the norms' epsilon with some weights, and no state dict holds it."""
        norms = (each for each in self.model.modules() if isinstance(each, FrozenBatchNorm2d))
        return next(({"norm_eps": norm.eps} for norm in norms), None)

    def settings(self) -> dict[str, Any]:
        return {"fast_paths": self.fast_paths, **plain_attributes(self.model)}

    def encode(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        drawing: Drawing = shared_draws,
    ) -> Encoded:
        resized, resized_targets = _resized(self.model.transform, images, targets, drawing)
        backbone, pixels = self.model.backbone, resized.tensors
        if self.fast_paths:
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        if self.fast_paths and can_fold(backbone):
            features = folded_features(backbone, pixels)
        else:
            with true_gradients(backbone, pixels):
                features = backbone(pixels)
        return Encoded(
            images=resized,
            targets=resized_targets or [],
            features={"0": features} if isinstance(features, Tensor) else features,
            original_sizes=[_size(image) for image in images],
            original_boxes=[target["boxes"] for target in targets or ()],
        )


def _resized(
    transform: Any, images: Sequence[Tensor], targets: Sequence[Target] | None, drawing: Drawing
) -> tuple[ImageList, list[Target] | None]:
    """Do what `transform` does, without uploading its constants anew for each image."""
    plain: list[Target] = [{"boxes": t["boxes"], "labels": t["labels"]} for t in targets or ()]
    is_stock = type(transform) is GeneralizedRCNNTransform and not is_listened_to(transform)
    # It also has the words for an image of the wrong kind.
    if not is_stock or not all(image.ndim == 3 and image.is_floating_point() for image in images):
        batch, resized_targets = transform(list(images), plain or None)
        return batch, resized_targets
    statistics = tuple(tuple(map(float, v)) for v in (transform.image_mean, transform.image_std))
    resized = []
    for index, image in enumerate(images):
        mean, std = (constant(v, image.device, image.dtype)[:, None, None] for v in statistics)
        with drawing(index) if transform.training else nullcontext():  # where it draws a size
            resized.append(transform.resize((image - mean).div_(std))[0])
    for target, image, new in zip(plain, images, resized, strict=False):
        target["boxes"] = rescaled(target["boxes"].as_subclass(Tensor), _size(image), _size(new))
    sizes, multiple = [_size(image) for image in resized], transform.size_divisible
    height, width = (
        math.ceil(max(sides) / multiple) * multiple for sides in zip(*sizes, strict=True)
    )
    padded = [
        F.pad(each[None], (0, width - each.shape[2], 0, height - each.shape[1])) for each in resized
    ]
    return ImageList(joined(padded), sizes), plain


def _size(image: Tensor) -> Size:
    return image.shape[-2], image.shape[-1]


def count_outputs(weights: Mapping[str, Tensor]) -> int | None:
    """Read the number of classes, with the background, from a torchvision state dict."""
    if (scores := find_weight(weights, "roi_heads.box_predictor.cls_score.weight")) is not None:
        return len(scores)
    for classes, coordinates in _LAST_LAYERS:
        scores = find_weight(weights, f"head.classification_head.{classes}.weight")
        boxes = find_weight(weights, f"head.regression_head.{coordinates}.weight")
        if scores is not None and boxes is not None:
            return len(scores) // max(len(boxes) // 4, 1)
    return None
