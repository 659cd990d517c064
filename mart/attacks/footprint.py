"""Refuse at once a picture that is too large to attack, which would get the process killed."""

from collections.abc import Mapping

import torch

from mart.attacks.base import Attack
from mart.attacks.methods.cascade import Cascade
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.threats.patches import Patch
from mart.errors import UserError
from mart.runtime.memory import memory_limit

LARGE_PICTURE = 2**23  # pixels, from which its copies outweigh a detector's own memory
_BYTES_A_PIXEL = 3 * 4
_CLEAN_COPIES = 2  # the picture, and the one that a detector normalises
_GIB = 2**30
_RUNTIME = 3 * _GIB // 4  # Python, torch and a small detector


def held_copies(attack: Attack) -> float:
    """The float copies of a picture that the attack holds at its peak, at the least."""
    if isinstance(attack, Cascade):
        return max(map(held_copies, attack.members))
    if (
        not isinstance(attack, GradientAttack)
        or not attack.steps
        or isinstance(attack.threat, Patch)
    ):
        return 4
    # The picture, the iterate, its gradient, the next one and its projection; and the best one.
    return 5.25 + (attack.steps > 1 and attack.keep != "last") + attack.stepper.held_copies


def require_room(
    attacks: Mapping[str, Attack], width: int, height: int, device: torch.device
) -> None:
    if width * height < LARGE_PICTURE:
        return
    earlier = 0  # results that are still held; those of an attack's parts are not
    copies: dict[str, float] = {}
    for name, attack in attacks.items():
        copies[f"under {name}"] = held_copies(attack) + earlier
        earlier += "/" not in name
    for work, count in (copies or {"even without an attack": _CLEAN_COPIES}).items():
        each_pixel = count * _BYTES_A_PIXEL
        if device.type == "cuda":
            limit = torch.cuda.get_device_properties(device).total_memory
        else:
            limit = memory_limit()
        if (needed := _RUNTIME + each_pixel * width * height) > limit:
            fitting = max(limit - _RUNTIME, 0) / each_pixel / 1e6
            raise UserError(
                f"A picture of {width}x{height} needs at least {needed / _GIB:.1f} GiB "
                f"{work}, and this run can have {limit / _GIB:.1f} GiB on {device}. Cut such "
                f"pictures into tiles or scale them down, to well under {fitting:.0f} megapixels."
            )
