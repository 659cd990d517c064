"""Stop a training whose loss is no longer a number."""

import torch
from torch import Tensor, nn

from mart.distributed import largest_across_ranks
from mart.errors import UserError

# A float16 step with an infinite loss is skipped, and the next may be fine.
_PATIENCE = 20


class DivergenceGuard:
    """Counts losses that are not finite on their own device, and reads the count only if asked."""

    def __init__(self) -> None:
        self._streak = torch.tensor(0)

    def observe(self, loss: Tensor) -> None:
        self._streak = (self._streak + 1) * ~loss.detach().isfinite()

    def check(self, network: nn.Module, step: int) -> None:
        """Raise after many such losses in a row, or once the weights show it. Call on all ranks."""
        (streak,) = largest_across_ranks([int(self._streak)])
        if streak >= _PATIENCE or (streak and not _is_finite(network)):
            raise _diverged(f"The loss has not been finite since step {step - streak + 1}")


def require_finite_weights(network: nn.Module, step: int) -> None:
    if not _is_finite(network):
        raise _diverged(f"The weights are not finite after step {step}")


def _is_finite(network: nn.Module) -> bool:
    return all(bool(parameter.isfinite().all()) for parameter in network.parameters())


def _diverged(finding: str) -> UserError:
    return UserError(
        f"{finding}. checkpoints/last.ckpt keeps the last good weights. "
        "Lower model.optimizer.lr (with Muon, model.hardening_lr) or model.gradient_clip_norm."
    )
