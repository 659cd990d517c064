"""Fit one picture against the objects of many images, each under a view of its own.

That is expectation over transformation, from Athalye et al. (2018), "Synthesizing Robust
Adversarial Examples". The draws of a gradient follow from its number alone, so a fit that was
killed goes on exactly.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.fitting import FitContext, State
from mart.attacks.objectives.base import Objective
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import (
    GradientRequest,
    Point,
    Search,
    ValueAndGradient,
    drawing_from,
)
from mart.attacks.threats.stickers import RESOLUTION, Stickers
from mart.errors import UserError
from mart.pixels import resized, to_levels
from mart.runtime.randomness import Draws, derive_seed

_LAYER_SIDES = (RESOLUTION, 32, 16, 8)
_IMAGES_PER_STEP = 4
_LEARNING_RATE = 0.1
_CHECKPOINT = "fit"
# A checkpoint with anything else is damaged, and the fit starts again.
_CHECKPOINT_SHAPES = {"counts": (2,)} | {
    f"{name}_{index}": () if name == "step" else (3, side, side)
    for index, side in enumerate(_LAYER_SIDES)
    for name in ("layer", "step", "exp_avg", "exp_avg_sq")
}


class _Layers:
    """The picture as grey plus layers of several resolutions, which Adam moves together.

    The coarse layers gather the gradients of many pixels. So large shapes form first, which outlast
    any view, and the picture is smooth without a penalty.
    """

    def __init__(self, device: torch.device) -> None:
        self._layers = [torch.zeros(3, side, side, device=device) for side in _LAYER_SIDES]
        # The gradient of a pixel is often smaller than the usual epsilon.
        self._adam = torch.optim.Adam(self._layers, eps=1e-12, maximize=True)

    def picture(self) -> Tensor:
        return _summed(self._layers)

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        """Climb along the gradient of `picture`, and keep the picture within 0 and 1."""
        _, gradients = torch.autograd.functional.vjp(
            lambda *layers: _summed(layers), tuple(self._layers), gradient
        )
        for layer, own in zip(self._layers, gradients, strict=True):
            layer.grad = own
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        picture = self.picture()
        self._layers[0] += picture.clamp(0, 1) - picture

    def state_dict(self) -> State:
        return {
            f"{name}_{index}": value.cpu()
            for index, layer in enumerate(self._layers)
            for name, value in {"layer": layer, **self._adam.state[layer]}.items()
        }

    def load_state_dict(self, state: State) -> None:
        adam = self._adam.state_dict()
        for index, layer in enumerate(self._layers):
            layer.copy_(state[f"layer_{index}"])
            names = ("step", "exp_avg", "exp_avg_sq")
            adam["state"][index] = {name: state[f"{name}_{index}"] for name in names}
        self._adam.load_state_dict(adam)


def _summed(layers: Point) -> Tensor:
    return 0.5 + torch.stack([resized(each, RESOLUTION, RESOLUTION) for each in layers]).sum(dim=0)


def fit_picture(
    context: FitContext, stickers: Stickers, objective: Objective, gradients: int
) -> tuple[Tensor, int]:
    """Spend this many gradients, of one image each.

    Returns:
        The picture as uint8 (3, h, w) on the CPU, and how many gradients were zero or not finite.
    """
    order = _image_order(context, stickers, gradients)
    layers, done, dead = _Layers(context.device), 0, 0
    stored = context.checkpoints.read(_CHECKPOINT) if context.checkpoints else None
    if stored and {name: value.shape for name, value in stored.items()} == _CHECKPOINT_SHAPES:
        layers.load_state_dict(stored)
        done, dead = stored["counts"].tolist()

    batcher = Batcher[ValueAndGradient](context.detector, context.device, context.batch_size)
    with context.progress(gradients, done, "gradient") as advance:
        while done < gradients:
            numbers = range(done, min(done + _IMAGES_PER_STEP, gradients))
            picture, searches = layers.picture(), []
            for number in numbers:
                scene = Scene(*context.training_set[order[number]])
                draws = Draws(derive_seed(context.seed, "patch view", number), context.device)
                search = _gradient(context, stickers, objective, scene, picture)
                searches.append(drawing_from(draws, search, lambda: None))
            answers = batcher.run(searches)
            total = torch.stack([_weighted(each) for each in answers]).sum(dim=0)
            layers.step(total, _LEARNING_RATE * (1 + math.cos(math.pi * done / gradients)) / 2)

            done, dead = numbers.stop, dead + sum(each.dead for each in answers)
            if context.checkpoints:
                counts = torch.tensor([done, dead])
                context.checkpoints.write(_CHECKPOINT, {**layers.state_dict(), "counts": counts})
            advance(len(numbers))
    return to_levels(layers.picture()).cpu(), dead


def _weighted(answer: ValueAndGradient) -> Tensor:
    """Give an image's gradient the length of the chance that one of its objects is still found.

    Raw gradients differ so much in length that a few images would decide every step.
    """
    (gradient,) = answer.gradients
    if answer.dead:
        return torch.zeros_like(gradient)
    direction = F.normalize(gradient.flatten(), dim=0)
    # `Hide`'s value is the log of the chance that all objects are lost.
    return direction.view_as(gradient) * -math.expm1(answer.value)


def _image_order(context: FitContext, stickers: Stickers, count: int) -> list[int]:
    """Give `count` indices, which go round the images that have a bearer, shuffled each time."""
    images = context.training_set
    usable = [index for index in range(len(images)) if stickers.bears(images.labels(index)).any()]
    if not usable:
        raise UserError(f"{context.name}: the training data has no object to put the patch on.")
    generator = torch.Generator().manual_seed(derive_seed(context.seed, "patch images"))
    order: list[int] = []
    while len(order) < count:
        order += [usable[each] for each in torch.randperm(len(usable), generator=generator)]
    return order[:count]


def _gradient(
    context: FitContext, stickers: Stickers, objective: Objective, scene: Scene, picture: Tensor
) -> Search[ValueAndGradient]:
    def show(point: Point) -> Tensor:
        return torch.cat([stickers.apply(point[0], scene), scene.depth])

    # A random detector draws afresh for each image, so it needs no EOT samples of its own.
    probed = context.probe_result
    gradient = "unmasked" if probed.needs_bpda else "true"
    source = GradientSource(context.detector, gradient, probed.logit_scale)
    stickers.draw_view(scene)
    request = GradientRequest(objective, scene.target, [picture], show, scene.image.shape)
    return (yield from source.ask(request))
