"""What the adapters of torchvision's detectors share: resizing, the backbone and the anchors."""

import math
from collections.abc import Mapping, Sequence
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

from mart.detectors.adapter import Blueprint, Settings
from mart.detectors.adapters.by_parts import ByParts, Drawing, shared_draws
from mart.detectors.adapters.candidates import as_candidates
from mart.detectors.adapters.temporary import recorded_inputs, with_attributes
from mart.detectors.adapters.true_gradients import true_gradients
from mart.detectors.fast.box_coding import Size, rescaled
from mart.detectors.fast.folding import can_fold, folded_features
from mart.detectors.fast.prepared import constant, joined, kept
from mart.errors import UserError
from mart.storage.checkpoints import find_weight
from mart.storage.fingerprints import layer_settings
from mart.types import Candidates, Detections, Losses, Target

# The last layers of a one-stage head, for classes and for boxes.
_LAST_LAYERS = (
    ("cls_logits", "bbox_reg"),  # RetinaNet and FCOS
    ("module_list.0", "module_list.0"),  # SSD
    ("module_list.0.1", "module_list.0.1"),  # SSDlite
)
_KEYS = "boxes", "scores", "labels"
# With these, a model's detections include the weak ones and the neighbours that NMS would drop.
_LOW_THRESHOLD = 0.001
_NO_NMS = 1.0
_MANY_DETECTIONS = 2000


@dataclass
class Encoded:
    """A batch after the backbone. Targets and anchors are in the resized images' pixels.

    Attributes:
        images: Resized, normalised and padded to one size.
        features: The backbone's levels by name, each (B, channels, rows, columns).
        original_sizes: Each image's height and width as it was given.
        original_boxes: The targets' boxes in those pixels.
        pooled_features: What a Faster R-CNN's own `forward` pooled from, in place of `features`.
    """

    images: ImageList
    targets: list[Target]
    features: dict[str, Tensor]
    original_sizes: list[Size]
    original_boxes: list[Tensor] = field(default_factory=list)
    pooled_features: dict[str, Tensor] | None = None

    def anchors(self, generator: nn.Module) -> list[Tensor]:
        """Give each image's anchors (N, 4). Images may share one tensor, so don't write to it."""
        pixels, sizes = self.images.tensors, self.images.image_sizes
        grids = tuple(level.shape[-2:] for level in self.features.values())
        if type(generator) is not AnchorGenerator:
            return list(generator(self.images, _empty_levels(grids, pixels.device)))
        # Bounded, because a data set may have hundreds of sizes.
        cached = kept(("anchors", generator), lambda: lru_cache(4)(partial(_anchors, generator)))
        return [cached(pixels.shape[-2:], grids, pixels.device)] * len(sizes)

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


