"""Do what a transformers image processor does, in torch, so that gradients reach the pixels."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from mart.detectors.box_coding import Size
from mart.detectors.prepared import constant
from mart.errors import require_int, warn

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(kw_only=True)
class Preprocessing:
    """By default DETR's: ImageNet's colours, with the sides between `min_size` and `max_size`."""

    min_size: int = 800
    max_size: int = 1333

    def __post_init__(self) -> None:
        require_int("min_size", self.min_size, minimum=1)
        require_int("max_size", self.max_size, minimum=1)

    @property
    def canvas(self) -> Size | None:
        """The size that every picture is padded to, if there is one."""
        return None

    def settings(self) -> dict[str, Any]:
        return dict(vars(self))

    def __call__(self, image: Tensor) -> Tensor:
        shorter = None if self.min_size >= self.max_size else [self.min_size]
        return _normalized(resize(image, shorter, max_size=self.max_size), _MEAN, _STD)


class OwnPreprocessing(Preprocessing):
    """That of the model's image processor, without its rounding to 8 bits after resizing."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    @property
    def canvas(self) -> Size | None:
        size = self.processor.pad_size if self.processor.do_pad else None
        return size and (size["height"], size["width"])

    @property
    def top_k(self) -> int | None:
        """How many detections its post-processing keeps, where that isn't one for each query."""
        given = inspect.signature(self.processor.post_process_object_detection).parameters
        return given["top_k"].default if "top_k" in given else None

    def settings(self) -> dict[str, Any]:
        return {"processor": self.processor.to_json_string()}

    def __call__(self, image: Tensor) -> Tensor:
        own = self.processor
        if own.do_resize:
            image = own.resize(image, size=own.size, resample=own.resample)
        image = image * (255 * (own.rescale_factor if own.do_rescale else 1))
        return _normalized(image, own.image_mean, own.image_std) if own.do_normalize else image


def processor_of(config: Any, source: str, *, offline: bool, sizes: Sequence[int | None]) -> Any:
    """Give the processor that was saved with a model, or else the usual one of its kind.

    Args:
        sizes: `min_size` and `max_size`, or None to keep its own. For a processor that gives every
            picture one size, they are the height and the width.
    """
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            source, local_files_only=offline, trust_remote_code=False, backend="torchvision"
        )
    except (OSError, ValueError):
        usual = IMAGE_PROCESSOR_MAPPING.get(type(config), {}).get("torchvision")
        processor = (usual or transformers.RTDetrImageProcessor)()
        if source:
            warn(f"{source} has no image processor, so {type(processor).__name__}'s defaults hold.")
    pairs = ("shortest_edge", "longest_edge"), ("max_height", "max_width"), ("height", "width")
    keys = next((pair for pair in pairs if processor.size.get(pair[0])), pairs[0])
    for key, name, size in zip(keys, ("min_size", "max_size"), sizes, strict=True):
        if size is not None:
            setattr(processor.size, key, require_int(name, size, minimum=1))
    return processor


def padded(images: Sequence[Tensor], canvas: Size | None) -> tuple[Tensor, Tensor]:
    """Give the images as one batch, and the mask of what is no padding."""
    sizes = [image.shape[1:] for image in images]
    height, width = map(max, zip(canvas or (0, 0), *sizes, strict=True))
    pairs = [(each, (0, width - each.shape[2], 0, height - each.shape[1])) for each in images]
    return (
        torch.stack([F.pad(image, pad) for image, pad in pairs]),
        torch.stack([F.pad(torch.ones_like(image[0]), pad) for image, pad in pairs]),
    )


def _normalized(image: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    centre, spread = (constant(tuple(each), image.device)[:, None, None] for each in (mean, std))
    return (image - centre) / spread
