"""Do what a transformers image processor does, in torch, so that gradients reach the pixels."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from mart.detectors.adapter import Settings, Sides
from mart.detectors.fast.box_coding import Size
from mart.detectors.fast.prepared import constant
from mart.errors import UserError, require_int
from mart.storage.checkpoints import MOST_SIDE

_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_FILES = ("preprocessor_config.json", "processor_config.json")
# The pairs of keys by which a processor may state its size.
_SIZE_KEYS = ("shortest_edge", "longest_edge"), ("max_height", "max_width"), ("height", "width")
# transformers has no processor on record for these kinds.
_USUAL = {
    "dab-detr": "ConditionalDetrImageProcessor",
    "d_fine": "RTDetrImageProcessor",
    "rt_detr_v2": "RTDetrImageProcessor",
}
# `min_size` and `max_size`, with None for the processor's own. Where every picture gets one size,
# they are its height and width.
ChosenSides = tuple[int | None, int | None]


# Journals are keyed by the names of these two classes and of their attributes.
@dataclass(kw_only=True)
class Preprocessing:
    """By default DETR's: ImageNet's colours, with the sides between `min_size` and `max_size`."""

    min_size: int = 800
    max_size: int = 1333

    def __post_init__(self) -> None:
        require_int("min_size", self.min_size, minimum=1)
        require_int("max_size", self.max_size, minimum=1)

    def __str__(self) -> str:
        return (
            f"Pictures are resized to a shorter side of {self.min_size} and a longer one of at "
            f"most {self.max_size}."
        )

    @property
    def sides(self) -> Sides:
        return self.min_size, self.max_size

    @sides.setter
    def sides(self, sides: Sides) -> None:
        self.min_size, self.max_size = sides

    @property
    def canvas(self) -> Size | None:
        """The size that every picture is padded to, if there is one."""
        return None

    @property
    def top_k(self) -> int | None:
        """How many detections post-processing keeps, where that isn't one for each query."""
        return None

    def as_processor(self) -> Any:
        """Give the image processor of transformers that takes these steps."""
        from transformers import DetrImageProcessor

        return DetrImageProcessor(size=dict(zip(_SIZE_KEYS[0], self.sides, strict=True)))

    def settings(self) -> Settings:
        return dict(vars(self))

    def __call__(self, image: Tensor) -> Tensor:
        shorter = None if self.min_size >= self.max_size else [self.min_size]
        return _normalized(resize(image, shorter, max_size=self.max_size), _MEAN, _STD)


class OwnPreprocessing(Preprocessing):
    """Prepares a picture as the model's image processor does, but without rounding to 8 bits.

    Resizing, rescaling and normalising in torch is quicker than calling the processor. Both are
    compared once on noise, and if they differ, the processor itself runs.
    """

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        # Noise that has to shrink shows every difference in resizing.
        shape = 3, 96, 2 * max(self.sides) + 33
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        with torch.inference_mode(False), torch.enable_grad():
            expected = self._by_itself(noise.clone().requires_grad_()).detach()
        self._antialias: bool | None = None  # None if our steps don't give its pixels
        # Code of the user's may act on only some pictures.
        if not has_users_code(processor):
            for antialias in (True, False):
                ours = self._by_steps(noise, antialias)
                if ours.shape == expected.shape and torch.allclose(ours, expected, atol=1e-3):
                    self._antialias = antialias
                    break

    def __str__(self) -> str:
        size, name = self.processor.size, type(self.processor).__name__
        if not self.processor.do_resize:
            return f"{name} keeps each picture's size."
        keys = [key for key in _size_keys(self.processor) if size.get(key)]
        return f"{name} resizes pictures to {', '.join(f'{key}={size[key]}' for key in keys)}."

    @property
    def sides(self) -> Sides:
        return sides_of(self.processor)

    @sides.setter
    def sides(self, sides: Sides) -> None:
        set_sides(self.processor, sides)

    @property
    def canvas(self) -> Size | None:
        size = self.processor.pad_size if self.processor.do_pad else None
        return size and (size["height"], size["width"])

    @property
    def top_k(self) -> int | None:
        given = inspect.signature(self.processor.post_process_object_detection).parameters
        return given["top_k"].default if "top_k" in given else None

    def as_processor(self) -> Any:
        return self.processor

    def settings(self) -> Settings:
        stored = {"processor": self.processor.to_json_string()}
        return stored if self._antialias else {**stored, "antialias": self._antialias}

    def __call__(self, image: Tensor) -> Tensor:
        if self._antialias is None:
            return self._by_itself(image)
        return self._by_steps(image, self._antialias)

    def _by_steps(self, image: Tensor, antialias: bool) -> Tensor:
        own = self.processor
        if own.do_resize:
            image = own.resize(image, size=own.size, resample=own.resample, antialias=antialias)
        image = image * (255 * (own.rescale_factor if own.do_rescale else 1))
        return _normalized(image, own.image_mean, own.image_std) if own.do_normalize else image

    def _by_itself(self, image: Tensor) -> Tensor:
        refusal = (
            f"The model's {type(self.processor).__name__} can't prepare a float tensor and keep "
            'its gradient. Load it with backend="torchvision", or wrap it and the model in a '
            "function for the attacks that need no gradient."
        )
        try:
            prepared = self.processor(
                image * 255, do_pad=False, input_data_format="channels_first", return_tensors="pt"
            )
        except (RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"{refusal} It says: {error}") from error
        pixels: Tensor = prepared["pixel_values"][0]
        if image.requires_grad and torch.is_grad_enabled() and not pixels.requires_grad:
            raise UserError(refusal)
        return pixels


