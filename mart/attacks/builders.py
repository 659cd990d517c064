"""The ready attacks. Budgets and steps come in 8-bit levels, and are converted here, once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from mart.attacks.base import Attack, Effort
from mart.attacks.cascade import Cascade
from mart.attacks.loop import GradientAttack
from mart.attacks.objectives import OBJECTIVES, Objective, TrainingLoss
from mart.attacks.patches import Patch
from mart.attacks.precision import Erode, Outrank
from mart.attacks.scene import Scene
from mart.attacks.steppers import STEPPERS, Annealed, Stepper
from mart.attacks.threats import DepthBall, FreeInMask, L2Ball, LinfBall, ThreatModel
from mart.attacks.universal import UniversalAttack, UniversalPatch, UniversalPerturbation
from mart.errors import UserError, require_choice, require_int, require_number
from mart.pixels import DEPTH_RANGE_M
from mart.types import Detector

STANDARD_VERSION = 2
# For each version: the objective, its steps, and the first step's share of eps.
_STANDARD_MEMBERS: dict[int, list[tuple[type[Objective], int, float]]] = {
    1: [
        (TrainingLoss, 5, 1.0),
        (Outrank, 5, 0.75),
        (Outrank, 10, 0.75),
        (TrainingLoss, 20, 1.0),
        (Outrank, 20, 0.5),
    ],
    2: [(Erode, 10, 1.0), (Outrank, 10, 0.75), (Erode, 20, 1.0), (TrainingLoss, 20, 1.0)],
}
_STANDARD_NEGLIGIBLE = {1: 0.02, 2: 0.001}
_SMALLEST_STEP = 0.1  # levels; anything less was almost surely meant on a scale of 0 to 1

ObjectiveSetting = str | Sequence[str] | Objective
StepperSetting = str | type[Stepper]


class SearchSettings(TypedDict, total=False):
    """What every gradient attack can be told; `GradientAttack` explains them.

    `objective` is a name, a list of loss terms or an `Objective`. `stepper` is a name or a class.
    """

    steps: int
    step_size: float | None
    restarts: int
    objective: ObjectiveSetting
    stepper: StepperSetting
    random_start: bool
    labels: str
    keep: str
    depth_eps_m: float | None


def pgd(
    *, eps: float = 8, norm: str = "linf", masked: bool = False, **search: Unpack[SearchSettings]
) -> GradientAttack:
    """Projected gradient ascent within `eps` levels, in the `linf` or `l2` norm."""
    return _gradient_attack(_ball(eps, norm, masked), {"steps": 10, **search})


def mask(**search: Unpack[SearchSettings]) -> GradientAttack:
    """Any colours inside each image's perturbable mask."""
    return _gradient_attack(FreeInMask(), {"steps": 50, "random_start": False, **search})


def patch(
    *,
    placement: str = "auto",
    size: float = 0.25,
    resolution: int | None = None,
    enlarge: float = 0.0,
    shade: bool = False,
    **search: Unpack[SearchSettings],
) -> GradientAttack:
    """A patch made for each image; `Patch` explains the settings."""
    threat = Patch(
        placement=placement, size=size, resolution=resolution, enlarge=enlarge, shade=shade
    )
    defaults: SearchSettings = {"steps": 50, "objective": "flood", "stepper": "annealed"}
    return _gradient_attack(threat, {**defaults, **search})


class _Noise(Attack):
    def __init__(self, threat: ThreatModel) -> None:
        self.threat = threat

    @property
    def gradient_budget(self) -> int:
        return 0

    def search(self, detector: Detector, scene: Scene, effort: Effort) -> Tensor:
        heading = torch.randn_like(scene.colours) * self.threat.region(scene)
        change = self.threat.project(self.threat.radius * self.threat.direction(heading), scene)
        return torch.cat([self.threat.quantize(change, scene), scene.depth])


def noise(*, eps: float = 8, norm: str = "linf", masked: bool = False) -> Attack:
    """The control: a random change that uses the whole budget."""
    return _Noise(_ball(eps, norm, masked))


