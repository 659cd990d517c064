"""Adapters that call a model's parts where that is safe, and else the model's own `forward`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mart.detectors.adapter import Adapter, Settings
from mart.detectors.adapters.agreement import are_among, are_same, show_same_objects
from mart.detectors.adapters.alterations import Alteration, alterations
from mart.detectors.adapters.any_module import as_output
from mart.detectors.adapters.candidates import candidate_losses
from mart.detectors.adapters.temporary import in_eval_mode
from mart.detectors.adapters.true_gradients import past_no_grad
from mart.errors import warn
from mart.pixels import on_device
from mart.runtime.isolation import frozen, own_draws, seeded
from mart.types import Candidates, Detections, DetectorOutput, Target

# A batch on its way to the heads, in the family's own form.
Encoding = TypeVar("Encoding")
Result = TypeVar("Result")
# Gives the block in which one image of a batch draws at random.
Drawing = Callable[[int], AbstractContextManager[None]]
# What the parts of a model raise when they are called in a way that they were not written for.
_MISFITS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError)
_LONGEST_TRIAL_SIDE, _TRIAL_NOISE = 2048, 0.05


def shared_draws(_index: int) -> AbstractContextManager[None]:
    return nullcontext()


class ByParts(Adapter, Generic[Encoding]):
    """Holds a library's model as `.model`.

    Calling its parts is quicker than its `forward`, and gives candidates and losses in any mode.
    But it would skip a hook or an own method between those parts. Such a model runs as it is: the
    detections are its own, and attacks go on from what its `forward` gave the heads. If the heads
    alone don't explain its detections, attacks follow those detections.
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
        """Compare our detections with the model's own, and say so if it runs as it is."""
        self._failed_trial = False
        with (
            suppress(torch.OutOfMemoryError),  # the first real pass has the words for that
            torch.inference_mode(False),
            torch.no_grad(),
            frozen(self),
            self._as_deployed(),
        ):
            self._search_before_pass()
            self._failed_trial = self._differs_on(_trial_picture(image, self.device))
        self._altered = self.alterations()
        if between := self._between_parts():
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
        losses = {}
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

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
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
        """Run the parts that come before the heads."""
        raise NotImplementedError

    def _output(self, encoded: Encoding, *, detect: bool) -> DetectorOutput:
        """Run the heads. There are losses if the batch was encoded with targets."""
        raise NotImplementedError

    def _candidates(self, encoded: Encoding) -> list[Candidates]:
        raise NotImplementedError

    def _losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        """Here from a pass for each image. A family may get them all from one."""
        losses = []
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            with own_draws(index):
                losses.append(self._output(self.encode([image], [target]), detect=False).losses)
        return losses

    def _parts_called_whole(self) -> Sequence[str]:
        """The paths of the parts that we call just as the model does, hooks and all."""
        raise NotImplementedError

    def _own_pass(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> tuple[list[Detections], Encoding | None]:
        """Give the detections of `forward`, and what it gave the heads, if it called them once."""
        raise NotImplementedError

    def _own_candidates(self, image: Tensor) -> Candidates:
        """Give candidates that are made of nothing but what `forward` returns."""
        raise NotImplementedError

    def _own_training_losses(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> dict[str, Tensor]:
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
        # In half precision, a model's own decoding would round its boxes by whole pixels.
        with in_eval_mode(self.model), torch.autocast(self.device.type, enabled=False):
            yield

    def _differs_on(self, image: Tensor) -> bool:
        with seeded(0, image.device):
            own = _attempt(lambda: self._own_pass([image])[0][0])
        if own is None or self._between_parts():  # the first real pass will show what is wrong
            return False
        with seeded(0, image.device):
            ours = _attempt(lambda: self._output(self.encode([image]), detect=True).detections[0])
        return ours is None or not are_same(ours, own)

    def _read_candidates(
        self, images: Sequence[Tensor], read: Callable[[Encoding], list[Candidates]]
    ) -> list[Candidates]:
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
        """Give None unless the model's own detections are among them."""
        (own,), encoded = self._own_pass([image])
        if encoded is None:
            return None
        found = _attempt(lambda: read(encoded)[0])
        return found if found is not None and are_among(own, found, image) else None

    def _losses_as_deployed(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        """Not from training mode, in which `forward` might leave out a defence."""

        def losses() -> dict[str, Tensor]:
            return self._losses_of_heads(images, targets) or self._own_losses(images, targets)

        with self._as_deployed():
            return past_no_grad(losses, images[0], lambda terms: sum(terms.values()))

    def _own_losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> dict[str, Tensor]:
        losses = list(map(candidate_losses, map(self._own_candidates, images), targets))
        return {name: torch.stack([each[name] for each in losses]).mean() for name in losses[0]}

    def _losses_of_heads(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> dict[str, Tensor] | None:
        """Give None if the heads see the objects elsewhere, as when `forward` flips the picture."""
        own, encoded = self._own_pass(images, targets)
        if encoded is None:
            return None
        heads = _attempt(lambda: self._output(encoded, detect=True))
        if heads is None or not all(map(show_same_objects, own, heads.detections)):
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
    """Add noise, because on flat colours scores tie, and rounding would choose among them."""
    step = -(-max(image.shape[-2:]) // _LONGEST_TRIAL_SIDE)  # masks of a huge picture fill memory
    image = on_device(image[..., ::step, ::step], device)
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0))
    return image.lerp(noise.to(image), _TRIAL_NOISE)
