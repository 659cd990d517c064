"""`standard`: the cascade whose figures are quoted. A version of it never changes."""

from mart.attacks.declared import declare
from mart.attacks.methods.standard.attack import Standard
from mart.attacks.settings import DEFAULT_EPS, as_radius
from mart.attacks.threats.balls import LinfBall
from mart.errors import UserError, require_int

STANDARD_VERSION = 3


def standard(
    *, eps: float = DEFAULT_EPS, max_gradients: int | None = None, version: int = STANDARD_VERSION
) -> Standard:
    """The L-infinity attack to quote. `max_gradients` shortens it, to compare at equal effort."""
    if version != STANDARD_VERSION:
        raise UserError(f"version={version} is unknown. This mart has {STANDARD_VERSION}.")
    if max_gradients is not None:
        require_int("max_gradients", max_gradients, minimum=1)
    attack = Standard(LinfBall(as_radius(eps)), max_gradients)
    return declare(attack, "standard", eps=eps, max_gradients=max_gradients, version=version)
