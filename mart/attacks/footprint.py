"""Refuse at once a picture that is too large to attack, which would get the process killed."""

from collections.abc import Container, Mapping

import torch

from mart.attacks.base import Attack
from mart.errors import UserError
from mart.runtime.memory import memory_limit

LARGE_PICTURE = 2**23  # pixels, from which its copies outweigh a detector's own memory
_BYTES_A_PIXEL = 3 * 4
_CLEAN_COPIES = 2  # the picture, and the one that a detector normalises
_GIB = 2**30
_RUNTIME = 3 * _GIB // 4  # Python, torch and a small detector


def require_room(
    attacks: Mapping[str, Attack],
    width: int,
    height: int,
    device: torch.device,
    parts: Container[str] = (),
) -> None:
    """Raise a `UserError` if a picture of this size can't fit under one of the attacks.

    Args:
        parts: The names of those that are parts of another attack, whose results are not kept.
    """
    if width * height < LARGE_PICTURE:
        return
    if not attacks:
        _require_copies(_CLEAN_COPIES, "even without an attack", width, height, device)
    kept_results = 0
    for name, attack in attacks.items():
        copies = attack.needs.image_copies + kept_results
        _require_copies(copies, f"under {name}", width, height, device)
        if name not in parts:
            kept_results += 1


def _require_copies(
    copies: float, work: str, width: int, height: int, device: torch.device
) -> None:
    if device.type == "cuda":
        limit = torch.cuda.get_device_properties(device).total_memory
    else:
        limit = memory_limit()
    each_pixel = copies * _BYTES_A_PIXEL
    needed = _RUNTIME + each_pixel * width * height
    if needed > limit:
        megapixels = max(limit - _RUNTIME, 0) / each_pixel / 1e6
        raise UserError(
            f"A picture of {width}x{height} needs at least {needed / _GIB:.1f} GiB "
            f"{work}, and this run can have {limit / _GIB:.1f} GiB on {device}. Cut such "
            f"pictures into tiles or scale them down, to well under {megapixels:.0f} megapixels."
        )
