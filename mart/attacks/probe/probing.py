"""Find out before an attack whether the detector is random, and whether its gradient is of use.

The probe takes one small step along the gradient, with BPDA and without, and compares the change
of an objective with what the gradient predicted. Such checks are advised by Carlini et al. (2019),
"On Evaluating Adversarial Robustness".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mart.attacks.objectives.base import Objective, SharedObjective
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.probe.bpda import WithBPDA
from mart.attacks.probe.result import Gradient, ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Search
from mart.runtime.randomness import Draws
from mart.types import (
    ABSENT_LOGIT,
    Candidates,
    DefenseBehaviour,
    Detector,
    Examinable,
    Target,
    capabilities,
    follows_detections,
    look_for_gradient,
)

PROBED_IMAGES = 3
# The levels of a second try. A jump in the output, as when a proposal drops out, can outweigh all
# that one level does.
LONGER_STEP = 4
# Networks are far from linear even over one level, so even a sound gradient predicts far too much.
_SOUND_AGREEMENT = 0.05
_CLEARLY_BETTER = 1.5  # the factor by which BPDA must beat the true gradient
_TOP_CANDIDATES = 20
# The mean size of the top candidates' log-odds: its ordinary range, and a typical value.
_USUAL_SIZES, _TYPICAL_SIZE = (0.25, 12), 3


@dataclass
class _TopLogits(SharedObjective):
    """The sum of the best log-odds. It needs no labels, and doesn't saturate."""

    logits: Tensor | None = None  # those of the first call, on the clean image

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        best = candidates.logits.amax(dim=1)
        best = best.topk(min(_TOP_CANDIDATES, len(best))).values
        if self.logits is None:
            self.logits = best.detach()
        return best.sum()

    def scale(self) -> float:
        """Give the power of two that brings log-odds of an unusual size back to a typical one."""
        if self.logits is None:
            return 1.0
        size = self.logits.abs().mean().item()
        if not 0 < size < math.inf or _USUAL_SIZES[0] <= size <= _USUAL_SIZES[1]:
            return 1.0
        return float(2 ** round(math.log2(size / _TYPICAL_SIZE)))


@dataclass
class _TopDetections(_TopLogits):
    """The same for final detections, whose coming and going must not count as a step's effect."""

    def of(self, candidates: Candidates, target: Target) -> Tensor:
        best = candidates.logits.amax(dim=1)
        best = best[best > ABSENT_LOGIT].sort(descending=True).values[:_TOP_CANDIDATES]
        if self.logits is None:
            self.logits = best.detach()
        return best[: len(self.logits)].sum() + self.logits[len(best) :].sum()

    def scale(self) -> float:
        """A few detections may all score near 0.5, or near 1, by chance."""
        if self.logits is None or len(self.logits) < _TOP_CANDIDATES:
            return 1.0
        return super().scale()


class _Step(NamedTuple):
    effect: float = 0.0  # the rise of the objective
    agreement: float = 0.0  # the effect, as a share of what the gradient predicted
    dead: bool = False


def examine_defenses(detector: Detector, image: Tensor) -> list[DefenseBehaviour]:
    """Ask each declared defence how it behaves. That takes no pass of the detector."""
    parts = detector.modules() if isinstance(detector, nn.Module) else ()
    return [part.examine(image) for part in parts if isinstance(part, Examinable)]


def probe(detector: Detector, scene: Scene, step_levels: int = 1) -> Search[ProbeResult]:
    """Examine the whole model on one image, for about the cost of three gradients."""
    image = torch.cat([scene.colours, scene.depth])
    defenses = examine_defenses(detector, image)
    draws = [Draws(seed, image.device) for seed in (0, 1)]
    first = yield DetectionRequest(image, draws=draws[0])
    second = yield DetectionRequest(image, draws=draws[1])
    varies = draws[0].were_used() or not all(
        first[key].shape == second[key].shape and first[key].allclose(second[key], atol=1e-4)
        for key in ("scores", "boxes")
    )
    probe_result = ProbeResult(random=varies, gradient="absent", defenses=defenses)
    look_for_gradient(detector, image)
    gives, top_logits = capabilities(detector), _TopLogits()
    if not gives & {"candidates", "losses"}:
        return probe_result
    if follows_detections(detector):
        probe_result, top_logits = replace(probe_result, follows_detections=True), _TopDetections()
        if not len(first["scores"]):
            return replace(probe_result, gradient="sound")

    objective = top_logits if "candidates" in gives else TrainingLoss()
    with_bpda = WithBPDA(detector)
    step = yield from _try_a_step(with_bpda, objective, image, scene, step_levels)
    gradient: Gradient = "sound"
    cut_off = False
    if with_bpda.replaced:
        plain = yield from _try_a_step(None, objective, image, scene, step_levels)
        cut_off = plain.dead and not step.dead
        if step.effect > _CLEARLY_BETTER * max(plain.effect, 0):
            gradient = "hidden"
        else:
            step = plain
    return replace(
        probe_result,
        gradient=gradient if step.agreement >= _SOUND_AGREEMENT else "useless",
        agreement=step.agreement,
        step_levels=step_levels,
        cut_off=cut_off,
        logit_scale=top_logits.scale(),
    )


def agreed(results: Sequence[ProbeResult]) -> ProbeResult:
    """Join several images' results: that with the median agreement, and random if any is."""
    by_agreement = sorted(results, key=lambda each: each.agreement or 0)
    return replace(by_agreement[len(results) // 2], random=any(each.random for each in results))


def _try_a_step(
    detector: Detector | None, objective: Objective, image: Tensor, scene: Scene, levels: int
) -> Search[_Step]:
    """Move each value by `levels` along the gradient. None is the detector under test."""

    def at(pixels: Tensor, *, with_gradients: bool) -> GradientRequest:
        return GradientRequest(
            objective,
            scene.target,
            [pixels],
            lambda point: point[0],
            pixels.shape,
            with_gradients,
            draws=Draws(0, image.device),
            detector=detector,
        )

    before, (gradient,), dead = yield at(image, with_gradients=True)
    stepped = torch.cat([(image + levels / 255 * gradient.sign())[:3].clamp(0, 1), image[3:]])
    predicted = (gradient * (stepped - image)).sum().item()
    if dead or not predicted:
        return _Step(dead=True)
    effect = (yield at(stepped, with_gradients=False)).value - before
    if not math.isfinite(effect):
        return _Step()
    return _Step(effect, effect / predicted)
