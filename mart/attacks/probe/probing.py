"""Look before attacking: is the detector random, and can its gradient be trusted?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mart.attacks.objectives.base import Objective, SharedObjective
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.probe.bpda import WithBPDA
from mart.attacks.probe.result import Gradient, ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Search
from mart.runtime.isolation import Draws
from mart.types import Candidates, DefenseFindings, Examinable, capabilities

PROBED_IMAGES = 3
# A jump in the output, as when a proposal drops out, can outweigh all that one level does.
LONGER_STEP = 4
# Networks are far from linear even over one level, so much of the promise is always lost.
_SOUND_AGREEMENT = 0.05
_CLEARLY_BETTER = 1.5
_LEADERS = 20
# The mean size of the leading candidates' log-odds: its ordinary range, and a typical value.
_USUAL_SIZES, _TYPICAL_SIZE = (0.25, 12), 3


@dataclass
class _Leaders(SharedObjective):
    """The sum of the best log-odds. It needs no labels, and doesn't saturate."""

    logits: Tensor | None = None

    def of(self, candidates: Candidates, target: Any) -> Tensor:
        best = candidates.logits.amax(dim=1)
        best = best.topk(min(_LEADERS, len(best))).values
        if self.logits is None:
            self.logits = best.detach()
        return best.sum()


class _Step(NamedTuple):
    effect: float = 0.0
    agreement: float = 0.0  # the effect, as a share of what the gradient promised
    dead: bool = False


def examine_defenses(detector: Any, image: Tensor) -> list[DefenseFindings]:
    parts = detector.modules() if isinstance(detector, nn.Module) else ()
    return [part.examine(image) for part in parts if isinstance(part, Examinable)]


def probe(detector: Any, scene: Scene, step_levels: int = 1) -> Search[ProbeResult]:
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
    gives, leaders = capabilities(detector), _Leaders()
    if not gives & {"candidates", "losses"}:
        return probe_result

    objective = leaders if "candidates" in gives else TrainingLoss()
    unmasked = WithBPDA(detector)
    step = yield from _try_a_step(unmasked, objective, image, scene, step_levels)
    gradient: Gradient = "sound"
    cut_off = False
    if unmasked.mended:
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
        logit_scale=_logit_scale(leaders.logits),
    )


def agreed(probe_result: Sequence[ProbeResult]) -> ProbeResult:
    """The findings of the image whose gradient did middling well, and any image's randomness."""
    middle = sorted(probe_result, key=lambda each: each.agreement or 0)[len(probe_result) // 2]
    return replace(middle, random=any(each.random for each in probe_result))


def _try_a_step(
    detector: Any, objective: Objective, image: Tensor, scene: Scene, levels: int
) -> Search[_Step]:
    """Move each value by `levels` along the gradient."""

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

    before, (slope,), dead = yield at(image, with_gradients=True)
    stepped = torch.cat([(image + levels / 255 * slope.sign())[:3].clamp(0, 1), image[3:]])
    promised = (slope * (stepped - image)).sum().item()
    if dead or not promised:
        return _Step(dead=True)
    effect = (yield at(stepped, with_gradients=False)).value - before
    return _Step(effect, effect / promised) if math.isfinite(effect) else _Step()


def _logit_scale(logits: Tensor | None) -> float:
    size = math.nan if logits is None else logits.abs().mean().item()
    if not 0 < size < math.inf or _USUAL_SIZES[0] <= size <= _USUAL_SIZES[1]:
        return 1.0
    return float(2 ** round(math.log2(size / _TYPICAL_SIZE)))
