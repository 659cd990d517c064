"""The self-checks of one attacked image, which don't rely on the search that made it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mart.attacks.scene import Scene
from mart.attacks.threats.base import BudgetError, ThreatModel, squared_length
from mart.pixels import DEPTH_RANGE_M, from_levels, to_levels
from mart.storage.attack_records import ImageChecks

if TYPE_CHECKING:
    from mart.attacks.base import AttackStats


def verify_budget(
    attacked: Tensor, scene: Scene, threat: ThreatModel, depth_threat: ThreatModel | None
) -> None:
    """Raise a `BudgetError` unless the image is made of 8-bit levels, and within both budgets."""
    colours, depth = attacked[:3], attacked[3:]
    if not torch.equal(from_levels(to_levels(colours)), colours):
        raise BudgetError("The attacked image is not made of 8-bit levels.")
    threat.verify(colours, scene)
    if depth_threat is not None:
        depth_threat.verify(depth, scene)
    elif len(attacked) != len(scene.image) or (len(depth) and not depth.equal(scene.depth)):
        raise BudgetError("The depth changed, though the attack has no depth budget.")


def image_checks(
    attacked: Tensor, scene: Scene, stats: "AttackStats", has_room: bool
) -> ImageChecks:
    change = to_levels(attacked[:3]).short() - scene.levels
    counts = change.abs().max(), squared_length(change), change.any(dim=0).sum()
    largest, squares, pixels = torch.stack(counts).tolist()  # one wait for the device
    depth_m = 0.0
    if len(scene.depth):
        depth_m = (attacked[3:] - scene.depth).abs().max().item() * DEPTH_RANGE_M
    return {
        "linf_levels": float(largest),
        "l2_levels": squares**0.5,
        "changed_share": pixels / change[0].numel(),
        "depth_m": depth_m,
        "gradients": len(stats.values),
        "queries": stats.queries,
        "dead_gradients": stats.dead_gradients,
        "float32_retries": stats.float32_retries,
        "empty_mask": int(not has_room),
    }
