"""`standard`: the cascade whose figures are quoted. A version of it never changes."""

from dataclasses import replace

from mart.attacks.declared import declare
from mart.attacks.methods.cascade import Cascade
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.standard.attack import Standard
from mart.attacks.objectives.classic import Objective, TrainingLoss
from mart.attacks.objectives.smooth_ap import Erode, Outrank
from mart.attacks.settings import DEFAULT_EPS, as_radius
from mart.attacks.steppers import Annealed
from mart.attacks.threats.base import LinfBall
from mart.errors import UserError, require_int

STANDARD_VERSION = 3
# For versions 1 and 2: the objective, its steps, and the first step's share of eps.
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


def standard(
    *, eps: float = DEFAULT_EPS, max_gradients: int | None = None, version: int = STANDARD_VERSION
) -> Cascade:
    """The fixed L-infinity cascade. `max_gradients` shortens it, to compare at equal effort."""
    if version not in [*_STANDARD_MEMBERS, 3]:
        raise UserError(f"version={version} is unknown. This mart has 1 to {STANDARD_VERSION}.")
    threat = LinfBall(as_radius(eps))
    if max_gradients is not None:
        require_int("max_gradients", max_gradients, minimum=1)
    if version == 3:
        attack: Cascade = Standard(threat, max_gradients)
    else:
        attack = _fixed_cascade(threat, max_gradients, version)
    return declare(attack, "standard", eps=eps, max_gradients=max_gradients, version=version)


def _fixed_cascade(threat: LinfBall, max_gradients: int | None, version: int) -> Cascade:
    members = [
        GradientAttack(
            threat=threat,
            objective=objective(),
            stepper=Annealed,
            steps=steps,
            step_size=share * threat.radius,
            random_start=False,
            keep="damage",
            draws=1,
            gradient="true",
            negligible=_STANDARD_NEGLIGIBLE[version],
        )
        for objective, steps, share in _STANDARD_MEMBERS[version]
    ]
    if max_gradients is None:
        return Cascade(members, version)
    capped, left = [], max_gradients
    for member in members:
        if left > 0:
            capped.append(replace(member, steps=min(member.steps, left)))
            left -= member.steps
    return Cascade(capped, version)
