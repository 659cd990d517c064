"""Conversions between stored pictures and the images of the code.

An image is float (C, H, W) in [0, 1]. Its levels are the same picture as uint8, from 0 to 255.
"""

import io
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mart.errors import UserError
from mart.runtime.determinism import repeatable_kernels

# CARLA spreads 0 to 1000 m over 24 bits, with red as the lowest byte.
DEPTH_RANGE_M = 1000.0
DEPTH_LEVELS = 2**24 - 1
_HALF_LEVEL = 0.5 / 255


def to_levels(image: Tensor) -> Tensor:
    """Round a float image in [0, 1] to uint8."""
    return (image * 255).round_().clamp_(0, 255).to(torch.uint8)


def from_levels(levels: Tensor) -> Tensor:
    """Turn uint8 into float32 in [0, 1], with the same bits on every device."""
    # Looked up, because a GPU's division may differ from a CPU's in the last bit.
    if levels.device.type != "cpu":
        return _level_values(levels.device)[levels.int()]
    return levels / 255


@cache
def _level_values(device: torch.device) -> Tensor:
    return (torch.arange(256) / 255).to(device)


def on_device(image: Tensor, device: torch.device) -> Tensor:
    """Move an image, and only then turn an 8-bit one into floats of four times the size."""
    image = image.to(device, non_blocking=device.type == "cuda")
    return from_levels(image) if image.dtype == torch.uint8 else image


def require_image(image: Tensor) -> None:
    """Refuse what is not float CHW in [0, 1]. Clamping it would attack another picture."""
    if not image.is_floating_point() or image.ndim != 3 or len(image) < 3:
        raise UserError(f"Images are float CHW in [0, 1], not {image.dtype} {tuple(image.shape)}.")
    low, high = torch.stack(image.detach().aminmax()).tolist()
    if not -_HALF_LEVEL <= low <= high <= 1 + _HALF_LEVEL:
        raise UserError(
            f"An image has values from {low:.4g} to {high:.4g}, and float images run from 0 to 1. "
            "Divide by 255 or give uint8, and leave normalising to the detector."
        )


def decode_depth(levels: Tensor) -> Tensor:
    """Turn a uint8 (3, H, W) depth picture into float32 (1, H, W), as a share of 1000 m."""
    red, green, blue = levels.double()
    return ((red + 256 * green + 65536 * blue) / DEPTH_LEVELS).float()[None]


def encode_depth(depth: Tensor) -> Tensor:
    """The inverse of `decode_depth`."""
    steps = (depth[0].cpu().double() * DEPTH_LEVELS).round().clamp(0, DEPTH_LEVELS).long()
    return torch.stack([steps % 256, steps // 256 % 256, steps // 65536]).to(torch.uint8)


def to_array(levels: Tensor) -> NDArray[np.uint8]:
    """Turn uint8 CHW into the HWC array that Pillow takes."""
    return levels.permute(1, 2, 0).contiguous().cpu().numpy()


def encode_png(levels: Tensor) -> bytes:
    """Give the PNG file of a uint8 (3, H, W) picture."""
    buffer = io.BytesIO()
    # Perturbed pixels hardly compress, so a higher level only costs time.
    Image.fromarray(to_array(levels)).save(buffer, format="PNG", compress_level=1)
    return buffer.getvalue()


def sampled_at(picture: Tensor, grid: Tensor, padding_mode: str = "zeros") -> Tensor:
    """Give `grid_sample` of one picture (C, H, W) at a grid (h, w, 2), as (C, h, w)."""
    pictures, grids = picture[None], grid[None].to(picture.device)
    with repeatable_kernels():
        return F.grid_sample(pictures, grids, padding_mode=padding_mode, align_corners=False)[0]


def resized(picture: Tensor, height: int, width: int) -> Tensor:
    """Resize one picture (C, H, W) with antialiasing. One of that size already stays as it is."""
    if picture.shape[1:] == (height, width):
        return picture
    with repeatable_kernels():
        return F.interpolate(picture[None], (height, width), mode="bilinear", antialias=True)[0]
