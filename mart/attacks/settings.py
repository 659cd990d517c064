"""The builders' settings: their types, their checks, and their conversion from 8-bit levels."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from mart.attacks.aim import Classes, as_class_list
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.objectives.base import Objective
from mart.attacks.objectives.classic import OBJECTIVES, TrainingLoss
from mart.attacks.objectives.hide import Hide
from mart.attacks.steppers import STEPPERS, Stepper
from mart.attacks.threats.balls import L2Ball, LinfBall
from mart.attacks.threats.base import ThreatModel
from mart.attacks.threats.depth import DepthBall
from mart.errors import UserError, require_choice, require_number
from mart.pixels import DEPTH_RANGE_M

DEFAULT_EPS = 8
_SMALLEST_STEP = 0.1  # levels; anything less was almost surely meant on a scale of 0 to 1

ObjectiveSetting = str | Sequence[str] | Objective
StepperSetting = str | type[Stepper]


class SearchSettings(TypedDict, total=False):
    """What every gradient attack can be told; `GradientAttack` explains them.

    `objective` is a name, a list of loss terms or an `Objective`. `stepper` is a name or a class.
    `classes` are those that `objective="hide"` aims at.
    """

    steps: int
    step_size: float | None
    restarts: int
    draws: int | None
    gradient: str | None
    objective: ObjectiveSetting
    classes: Classes
    stepper: StepperSetting
    random_start: bool
    labels: str
    keep: str
    depth_eps_m: float | Literal["data"] | None


class BallSettings(SearchSettings, total=False):
    """Also the threat model of `pgd`."""

    eps: float
    norm: str
    masked: bool


class PatchSettings(SearchSettings, total=False):
    """Also the threat model of `patch`; `Patch` explains them."""

    placement: str
    size: float
    resolution: int | None
    enlarge: float
    shade: bool


SEARCH_DEFAULTS: SearchSettings = {
    "steps": 10,
    "step_size": None,
    "restarts": 1,
    "draws": None,
    "gradient": None,
    "objective": "loss",
    "classes": None,
    "stepper": "sign",
    "random_start": True,
    "labels": "truth",
    "keep": "objective",
    "depth_eps_m": None,
}


def gradient_attack(threat: ThreatModel, search: SearchSettings) -> GradientAttack:
    """Build the attack from settings that are complete, and still in the user's units."""
    unknown = search.keys() - SearchSettings.__annotations__.keys()
    if unknown:
        known = ", ".join(SearchSettings.__annotations__)
        raise UserError(f"{min(unknown)} is no setting of this attack. It also takes: {known}.")
    return GradientAttack(
        threat=threat,
        depth_threat=_depth_ball(search["depth_eps_m"], threat),
        objective=as_objective(search["objective"], search["classes"]),
        stepper=as_stepper(search["stepper"]),
        steps=search["steps"],
        step_size=as_step_size(search["step_size"]),
        restarts=search["restarts"],
        random_start=search["random_start"],
        draws=search["draws"],
        gradient=search["gradient"],
        labels=search["labels"],
        keep=search["keep"],
    )


def _depth_ball(metres: float | Literal["data"] | None, colours: ThreatModel) -> DepthBall | None:
    if metres is None:
        return None
    if metres == "data":
        return DepthBall(0, colours, per_image=True)
    return DepthBall(require_number("depth_eps_m", metres) / DEPTH_RANGE_M, colours)


def ball(eps: float, norm: str = "linf", masked: bool = False) -> ThreatModel:
    if require_choice("norm", norm, ("linf", "l2")) == "l2":
        return L2Ball(_levels("eps", eps, smallest=1), masked)
    return LinfBall(as_radius(eps), masked)


def as_radius(eps: float) -> float:
    return _levels("eps", require_number("eps", eps, maximum=255), smallest=1)


def as_step_size(step_size: float | None) -> float | None:
    if step_size is None:
        return None
    return _levels("step_size", step_size, smallest=_SMALLEST_STEP)


def _levels(key: str, levels: float, *, smallest: float) -> float:
    """Convert 8-bit levels to the images' scale of 0 to 1."""
    if 0 < require_number(key, levels) < smallest:
        raise UserError(
            f"{key}={levels} is too small: it counts 8-bit levels (0 to 255), not a scale of "
            f"0 to 1. Did you mean {key}={max(round(levels * 255), 1)}?"
        )
    return levels / 255


def as_objective(setting: ObjectiveSetting, classes: Classes = None) -> Objective:
    if classes is not None:
        return _hide(setting, classes)
    if callable(setting):
        return setting
    if isinstance(setting, Sequence) and not isinstance(setting, str):
        return TrainingLoss(list(setting))
    return OBJECTIVES[require_choice("objective", setting, OBJECTIVES)]()


def as_hide(objective: str | None, classes: Classes) -> Hide | None:
    """Check the settings of an attack that either lowers the `map`, for None, or hides objects."""
    if objective not in (None, "hide"):
        raise UserError(
            f"objective={objective} doesn't work with this attack. Set objective=hide, leave it "
            "out to lower the mAP, or use attack=pgd, which takes every objective."
        )
    if objective is None and classes is None:
        return None
    return _hide(objective, classes)


def _hide(objective: object, classes: Classes) -> Hide:
    if objective != "hide":
        raise UserError(
            f"classes={classes} only works with objective=hide. Set that too, or leave classes out."
        )
    return Hide(classes=None if classes is None else as_class_list(classes))


def as_stepper(setting: StepperSetting) -> type[Stepper]:
    if isinstance(setting, type):
        return setting
    return STEPPERS[require_choice("stepper", setting, STEPPERS)]
