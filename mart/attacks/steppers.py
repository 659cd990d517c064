"""Steppers: how an attack moves its variable. One is made for each image and restart."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor


class Stepper:
    """One step of projected gradient ascent: normalise the gradient, step along it, and project.

    A subclass overrides `heading`, `size_at` or the whole `step`, and may keep state between calls.

    Args:
        step_size: On the images' scale of 0 to 1.
        steps: How many will be taken.
        direction: The threat model's normalisation of a gradient, such as its sign.
        project: The threat model's projection onto what it allows.
    """

    held_copies = 0  # of the variable, in the stepper's state

    def __init__(
        self,
        *,
        step_size: float,
        steps: int,
        direction: Callable[[Tensor], Tensor],
        project: Callable[[Tensor], Tensor],
    ) -> None:
        self.step_size = step_size
        self.steps = steps
        self.direction = direction
        self.project = project

    @staticmethod
    def default_step_size(radius: float, steps: int) -> float:
        """Give enough to cross the whole range and a bit more, as Madry et al. (2018) do."""
        return radius * min(2.5 / max(steps, 1), 1.0)

    def step(self, variable: Tensor, gradient: Tensor, value: float, index: int) -> Tensor:
        """Give the next variable, from the objective's value and gradient at step `index`."""
        move = self.direction(self.heading(gradient))  # normalise
        move = self.size_at(index) * move
        stepped = move.add_(variable)  # in place, to spare a copy of the image
        return self.project(stepped)

    def heading(self, gradient: Tensor) -> Tensor:
        """Give what the step follows in place of the gradient."""
        return gradient

    def size_at(self, index: int) -> float:
        """Give the size of step `index`, which counts from 0."""
        return self.step_size


class SignStep(Stepper):
    """Fixed steps of steepest ascent: along the gradient's sign, or for L2 the gradient itself."""


class Momentum(Stepper):
    """Follows a running sum of gradients of equal mean size, as MI-FGSM (Dong et al., 2018)."""

    decay = 0.9
    held_copies = 1
    _velocity: Tensor | float = 0.0

    def heading(self, gradient: Tensor) -> Tensor:
        self._velocity = velocity = self.decay * self._velocity + _unit_mean(gradient)
        return velocity


class Annealed(Momentum):
    """Light momentum, with steps that start large and shrink along a cosine."""

    decay = 0.5

    @staticmethod
    def default_step_size(radius: float, steps: int) -> float:
        return radius

    def size_at(self, index: int) -> float:
        return self.step_size * (1 + math.cos(math.pi * index / self.steps)) / 2


class Adam(Stepper):
    """Adam (Kingma and Ba, 2015), with `step_size` as its learning rate."""

    held_copies = 3
    _optimizer: torch.optim.Adam | None = None

    def step(self, variable: Tensor, gradient: Tensor, value: float, index: int) -> Tensor:
        if self._optimizer is None:
            self._parameter = torch.zeros_like(variable)
            # Adam moves each value by about lr, so an L2 step must be spread over all of them.
            spread = self.direction(torch.ones_like(variable)).max().item()
            # Pixel gradients are often smaller than the usual epsilon.
            self._optimizer = torch.optim.Adam(
                [self._parameter], lr=self.step_size * spread, eps=1e-16, maximize=True
            )
        self._parameter.copy_(variable).grad = gradient.contiguous()
        self._optimizer.step()
        return self.project(self._parameter.clone())


class Apgd(Stepper):
    """Auto-PGD: when progress stalls, it halves the step and goes back to the best iterate.

    The constants are those of Croce and Hein (2020), "Reliable Evaluation of Adversarial
    Robustness with an Ensemble of Diverse Parameter-free Attacks".
    """

    held_copies = 3

    @staticmethod
    def default_step_size(radius: float, steps: int) -> float:
        return 2 * radius

    def step(self, variable: Tensor, gradient: Tensor, value: float, index: int) -> Tensor:
        if index == 0:
            self._values: list[float] = []
            self._previous, self._best = variable, (value, variable, gradient)
            self._best_at_checkpoint, self._halved_at_checkpoint = value, False
            self._window = max(math.ceil(0.22 * self.steps), 1)
            self._next_checkpoint = self._window
        self._values.append(value)
        if value > self._best[0]:
            self._best = value, variable, gradient
        if index == self._next_checkpoint and self._has_stalled():
            self.step_size /= 2
            _, variable, gradient = self._best
            self._previous = variable

        ahead = super().step(variable, gradient, value, index)
        if index > 0:
            blend = 0.75 * (ahead - variable) + 0.25 * (variable - self._previous)
            ahead = self.project(variable + blend)
        self._previous = variable
        return ahead

    def _has_stalled(self) -> bool:
        """Check the progress since the last checkpoint, and set the next one a little closer."""
        recent = self._values[-self._window - 1 :]
        rises = sum(after > before for before, after in pairwise(recent))
        no_record = not self._halved_at_checkpoint and self._best[0] <= self._best_at_checkpoint
        stalled = rises < 0.75 * self._window or no_record
        self._best_at_checkpoint, self._halved_at_checkpoint = self._best[0], stalled
        self._window = max(self._window - round(0.03 * self.steps), math.ceil(0.06 * self.steps))
        self._next_checkpoint += self._window
        return stalled


def _unit_mean(gradient: Tensor) -> Tensor:
    return gradient / gradient.abs().mean().clamp(min=torch.finfo(torch.float32).tiny)


STEPPERS: dict[str, type[Stepper]] = {
    "sign": SignStep,
    "momentum": Momentum,
    "annealed": Annealed,
    "adam": Adam,
    "apgd": Apgd,
}
