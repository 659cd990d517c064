"""Adapters that call a model's parts where that is safe, and else the model's own `forward`.

A library's `forward` gives detections in eval mode and losses in training mode, and hides its raw
predictions. An attack needs all three in eval mode, so mart calls the model's parts itself.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchvision.ops import box_iou

from mart.detectors.adapter import Adapter, Settings
from mart.detectors.adapters.alterations import Alteration, alterations
from mart.detectors.adapters.candidates import mean_candidate_losses
from mart.detectors.adapters.outputs import as_output
from mart.detectors.adapters.temporary import in_eval_mode
from mart.detectors.adapters.true_gradients import past_no_grad
from mart.errors import warn
from mart.pixels import on_device
from mart.runtime.freezing import frozen
from mart.runtime.randomness import losses_one_by_one, own_draws, seeded
from mart.types import Candidates, Detections, DetectorOutput, Losses, Target

# A batch after the layers that all outputs share, such as the backbone, in the family's own form.
Encoding = TypeVar("Encoding")
Result = TypeVar("Result")
# Gives, for an image's index in its batch, the block in which that image makes its random draws.
Drawing = Callable[[int], AbstractContextManager[None]]
# What the parts of a model raise when they are called in a way that they were not written for.
_MISFITS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError)
_LONGEST_TRIAL_SIDE = 2048
_TRIAL_NOISE = 0.05

# Two ways of running a model never agree bit for bit, so comparisons allow for rounding.
# How far it may move a score. A GPU's convolutions keep fewer digits, also in float32.
_SCORE_ON_A_CPU = 1e-3
_SCORE_ELSEWHERE = 2e-2
_SHARE_OF_A_SIDE = 0.02  # by which it may move a box's edge
_TIE = 1e-6  # scores that differ by this share count as equal
# The share of the detections that must agree. Rounding may tip an NMS or a threshold for a few.
_MOST = 0.8
_SAME_OBJECT = 0.5  # IoU
_LEADERS = 20  # this many count as the best detections


def shared_draws(_index: int) -> AbstractContextManager[None]:
    """The `Drawing` in which all images take their numbers from one stream."""
    return nullcontext()


class ByParts(Adapter, Generic[Encoding]):
    """Holds a library's model as `.model`, and runs it in one of two ways.

    By parts: `encode` runs the shared layers, and `_output` or `_candidates` the heads. That is
    quicker than `forward`, but would skip a hook or a user's method that lies between those parts.

    As it is, for a model with such an alteration: the detections are those of its `forward`
    (`_own_pass`). Attacks record what that gave the heads, and run the heads on it again. If the
    result doesn't explain the model's detections, they follow those (`_own_candidates`).

    A family defines the methods that raise `NotImplementedError`.
    """

    # The Python modules whose functions the model's `forward` calls, and we might not.
    _sources: tuple[str, ...] = ()

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.training = model.training
        self._failed_trial = False
        # What the last search found, and how many hooks had been made in this process by then.
        self._altered: list[Alteration] = []
        self._hooks_made: int | None = None

    def train(self, mode: bool = True) -> Self:
        self._hooks_made = None
        return super().train(mode)

    def alterations(self) -> list[Alteration]:
        """Why the model, or a part of it, runs as it is. A stock model has none."""
        found = alterations(self.model, self._sources)
        if self._failed_trial:
            return [*found, Alteration("", "other detections than its parts give one by one")]
        return found

    @property
    def ran_own_forward(self) -> bool:
        """Whether its last pass was by the model's own `forward`, and not by parts."""
        return bool(self._between_parts())

    def settings(self) -> Settings:
        found = self.alterations()
        return {"as_it_is": [str(each) for each in found]} if found else {}

    def verify(self, image: Tensor) -> None:
        """Compare our detections on `image` with the model's own, and warn if it runs as it is."""
        self._failed_trial = False
        with (
            suppress(torch.OutOfMemoryError),  # the first real pass will report that
            torch.inference_mode(False),
            torch.no_grad(),
            frozen(self),
            self._as_deployed(),
        ):
            self._search_before_pass()
            self._failed_trial = self._differs_on(_trial_picture(image, self.device))
        self._altered = self.alterations()
        between = self._between_parts()
        if between:
            warn(
                f"{between[0]}, so it runs as it is: by its own forward, which is slower. It is "
                "tested in float32."
            )
        elif self._altered:
            warn(f"{self._altered[0]}, so that part runs as it is, with no fast path.")

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        self._search_before_pass()
        if not self._between_parts():
            return self._output(self.encode(images, targets), detect=detect)
        losses: Losses = {}
        if targets is not None and self.model.training:
            losses = self._own_training_losses(images, targets)
        elif targets is not None:
            losses = self._losses_as_deployed(images, targets)
        output = DetectorOutput()
        if detect:
            with torch.no_grad(), self._as_deployed():
                output = as_output(self._own_pass(images)[0], images, self.class_names)
        output.losses = losses
        return output

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        self._search_before_pass()
        if self._between_parts():
            return super().losses_per_image(images, targets)
        return self._losses_per_image(self.after_pre_hooks(images), targets)

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return self._read_candidates(images, self._candidates)

    def encode(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        drawing: Drawing = shared_draws,
    ) -> Encoding:
        """Prepare the images (C, H, W) and their targets, and run the parts before the heads."""
        raise NotImplementedError

    def _output(self, encoded: Encoding, *, detect: bool) -> DetectorOutput:
        """Run the heads. There are losses if the batch was encoded with targets."""
        raise NotImplementedError

    def _candidates(self, encoded: Encoding) -> list[Candidates]:
        """Run the heads, and give each image's predictions before NMS."""
        raise NotImplementedError

    def _losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[Losses]:
        """Here from a pass for each image. A family may get them all from one."""

        def without_hooks(
            images: Sequence[Tensor], targets: Sequence[Target] | None = None, detect: bool = True
        ) -> DetectorOutput:  # the caller has applied the adapter's own
            return self._output(self.encode(images, targets), detect=detect)

        return losses_one_by_one(without_hooks, images, targets)

    def _parts_called_whole(self) -> Sequence[str]:
        """The paths of the parts that we call just as the model does, hooks and all."""
        raise NotImplementedError

    def _own_pass(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> tuple[list[Detections], Encoding | None]:
        """Run the model's `forward` in eval mode.

        Gives its detections, and what it gave the heads, or None unless it called them just once.
        """
        raise NotImplementedError

    def _own_candidates(self, image: Tensor) -> Candidates:
        """Give candidates that are made of nothing but what `forward` returns."""
        raise NotImplementedError

    def _own_training_losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        """Give the losses of the model's `forward`, which is in training mode."""
        raise NotImplementedError

    def _search_before_pass(self) -> None:
        """Bring `_altered` up to date.

        A search takes milliseconds, which a training step on a GPU would feel. So training keeps
        the last one until its mode is set again or a hook is made, as a pruning callback does.
        """
        if not self.training or self._hooks_made != RemovableHandle.next_id:
            self._altered, self._hooks_made = self.alterations(), RemovableHandle.next_id

    def _between_parts(self) -> list[Alteration]:
        """The alterations that only the model's own `forward` would heed."""
        whole = self._parts_called_whole()
        return [each for each in self._altered if not each.is_inside(*whole)]

    @contextmanager
    def _as_deployed(self) -> Iterator[None]:
        """Run in eval mode and in float32."""
        # In half precision, a model's own decoding would round its boxes by whole pixels.
        with (
            in_eval_mode(self.model),
            torch.autocast(self.device.type, enabled=False),
            torch.compiler.set_stance("force_eager"),  # compiled code would skip our hooks
        ):
            yield

    def _differs_on(self, image: Tensor) -> bool:
        """Whether running by parts fails, or gives other detections than `forward`."""
        with seeded(0, image.device):
            own = _attempt(lambda: self._own_pass([image])[0][0])
        if own is None or self._between_parts():  # the first real pass will show what is wrong
            return False
        with seeded(0, image.device):
            ours = _attempt(lambda: self._output(self.encode([image]), detect=True).detections[0])
        return ours is None or not _are_same(ours, own)

    def _read_candidates(
        self, images: Sequence[Tensor], read: Callable[[Encoding], list[Candidates]]
    ) -> list[Candidates]:
        """Give the candidates in either way of running. `read` takes them from the heads."""
        self._search_before_pass()
        images = self.after_pre_hooks(images)
        if not self._between_parts():
            return read(self.encode(images))
        found = []
        for index, image in enumerate(images):
            with own_draws(index), self._as_deployed():
                found.append(self._candidates_as_deployed(image, read))
        return found

    def _candidates_as_deployed(
        self, image: Tensor, read: Callable[[Encoding], list[Candidates]]
    ) -> Candidates:
        def candidates() -> Candidates:
            return self._candidates_of_heads(image, read) or self._own_candidates(image)

        return past_no_grad(candidates, image, lambda found: found.logits)

    def _candidates_of_heads(
        self, image: Tensor, read: Callable[[Encoding], list[Candidates]]
    ) -> Candidates | None:
        """Give the heads' candidates, or None unless the model's own detections are among them."""
        (own,), encoded = self._own_pass([image])
        if encoded is None:
            return None
        found = _attempt(lambda: read(encoded)[0])
        return found if found is not None and _are_among(own, found, image) else None

    def _losses_as_deployed(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        """Give losses from eval mode, because in training mode `forward` may skip a defence."""

        def losses() -> Losses:
            return self._losses_of_heads(images, targets) or self._own_losses(images, targets)

        with self._as_deployed():
            return past_no_grad(losses, images[0], lambda terms: sum(terms.values()))

    def _own_losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        return mean_candidate_losses([self._own_candidates(image) for image in images], targets)

    def _losses_of_heads(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> Losses | None:
        """Give None if the heads see the objects elsewhere, as when `forward` flips the picture."""
        own, encoded = self._own_pass(images, targets)
        if encoded is None:
            return None
        heads = _attempt(lambda: self._output(encoded, detect=True))
        if heads is None or not all(map(_show_same_objects, own, heads.detections)):
            return None
        return heads.losses


def _attempt(work: Callable[[], Result]) -> Result | None:
    """Give None if the model's parts don't fit the work."""
    try:
        return work()
    except torch.OutOfMemoryError:
        raise
    except _MISFITS:
        return None


def _trial_picture(image: Tensor, device: torch.device) -> Tensor:
    """Mix in some noise: on flat colours scores tie, and rounding would choose among them."""
    # Thinned out, because the masks of a huge picture would fill the memory.
    step = math.ceil(max(image.shape[-2:]) / _LONGEST_TRIAL_SIDE)
    image = on_device(image[..., ::step, ::step], device)
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0))
    return image.lerp(noise.to(image), _TRIAL_NOISE)


def _are_same(first: Detections, second: Detections) -> bool:
    """Whether they differ by no more than rounding could explain."""
    return _mostly(torch.cat([_have_partners(first, second), _have_partners(second, first)]))


def _show_same_objects(found: Detections, others: Detections) -> bool:
    """Whether the best of `found` are among `others` in class and place, whatever their scores."""
    best = _leaders(found)
    overlap = box_iou(best["boxes"], others["boxes"]) > _SAME_OBJECT
    same_place = overlap | _are_near(best["boxes"][:, None], others["boxes"])  # or has no area
    return _mostly((same_place & (best["labels"][:, None] == others["labels"])).any(dim=1))


def _are_among(found: Detections, candidates: Candidates, image: Tensor) -> bool:
    """Whether each of the best detections is a candidate, with the same class, score and box."""
    best = _leaders(found)
    columns = best["labels"] - 1
    if (columns >= candidates.logits.shape[1]).any():
        return False
    height, width = image.shape[-2:]
    corner = best["boxes"].new_tensor([width, height] * 2)
    boxes = candidates.boxes.detach()[:, columns].clamp(min=0).minimum(corner)
    scores = candidates.logits.detach()[:, columns].sigmoid()
    own_boxes = best["boxes"].clamp(min=0).minimum(corner)  # not every model clips its own
    same = _are_near(own_boxes, boxes) & _are_close(best["scores"], scores)
    return bool(same.any(dim=0).all())


def _have_partners(found: Detections, others: Detections) -> Tensor:
    """Give (N,) bool: which of `found` have a like detection among `others`."""
    scores = found["scores"][:, None]
    same_place = _are_near(found["boxes"][:, None], others["boxes"])
    same_class = found["labels"][:, None] == others["labels"]
    # Of equal scores, as an untrained model gives them, either side may keep any.
    ties = ((scores - found["scores"]).abs() <= _TIE * scores).sum(dim=1, keepdim=True) > 1
    return (((same_place & same_class) | ties) & _are_close(scores, others["scores"])).any(dim=1)


def _are_near(boxes: Tensor, others: Tensor) -> Tensor:
    """Compare boxes (..., 4), which broadcast against each other, edge by edge."""
    longer_side = (boxes[..., 2:] - boxes[..., :2]).amax(dim=-1).clamp(min=1)
    return (boxes - others).abs().amax(dim=-1) <= _SHARE_OF_A_SIDE * longer_side


def _are_close(scores: Tensor, others: Tensor) -> Tensor:
    return (scores - others).abs() <= (_SCORE_ON_A_CPU if scores.is_cpu else _SCORE_ELSEWHERE)


def _leaders(found: Detections) -> Detections:
    best = found["scores"].argsort(descending=True)[:_LEADERS]
    return {key: values.detach()[best] for key, values in found.items()}


def _mostly(flags: Tensor) -> bool:
    return bool(flags.sum() >= _MOST * len(flags))
