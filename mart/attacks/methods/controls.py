"""Controls change images blindly, within the budgets of the attacks that they stand beside."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from msgspec.structs import replace
from torch import Tensor

from mart.attacks.base import Attack, AttackStats
from mart.attacks.scene import Scene
from mart.attacks.search.requests import Search
from mart.attacks.threats.balls import L2Ball, LinfBall
from mart.attacks.threats.base import ThreatModel
from mart.attacks.threats.patches import Patch
from mart.storage.results import AttackDescription
from mart.types import Detector

# A threat model as the settings of `noise` or `random_patch`, such as `eps` and `norm`.
Budget: TypeAlias = dict[str, float | str | bool]


class Noise(Attack):
    """A change in a random direction, as large as the threat model allows."""

    def __init__(self, threat: ThreatModel) -> None:
        self.threat = threat

    def describe(self) -> AttackDescription:
        return replace(super().describe(), control=True)

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        yield from ()  # it asks nothing of the detector
        heading = torch.randn_like(scene.colours) * self.threat.region(scene)
        change = self.threat.project(self.threat.radius * self.threat.direction(heading), scene)
        return torch.cat([self.threat.quantize(change, scene), scene.depth])


def budgets_to_match(control: Attack, attacks: Iterable[Attack]) -> list[Budget]:
    """Give each budget of `attacks` that fits the control's own settings, once."""
    own = _budget_of(control.threat)
    given = {key: value for key, value in own.items() if key not in control.open_settings}
    # A size means something else in another norm or place, so these settings must agree.
    deciding = given.keys() & {"eps", "norm", "placement", "size"}
    budgets: list[Budget] = []
    for attack in attacks:
        budget = _budget_of(attack.threat)
        if attack.describe().control or budget.keys() != own.keys():
            continue
        fits = all(budget[key] == own[key] for key in deciding)
        if fits and budget | given not in budgets:
            budgets.append(budget | given)
    return budgets


def name_endings(budgets: list[Budget]) -> list[tuple[str, str]]:
    """Tell the budgets apart, each by its kind and its amount, such as `("_l2", "_eps255")`.

    The plainest kind needs no ending, and nor does the only amount of a kind.
    """
    kinds = [_kind_ending(budget) for budget in budgets]
    plainest = min(kinds, key=len)
    endings = []
    for kind, budget in zip(kinds, budgets, strict=True):
        key = "eps" if "eps" in budget else "size"
        amount = f"_{key}{budget[key]:g}" if kinds.count(kind) > 1 else ""
        endings.append(("" if kind == plainest else kind, amount))
    return endings


def _kind_ending(budget: Budget) -> str:
    words = [budget.get("norm"), budget.get("placement")]
    words += [key for key in ("masked", "enlarge", "shade") if budget.get(key)]
    return "".join(f"_{word}" for word in words if word not in (None, "linf", "auto"))


def _budget_of(threat: ThreatModel) -> Budget:
    """Give an empty budget for a threat model that has no control."""
    if isinstance(threat, LinfBall | L2Ball):
        norm = "l2" if isinstance(threat, L2Ball) else "linf"
        return {"eps": threat.eps, "norm": norm, "masked": threat.masked}
    if isinstance(threat, Patch):
        return {key: getattr(threat, key) for key in ("placement", "size", "enlarge", "shade")}
    return {}
