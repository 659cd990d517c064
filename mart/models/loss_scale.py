"""Follow float16 training's loss scale, and count the steps that it skips."""

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler


class LossScale:
    """Watches a `GradScaler`, which skips a step whose gradients overflow and lowers its scale.

    Each fall of the scale is counted on the device, so only `read` has to wait for it.
    """

    def __init__(self, scaler: GradScaler, device: torch.device, skipped: float = 0) -> None:
        self._scaler, self._one = scaler, torch.ones((), device=device)
        self._scale: Tensor = scaler.scale(self._one)
        self._skipped = skipped * self._one

    def observe(self) -> None:
        """Call after each optimizer step."""
        earlier, self._scale = self._scale, self._scaler.scale(self._one)
        self._skipped += self._scale < earlier

    def read(self) -> dict[str, float]:
        scale, skipped = torch.stack([self._scale, self._skipped]).tolist()
        return {"training/loss_scale": scale, "training/skipped_steps": skipped}
