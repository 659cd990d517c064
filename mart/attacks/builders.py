"""A builder for each `attack=` name, with its defaults. Budgets and steps count 8-bit levels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

from mart.attacks.aim import Classes
from mart.attacks.base import Attack
from mart.attacks.declared import declare, declared_settings
from mart.attacks.methods.controls import Budget, Noise
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.square import Square
from mart.attacks.methods.transfer import TRANSFER_REVISION, Transfer
from mart.attacks.methods.universal import UniversalAttack, UniversalPerturbation
from mart.attacks.methods.universal_patch import UniversalPatch
from mart.attacks.settings import (
    DEFAULT_EPS,
    SEARCH_DEFAULTS,
    BallSettings,
    ObjectiveSetting,
    PatchSettings,
    SearchSettings,
    StepperSetting,
    as_hide,
    as_objective,
    as_radius,
    as_step_size,
    as_stepper,
    ball,
    gradient_attack,
)
from mart.attacks.threats.balls import LinfBall
from mart.attacks.threats.mask import FreeInMask
from mart.attacks.threats.patches import Patch
from mart.types import Detector

# The defaults of both universal attacks.
_FITTING_STEPS = 500
_FITTING_OBJECTIVE = "outrank"
_FITTING_STEPPER = "annealed"
# It rises when the same settings give other pixels, so that no older journal or fit is reused.
_PATCH_REVISION = 1


def pgd(
    *,
    eps: float = DEFAULT_EPS,
    norm: str = "linf",
    masked: bool = False,
    **search: Unpack[SearchSettings],
) -> GradientAttack:
    """Projected gradient ascent within `eps` levels, in the `linf` or `l2` norm."""
    search = SEARCH_DEFAULTS | search
    attack = gradient_attack(ball(eps, norm, masked), search)
    return declare(attack, "pgd", eps=eps, norm=norm, masked=masked, **search)


def fgsm(**settings: Unpack[BallSettings]) -> GradientAttack:
    """`pgd` with one step of `eps` levels, from the clean image."""
    defaults: BallSettings = {"steps": 1, "random_start": False, "keep": "last"}
    return pgd(**defaults | settings)


def apgd(**settings: Unpack[BallSettings]) -> GradientAttack:
    """`pgd` with 50 steps that choose their own size, as in Auto-PGD."""
    defaults: BallSettings = {"steps": 50, "stepper": "apgd"}
    return pgd(**defaults | settings)


def pgd_l2(**settings: Unpack[BallSettings]) -> GradientAttack:
    """`pgd` whose `eps` is the Euclidean length of the whole change."""
    defaults: BallSettings = {"eps": 255, "norm": "l2"}
    return pgd(**defaults | settings)


def mask(**search: Unpack[SearchSettings]) -> GradientAttack:
    """Any colours inside each image's perturbable mask."""
    search = {**SEARCH_DEFAULTS, "steps": 50, "random_start": False, **search}
    return declare(gradient_attack(FreeInMask(), search), "mask", **search)


def patch(
    *,
    placement: str = Patch.placement,
    size: float = Patch.size,
    resolution: int | None = Patch.resolution,
    enlarge: float = Patch.enlarge,
    shade: bool = Patch.shade,
    **search: Unpack[SearchSettings],
) -> GradientAttack:
    """A patch made for each image; `Patch` explains the settings."""
    threat = Patch(
        placement=placement, size=size, resolution=resolution, enlarge=enlarge, shade=shade
    )
    defaults: SearchSettings = {"steps": 50, "objective": "flood", "stepper": "annealed"}
    search = SEARCH_DEFAULTS | defaults | search
    return declare(
        gradient_attack(threat, search),
        "patch",
        placement=placement,
        size=size,
        resolution=resolution,
        enlarge=enlarge,
        shade=shade,
        **search,
    )


def random_patch(**settings: Unpack[PatchSettings]) -> GradientAttack:
    """The control for patches: random colours in the same place.

    A test takes the place and the size from its patches, unless they are given.
    """
    defaults: PatchSettings = {"steps": 0, "objective": "loss", "keep": "last"}
    # A config spells the settings that the user left out as None.
    given: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
    control = patch(**{**defaults, **given})
    place = ("placement", "size", "enlarge", "shade")
    control.open_settings = tuple(key for key in place if key not in given)
    return control


def armory_patch(**settings: Unpack[PatchSettings]) -> GradientAttack:
    """Armory's published patch attack on CARLA."""
    # Armory adds 3% on each side.
    place: PatchSettings = {"placement": "corners", "enlarge": 0.06, "shade": True}
    search: PatchSettings = {"steps": 500, "step_size": 12.75, "stepper": "adam", "keep": "last"}
    return patch(**place | search | {"objective": "loss"} | settings)


