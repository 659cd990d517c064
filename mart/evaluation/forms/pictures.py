"""A PIL picture, an array or a tensor, as an image (C, H, W)."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from mart.detectors.adapters.result_forms import to_tensor
from mart.errors import UserError

_CHANNELS = (1, 3, 4)
_EXPECTED = "Give (3, H, W) or (H, W, 3), as uint8 or as floats from 0 to 1."


def is_picture(given: object) -> bool:
    return isinstance(given, Image.Image | Tensor | np.ndarray)


def as_image(given: object) -> Tensor:
    """Give uint8 (3, H, W), or float32 with 3 channels or 4. The fourth is depth or alpha."""
    if isinstance(given, Image.Image):
        if given.mode.startswith(("I", "F")):
            raise UserError(f"Its picture has more than 8 bits ({given.mode}). Scale it to 0 to 1.")
        image: Tensor = pil_to_tensor(given.convert("RGB"))
        return image.contiguous()
    if isinstance(given, str | Path):
        raise UserError(f"Its image is the path {given}. Open it, as with PIL.Image.open.")
    if not is_picture(given):
        raise UserError(
            f"Its image is a {type(given).__name__}. Give one tensor, array or PIL picture."
        )
    image = to_tensor(given).detach()
    if not image.is_floating_point() and image.dtype != torch.uint8:
        raise UserError(f"Its image is {image.dtype}, which doesn't say what is white. {_EXPECTED}")
    image = _channels_first(image, is_array=isinstance(given, np.ndarray))
    if len(image) == 1:
        image = image.expand(3, -1, -1)
    if image.dtype == torch.uint8 and (image[3:] != 255).any():
        raise UserError(
            "Its image has a fourth channel of 8 bits, which may be alpha or a measurement. Drop "
            "alpha, or divide by 255 for a detector that takes four channels."
        )
    image = image.float() if image.is_floating_point() else image[:3]
    return image.contiguous()  # random draws fill a tensor in the order of its memory


def _channels_first(image: Tensor, *, is_array: bool) -> Tensor:
    shape = tuple(image.shape)
    if image.ndim == 2:
        image = image[None]
    elif image.ndim == 4 and len(image) == 1:
        image = image[0]
    if image.ndim != 3 or not image.numel():
        raise UserError(f"Its image has the shape {shape}. {_EXPECTED}")
    may_be_first, may_be_last = len(image) in _CHANNELS, image.shape[-1] in _CHANNELS
    if may_be_first and may_be_last and is_array and len(shape) > 2:
        raise UserError(
            f"Its image is an array {shape}, whose channels may be first or last. Give a tensor "
            "(3, H, W) or a PIL picture."
        )
    if may_be_first:
        return image
    if may_be_last:
        return image.permute(2, 0, 1)
    if 2 in (len(image), image.shape[-1]):
        raise UserError(
            f'Its image {shape} has two channels, as grey with alpha does. Use .convert("RGB") on '
            "the PIL picture."
        )
    raise UserError(f"Its image has the shape {shape}. {_EXPECTED}")
