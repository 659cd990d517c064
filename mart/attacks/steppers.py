"""Steppers: how an attack moves its variable. One is made for each image and restart."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor


class Stepper:
    """Moves by `size_at` in the direction that follows `heading` best, and projects.

    Subclasses override those two or `step`, and may keep state between calls.
    """

    held_copies = 0  # of the variable, in that state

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
        """Enough to cross the whole range, and a bit more."""
        return radius * min(2.5 / max(steps, 1), 1.0)

    def step(self, variable: Tensor, gradient: Tensor, value: float, index: int) -> Tensor:
        """Give the next variable, from the objective's value and gradient at step `index`."""
        move = self.size_at(index) * self.direction(self.heading(gradient))
        return self.project(move.add_(variable))

    def heading(self, gradient: Tensor) -> Tensor:
        return gradient

    def size_at(self, index: int) -> float:
        return self.step_size


class SignStep(Stepper):
    """Fixed steps of steepest ascent: along the gradient's sign, or for L2 the gradient itself."""


class Momentum(Stepper):
    """Follows a running sum of the gradients, each scaled to the same mean size."""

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
    """torch's Adam, with `step_size` as its learning rate."""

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
    """Auto-PGD (Croce and Hein, 2020): when progress stalls, halve the step and go back."""

    held_copies = 3

    @staticmethod
    def default_step_size(radius: float, steps: int) -> float:
        return 2 * radius

    def step(self, variable: Tensor, gradient: Tensor, value: float, index: int) -> Tensor:
        if index == 0:
            self._values: list[float] = []
            self._previous, self._best = variable, (value, variable, gradient)
            self._best_at_review, self._halved_at_review = value, False
            self._window = max(math.ceil(0.22 * self.steps), 1)
            self._next_review = self._window
        self._values.append(value)
        if value > self._best[0]:
            self._best = value, variable, gradient
        if index == self._next_review and self._review():
            self.step_size /= 2
            _, variable, gradient = self._best
            self._previous = variable

        ahead = super().step(variable, gradient, value, index)
        if index > 0:
            blend = 0.75 * (ahead - variable) + 0.25 * (variable - self._previous)
            ahead = self.project(variable + blend)
        self._previous = variable
        return ahead

    def _review(self) -> bool:
        """Whether the search stalled since the last review. Reviews come ever more often."""
        recent = self._values[-self._window - 1 :]
        rises = sum(after > before for before, after in pairwise(recent))
        no_record = not self._halved_at_review and self._best[0] <= self._best_at_review
        stalled = rises < 0.75 * self._window or no_record
        self._best_at_review, self._halved_at_review = self._best[0], stalled
        self._window = max(self._window - round(0.03 * self.steps), math.ceil(0.06 * self.steps))
        self._next_review += self._window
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