class TorchvisionDetector(ByParts[Encoded]):
    """Holds a torchvision detector as `.model`, which stays as it is.

    Args:
        fast_paths: Use channels-last memory and the shortcuts that apply to this model. They change
            results by rounding only.
    """

    _sources = (
        "torchvision.ops.boxes",
        "torchvision.ops.poolers",
        "torchvision.models.detection._utils",
        "torchvision.models.detection.roi_heads",
        "torchvision.models.detection.rpn",
        "torchvision.models.detection.transform",
    )
    _shift = 0  # added to the model's labels; 1 where its label 0 is a class

    def __init__(self, model: nn.Module, *, fast_paths: bool = True) -> None:
        super().__init__(model)
        self.fast_paths = fast_paths
        # The data has boxes only, and a user's own code may leave any layer out.
        self.uses_every_weight = not (self.has_masks_or_keypoints or self.alterations())

    @property
    def class_count(self) -> int | None:
        outputs = count_outputs(self.model.state_dict())
        return None if outputs is None else outputs - 1

    @property
    def detection_limit(self) -> int | None:
        return getattr(self._last_stage, "detections_per_img", None)

    @property
    def blueprint(self) -> Blueprint | None:
        """torchvision sets the norms' epsilon with some weights, and no state dict holds it."""
        norms = (each for each in self.model.modules() if isinstance(each, FrozenBatchNorm2d))
        first = next(norms, None)
        return None if first is None else {"norm_eps": first.eps}

    def settings(self) -> Settings:
        return {"fast_paths": self.fast_paths, **layer_settings(self.model), **super().settings()}

    def encode(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        drawing: Drawing = shared_draws,
    ) -> Encoded:
        resized, resized_targets = _resized(self.model.transform, images, targets, drawing)
        backbone, pixels = self.model.backbone, resized.tensors
        is_stock = not any(each.is_inside("backbone") for each in self._altered)
        if self.fast_paths and is_stock:
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        if self.fast_paths and is_stock and can_fold(backbone):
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

    @property
    def _last_stage(self) -> Any:
        """The part that has the thresholds and the limit."""
        return getattr(self.model, "roi_heads", self.model)

    @property
    def has_masks_or_keypoints(self) -> bool:
        poolers = "mask_roi_pool", "keypoint_roi_pool"
        return any(getattr(self._last_stage, name, None) is not None for name in poolers)

    @property
    def _anchor_generator(self) -> object:
        return self.model.anchor_generator

    def _parts_called_whole(self) -> Sequence[str]:
        return "backbone", "head"

    def _own_pass(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> tuple[list[Detections], Encoded | None]:
        with recorded_inputs(self._anchor_generator) as calls:
            found = self._own_detections(images)
        if len(calls) != 1 or len(calls[0][0].image_sizes) != len(images):
            return found, None
        resized, levels = calls[0][:2]
        sizes = [_size(image) for image in images]
        resized_targets: list[Target] = [
            {"boxes": rescaled(t["boxes"].as_subclass(Tensor), size, new), "labels": t["labels"]}
            for t, size, new in zip(targets or (), sizes, resized.image_sizes, strict=False)
        ]
        return found, Encoded(
            images=resized,
            targets=resized_targets,
            features={str(number): level for number, level in enumerate(levels)},
            original_sizes=sizes,
        )

    def _own_detections(self, images: Sequence[Tensor]) -> list[Detections]:
        """Call the model's `forward`, and give its detections under our labels."""
        with true_gradients(self.model, images[0]):
            # Copies, because a hook may well work in place.
            outputs = self.model([image.clone() for image in images])
        if not isinstance(outputs, list | tuple) or not all(
            isinstance(each, Mapping) and each.keys() >= set(_KEYS) for each in outputs
        ):
            raise UserError(
                f"The forward of this {type(self.model).__name__} doesn't give torchvision's "
                "detections. Wrap it in a function that gives a dict of boxes, scores and labels "
                "for each image."
            )
        found = []
        for output, image in zip(outputs, images, strict=True):
            own = {key: torch.as_tensor(output[key], device=image.device) for key in _KEYS}
            own["boxes"] = own["boxes"].reshape(-1, 4)
            own["labels"] = own["labels"].long() + self._shift
            found.append({key: values[own["labels"] > 0] for key, values in own.items()})
        return found

    def _own_candidates(self, image: Tensor) -> Candidates:
        with self._keeping_more():
            (found,) = self._own_detections([image])
        return as_candidates(found, self.class_count or len(self.class_names or ()))

    def _keeping_more(self) -> AbstractContextManager[None]:
        """Relax the model's thresholds, so that its detections can stand in for candidates."""
        if self.has_masks_or_keypoints:  # for so many detections, they would fill the memory
            return nullcontext()
        return with_attributes(
            self._last_stage,
            score_thresh=min(getattr(self._last_stage, "score_thresh", 0), _LOW_THRESHOLD),
            nms_thresh=_NO_NMS,
            detections_per_img=max(self.detection_limit or 0, _MANY_DETECTIONS),
        )

    def _own_training_losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        plain = [
            {"boxes": t["boxes"].clone(), "labels": t["labels"] - self._shift} for t in targets
        ]
        # The data has boxes only, so the heads for masks and keypoints sit out.
        with with_attributes(self._last_stage, mask_roi_pool=None, keypoint_roi_pool=None):
            losses = self.model([image.clone() for image in images], plain)
        if not isinstance(losses, Mapping):
            raise UserError(
                f"In training mode, the forward of this {type(self.model).__name__} gives a "
                f"{type(losses).__name__} and no dict of losses. Test it with fit=false."
            )
        return dict(losses)


def _resized(
    transform: Any, images: Sequence[Tensor], targets: Sequence[Target] | None, drawing: Drawing
) -> tuple[ImageList, list[Target] | None]:
    """Do what `transform` does, without uploading its constants anew for each image."""
    plain: list[Target] = [{"boxes": t["boxes"], "labels": t["labels"]} for t in targets or ()]
    is_stock = type(transform) is GeneralizedRCNNTransform
    # The transform itself also gives the error for an image of the wrong kind.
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
    scores = find_weight(weights, "roi_heads.box_predictor.cls_score.weight")
    if scores is not None:
        return len(scores)
    for classes, coordinates in _LAST_LAYERS:
        scores = find_weight(weights, f"head.classification_head.{classes}.weight")
        boxes = find_weight(weights, f"head.regression_head.{coordinates}.weight")
        if scores is not None and boxes is not None:
            anchors_per_cell = max(len(boxes) // 4, 1)
            return len(scores) // anchors_per_cell
    return None