def has_users_code(processor: Any) -> bool:
    is_stock = type(processor).__module__.startswith("transformers.")
    return not is_stock or any(map(inspect.isroutine, vars(processor).values()))


def is_stored(source: str) -> bool:
    """Whether a model's `name_or_path` is a folder, or a repo that was downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if not source or Path(source).is_dir():
        return bool(source)
    try:
        return isinstance(try_to_load_from_cache(source, "config.json"), str)
    except ValueError:  # no name of a repo
        return False


def saved_processor(source: str) -> Any:
    """Give the image processor that was saved with a model, or None if there is none."""
    import transformers

    if Path(source).is_dir() and not any(Path(source, name).exists() for name in _FILES):
        return None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            source, trust_remote_code=False, backend="torchvision"
        )
    except Exception as error:  # a damaged file raises all kinds
        if isinstance(error, OSError) and not Path(source).is_dir():
            return None
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"The image processor of {source} can't be loaded ({cause}).") from error
    for name in ("size", "pad_size", "crop_size"):
        for key, side in dict(getattr(processor, name, None) or {}).items():
            if side is not None and not (isinstance(side, int) and 0 < side <= MOST_SIDE):
                raise UserError(
                    f"The image processor of {source} has {name}.{key}={side}, which must be a "
                    f"whole number from 1 to {MOST_SIDE:,}."
                )
    return processor


def usual_processor(config: Any) -> Any:
    """Make the processor that this kind of model has by default."""
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    usual = IMAGE_PROCESSOR_MAPPING.get(type(config), {}).get("torchvision")
    if usual is None and config.model_type in _USUAL:
        usual = getattr(transformers, _USUAL[config.model_type])
    if usual is None:
        raise UserError(
            f"This {config.model_type} has no image processor, so nothing says how to prepare its "
            "pictures. Save its processor into its folder with save_pretrained."
        )
    if _window_side(config):  # it takes one size, which its backbone states
        side = config.backbone_config.image_size
        return usual(size={"height": side, "width": side})
    return usual()


def side_step(config: Any) -> int:
    """Give the number of pixels that the sides of the model's input should be a multiple of."""
    return _window_side(config) or max(getattr(config, "feat_strides", [1]))


def _window_side(config: Any) -> int | None:
    """LW-DETR's and RF-DETR's backbones cut each side into windows of whole patches."""
    backbone = getattr(config, "backbone_config", None)
    if backbone is None or not hasattr(backbone, "num_windows"):
        return None
    windows = getattr(backbone, "num_windows_side", backbone.num_windows)
    return int(backbone.patch_size * windows)


def prepares_as_detr(processor: Any) -> bool:
    """Whether `Preprocessing` takes the same steps."""
    usual = {"do_resize": True, "resample": 2, "do_rescale": True, "do_normalize": True}
    statistics = tuple(processor.image_mean or ()), tuple(processor.image_std or ())
    return (
        type(processor).__name__ == "DetrImageProcessor"
        and all(getattr(processor, key) == value for key, value in usual.items())
        and processor.pad_size is None
        and statistics == (_MEAN, _STD)
        and abs(255 * processor.rescale_factor - 1) < 1e-6
        and all(map(processor.size.get, _SIZE_KEYS[0]))
    )


def sides_of(processor: Any) -> Sides:
    first, second = map(processor.size.get, _size_keys(processor))
    return first or 1, second or first or 1


def set_sides(processor: Any, sides: ChosenSides) -> None:
    """None keeps the processor's own."""
    for key, name, side in zip(_size_keys(processor), ("min_size", "max_size"), sides, strict=True):
        if side is not None:
            setattr(processor.size, key, require_int(name, side, minimum=1))


def _size_keys(processor: Any) -> tuple[str, str]:
    return next((pair for pair in _SIZE_KEYS if processor.size.get(pair[0])), _SIZE_KEYS[0])


def padded(images: Sequence[Tensor], canvas: Size | None) -> tuple[Tensor, Tensor]:
    """Give the images as one batch (B, 3, H, W), and a mask (B, H, W) that is 0 on the padding."""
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
