"""The optimizer, and a learning rate that follows from the step alone."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from mart.errors import require_choice, require_number
from mart.models.muon import Muon

# The one-cycle schedule of Smith and Topin (2017, arXiv:1708.07120), with the defaults of torch's
# OneCycleLR: the rate rises for 30% of the run, from a 25th of its peak.
_RISING_SHARE, _FIRST_SHARE, _LAST_SHARE = 0.3, 1 / 25, 1 / 250_000


@dataclass(kw_only=True)
class Optimization:
    """An optimizer factory. Subclass it for another optimizer or schedule.

    Attributes:
        name: `sgd`, `adamw` or `muon`.
        lr: The peak learning rate.
        momentum: For AdamW and Muon, the first beta.
        weight_decay: Not applied to biases and norms.
        schedule: `one_cycle` (cosine) or `constant`.
    """

    name: str = "adamw"
    lr: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 1e-4
    schedule: str = "one_cycle"

    def __post_init__(self) -> None:
        require_choice("name", self.name, ("sgd", "adamw", "muon"))
        require_choice("schedule", self.schedule, ("one_cycle", "constant"))
        require_number("lr", self.lr)
        require_number("momentum", self.momentum, maximum=0.9999)
        require_number("weight_decay", self.weight_decay)

    def __call__(self, network: nn.Module) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        fused = all(weight.is_cpu or weight.is_cuda for weight in trainable) or None
        betas = self.momentum, 0.999
        optimizer: torch.optim.Optimizer
        if self.name == "sgd":
            optimizer = torch.optim.SGD(groups, lr=self.lr, momentum=self.momentum, fused=fused)
        elif self.name == "adamw":
            optimizer = torch.optim.AdamW(groups, lr=self.lr, betas=betas, fused=fused)
        else:
            optimizer = Muon(network, groups, lr=self.lr, betas=betas, fused=fused)
        # With this flag it unscales float16 gradients itself, and Lightning refuses to clip them.
        vars(optimizer).pop("_step_supports_amp_scaling", None)
        return optimizer

    def rate_at(self, step: int, total_steps: int) -> float:
        """The learning rate of `step`, counted from 0. No state, so a resume can't disturb it."""
        if self.schedule == "constant":
            return self.lr
        done = min(step / max(total_steps, 1), 1.0)
        if done < _RISING_SHARE:
            floor, distance = _FIRST_SHARE, 1 - done / _RISING_SHARE
        else:
            floor, distance = _LAST_SHARE, (done - _RISING_SHARE) / (1 - _RISING_SHARE)
        return self.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * distance)) / 2)