def standard(
    *, eps: float = 8, max_gradients: int | None = None, version: int = STANDARD_VERSION
) -> Cascade:
    """The fixed L-infinity cascade. `max_gradients` shortens it, to compare at equal effort."""
    if version not in list(_STANDARD_MEMBERS):
        raise UserError(f"version={version} is unknown. This mart has 1 to {STANDARD_VERSION}.")
    threat = _ball(eps, "linf", masked=False)
    members = [
        GradientAttack(
            threat=threat,
            objective=objective(),
            stepper=Annealed,
            steps=steps,
            step_size=share * threat.radius,
            random_start=False,
            keep="damage",
            negligible=_STANDARD_NEGLIGIBLE[version],
        )
        for objective, steps, share in _STANDARD_MEMBERS[version]
    ]
    if max_gradients is None:
        return Cascade(members)
    capped, left = [], require_int("max_gradients", max_gradients, minimum=1)
    for member in members:
        if left > 0:
            capped.append(replace(member, steps=min(member.steps, left)))
            left -= member.steps
    return Cascade(capped)


def universal_patch(
    *,
    placement: str = "auto",
    size: float = 0.25,
    resolution: int = 64,
    scale: float = 0.2,
    rotation: float = 10.0,
    brightness: float = 0.1,
    steps: int = 500,
    step_size: float | None = None,
    objective: ObjectiveSetting = "outrank",
    stepper: StepperSetting = "annealed",
    file: str | Path | None = None,
) -> UniversalAttack:
    """One patch for all images. With `file`, it is that PNG and needs no fitting."""
    attack = UniversalPatch(
        threat=Patch(placement=placement, size=size),
        resolution=resolution,
        scale=scale,
        rotation=rotation,
        brightness=brightness,
        steps=steps,
        step_size=_step_size(step_size),
        objective=_objective(objective),
        stepper=_stepper(stepper),
    )
    return _loaded(attack, file)


def universal_perturbation(
    *,
    eps: float = 8,
    resolution: int = 128,
    steps: int = 500,
    step_size: float | None = None,
    objective: ObjectiveSetting = "outrank",
    stepper: StepperSetting = "annealed",
    file: str | Path | None = None,
) -> UniversalAttack:
    """One L-infinity perturbation for all images. With `file`, it is that PNG."""
    attack = UniversalPerturbation(
        threat=LinfBall(_eps(eps)),
        resolution=resolution,
        steps=steps,
        step_size=_step_size(step_size),
        objective=_objective(objective),
        stepper=_stepper(stepper),
    )
    return _loaded(attack, file)


def _loaded(attack: UniversalAttack, file: str | Path | None) -> UniversalAttack:
    if file is not None:
        attack.load(Path(file))
    return attack


def _gradient_attack(threat: ThreatModel, search: SearchSettings) -> GradientAttack:
    if unknown := search.keys() - SearchSettings.__annotations__.keys():
        known = ", ".join(SearchSettings.__annotations__)
        raise UserError(f"{min(unknown)} is no setting of this attack. It also takes: {known}.")
    depth_threat = None
    if (metres := search.get("depth_eps_m")) is not None:
        depth_threat = DepthBall(require_number("depth_eps_m", metres) / DEPTH_RANGE_M, threat)
    return GradientAttack(
        threat=threat,
        depth_threat=depth_threat,
        steps=search["steps"],
        step_size=_step_size(search.get("step_size")),
        restarts=search.get("restarts", 1),
        objective=_objective(search.get("objective", "loss")),
        stepper=_stepper(search.get("stepper", "sign")),
        random_start=search.get("random_start", True),
        labels=search.get("labels", "truth"),
        keep=search.get("keep", "objective"),
    )


def _ball(eps: float, norm: str, masked: bool) -> ThreatModel:
    if require_choice("norm", norm, ("linf", "l2")) == "l2":
        return L2Ball(_levels("eps", eps, smallest=1), masked)
    return LinfBall(_eps(eps), masked)


def _eps(eps: float) -> float:
    return _levels("eps", require_number("eps", eps, maximum=255), smallest=1)


def _step_size(step_size: float | None) -> float | None:
    return None if step_size is None else _levels("step_size", step_size, smallest=_SMALLEST_STEP)


def _levels(key: str, levels: float, *, smallest: float) -> float:
    if 0 < require_number(key, levels) < smallest:
        raise UserError(
            f"{key}={levels} is too small: it counts 8-bit levels (0 to 255), not a scale of "
            f"0 to 1. Did you mean {key}={max(round(levels * 255), 1)}?"
        )
    return levels / 255


def _objective(setting: ObjectiveSetting) -> Objective:
    if callable(setting):
        return setting
    if isinstance(setting, Sequence) and not isinstance(setting, str):
        return TrainingLoss(list(setting))
    return OBJECTIVES[require_choice("objective", setting, OBJECTIVES)]()


def _stepper(setting: StepperSetting) -> type[Stepper]:
    if isinstance(setting, type):
        return setting
    return STEPPERS[require_choice("stepper", setting, STEPPERS)]