def noise(
    *, eps: float | None = None, norm: str | None = None, masked: bool | None = None
) -> Attack:
    """The control: a random change that uses the whole budget.

    A test takes what is left out from its attacks. Alone, it changes each value by 8 levels.
    """
    given = {"eps": eps, "norm": norm, "masked": masked}
    eps = DEFAULT_EPS if eps is None else eps
    norm = "linf" if norm is None else norm
    masked = False if masked is None else masked
    control = declare(Noise(ball(eps, norm, masked)), "noise", eps=eps, norm=norm, masked=masked)
    control.open_settings = tuple(key for key, value in given.items() if value is None)
    return control


def with_budget(control: Attack, budget: Budget) -> Attack:
    """Build a control again within `budget`. One that was changed by hand stays as it is."""
    settings = declared_settings(control)
    if settings is None:
        return control
    builder: Callable[..., Attack] = noise if settings.pop("builder") == "noise" else patch
    return builder(**{**settings, **budget})


def square(
    *,
    eps: float = DEFAULT_EPS,
    queries: int = 1000,
    objective: str | None = None,
    classes: Classes = None,
) -> Square:
    """A random search within `eps` levels, from at most `queries` detection passes an image.

    It lowers the `map`, or with `objective="hide"` it loses the objects of `classes`.
    """
    attack = Square(
        threat=LinfBall(as_radius(eps)), queries=queries, hide=as_hide(objective, classes)
    )
    return declare(attack, "square", eps=eps, queries=queries, objective=objective, classes=classes)


def transfer(
    *,
    surrogate: Detector,
    eps: float = DEFAULT_EPS,
    steps: int = 40,
    objective: str | None = None,
    classes: Classes = None,
) -> Transfer:
    """A change within `eps` levels that is made on `surrogate`, a detector with gradients.

    It lowers the `map`, or with `objective="hide"` it loses the objects of `classes`.
    """
    hide = as_hide(objective, classes)
    attack = Transfer(threat=LinfBall(as_radius(eps)), surrogate=surrogate, steps=steps, hide=hide)
    return declare(
        attack,
        "transfer",
        surrogate=surrogate,
        eps=eps,
        steps=steps,
        objective=objective,
        classes=classes,
        revision=TRANSFER_REVISION,
    )


def universal_patch(
    *,
    placement: str = Patch.placement,
    size: float = Patch.size,
    resolution: int = 64,
    scale: float = UniversalPatch.scale,
    rotation: float = UniversalPatch.rotation,
    brightness: float = UniversalPatch.brightness,
    steps: int = _FITTING_STEPS,
    step_size: float | None = None,
    objective: ObjectiveSetting | None = None,
    classes: Classes = None,
    stepper: StepperSetting = _FITTING_STEPPER,
    draws: int | None = None,
    gradient: str | None = None,
    file: str | Path | None = None,
) -> UniversalAttack:
    """One patch for all images. With `file`, it is that PNG and needs no fitting.

    By default its objective is `hide` on objects or with `classes`, and else `outrank`.
    """
    hides = placement == "objects" or classes is not None
    default_objective = "hide" if hides else _FITTING_OBJECTIVE
    attack = UniversalPatch(
        threat=Patch(placement=placement, size=size),
        resolution=resolution,
        scale=scale,
        rotation=rotation,
        brightness=brightness,
        steps=steps,
        step_size=as_step_size(step_size),
        objective=as_objective(default_objective if objective is None else objective, classes),
        stepper=as_stepper(stepper),
        draws=draws,
        gradient=gradient,
    )
    view = {"scale": scale, "rotation": rotation, "brightness": brightness}
    fitting: dict[str, object] = {"steps": steps, "step_size": step_size, "stepper": stepper}
    fitting |= {"objective": objective, "classes": classes, "draws": draws, "gradient": gradient}
    place = {"placement": placement, "size": size, "resolution": resolution}
    declare(attack, "universal_patch", revision=_PATCH_REVISION, **place, **view, **fitting)
    return _loaded(attack, file)


def universal_perturbation(
    *,
    eps: float = DEFAULT_EPS,
    resolution: int = 128,
    steps: int = _FITTING_STEPS,
    step_size: float | None = None,
    objective: ObjectiveSetting = _FITTING_OBJECTIVE,
    classes: Classes = None,
    stepper: StepperSetting = _FITTING_STEPPER,
    draws: int | None = None,
    gradient: str | None = None,
    file: str | Path | None = None,
) -> UniversalAttack:
    """One L-infinity perturbation for all images. With `file`, it is that PNG."""
    attack = UniversalPerturbation(
        threat=LinfBall(as_radius(eps)),
        resolution=resolution,
        steps=steps,
        step_size=as_step_size(step_size),
        objective=as_objective(objective, classes),
        stepper=as_stepper(stepper),
        draws=draws,
        gradient=gradient,
    )
    fitting: dict[str, object] = {"steps": steps, "step_size": step_size, "stepper": stepper}
    fitting |= {"objective": objective, "classes": classes, "draws": draws, "gradient": gradient}
    declare(attack, "universal_perturbation", eps=eps, resolution=resolution, **fitting)
    return _loaded(attack, file)


def _loaded(attack: UniversalAttack, file: str | Path | None) -> UniversalAttack:
    if file is not None:
        attack.load(Path(file))
    return attack
