"""The base class of all adapters: what the rest of mart may ask of any detector."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

import torch
from torch import Tensor, nn

from mart.detectors.adapters.temporary import with_attributes
from mart.errors import HOW_TO_GET_A_GRADIENT, UserError, first_few
from mart.runtime.randomness import losses_one_by_one
from mart.storage.checkpoints import tensors_sha256
from mart.types import EVERY_CAPABILITY, Candidates, Capability, Losses, Target

# Plain values that describe a network beyond its config. Each family checks its own on reading.
Blueprint: TypeAlias = dict[str, object]
# Plain values that a detector's outputs depend on. Their `repr` is hashed, so the order counts.
Settings: TypeAlias = dict[str, object]
# `min_size` and `max_size`, in pixels.
Sides: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class InputSize:
    """The size that a detector resizes pictures to, and how to try another.

    Attributes:
        changed_to: Gives a block inside which the detector works at other sides.
        has_min_size: False if `max_size` alone decides. Both sides are then the same.
    """

    sides: Sides
    changed_to: Callable[[Sides], AbstractContextManager[None]]
    has_min_size: bool = True


class Adapter(nn.Module):
    """Holds a detector of any library, and follows the protocols of `mart.types` for it.

    A subclass keeps its network as `.model`, and defines `forward` as `TrainableDetector` spells
    it, `settings` and, if it has gradients, `candidates`. Everything else has a default.

    Attributes:
        gives: Which of detections, candidates and losses it can give.
        follows_detections: Whether its final detections stand in for its candidates.
        class_names: The names of labels 1, 2, ..., with None where a label has no class. None if
            the detector doesn't know them.
        may_lack_background: Whether its head may have been trained with label 0 as a real class.
            It then takes one name more than `class_count`.
        has_hidden_head: Whether only the labels that it gives can show how it numbers its classes,
            as with an exported graph. mart then sets `first_label` from a few pictures.
        first_label: The network's label that has the first name: 1, or 0 where that is a class
            too. None while it is unknown. Only a detector with a hidden head uses it.
        guesses_size: Whether its input size is a default that nothing confirms. mart then tries
            other sizes on a few pictures.
        results_carry_names: Whether its results name their classes, as ultralytics' `Results` do.
            mart sets it from a few pictures.
        training_refusal: Why it must not be trained although it gives losses, in whole sentences.
        uses_every_weight: Whether each training step gives every trainable weight a gradient.
        value_range: The raw values that stood for 0 and 1 in its training pictures, if set.
        weights_prefix: What stands before the names of its weights in the state dict of the
            wrapper that it was taken from.
    """

    gives: frozenset[Capability] = EVERY_CAPABILITY
    follows_detections: bool = False
    class_names: list[str | None] | None = None
    may_lack_background: bool = False
    has_hidden_head: bool = False
    first_label: int | None = 1
    guesses_size: bool = False
    results_carry_names: bool = False
    training_refusal: str | None = None
    uses_every_weight: bool = False
    value_range: tuple[float, float] | None = None
    weights_prefix: str = ""

    @property
    def network(self) -> nn.Module:
        """The module whose state dict is saved, so that it loads in its own library too."""
        return self.get_submodule("model")

    @property
    def device(self) -> torch.device:
        return self.device_for_pictures(torch.device("cpu"))

    def device_for_pictures(self, without_weights: torch.device) -> torch.device:
        """Give the device of its weights, or the given one for a function, which shows none."""
        first = next(chain(self.parameters(), self.buffers()), None)
        return without_weights if first is None else first.device

    @property
    def class_count(self) -> int | None:
        """The number of labels without the background, where the head shows it."""
        return None

    @property
    def label_shift(self) -> int:
        """What it adds to the labels of a network that has a background: 1 if that is a class."""
        return 0

    @property
    def detection_limit(self) -> int | None:
        """The most detections that an image gets, where that is known."""
        return None

    @property
    def input_size(self) -> InputSize | None:
        """None if it is fixed or unknown. Users' own networks often resize as torchvision's do."""
        transform = getattr(self.network, "transform", None)
        if transform is None or getattr(transform, "fixed_size", "unknown") is not None:
            return None
        return InputSize(
            sides=(transform.min_size[-1], transform.max_size),
            changed_to=lambda new: with_attributes(transform, min_size=new[:1], max_size=new[1]),
        )

    @property
    def preprocessing_note(self) -> str | None:
        """A sentence for the run to print, where no config shows how pictures are prepared."""
        return None

    @property
    def blueprint(self) -> Blueprint | None:
        """What a checkpoint must hold to build the network again, beside the `model` config."""
        return None

    def settings(self) -> Settings:
        """All but the weights that the outputs depend on, such as sizes and thresholds."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Hash the weights and settings, whatever the device, mode or memory format.

        Journals are keyed by this, so a change to any `settings` makes stored runs start over.
        """
        weights = tensors_sha256(self.network.state_dict())
        described = self.class_names, self.settings(), weights
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def name_classes(self, names: Sequence[str | None]) -> None:
        """Take these as the names of labels 1, 2, ..., if there is one for each."""
        if self.class_count not in (None, len(names)):
            raise UserError(
                f"class_names has {len(names)} names ({first_few(names)}), but the detector has "
                f"{self.class_count} classes. Give one name for each but the background."
            )
        self.class_names = list(names)

    def look_for_gradient(self, image: Tensor) -> bool:
        """See `mart.types.look_for_gradient`. Most adapters know what they give from the start."""
        return True

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        raise UserError(f"This detector gives no gradient. {HOW_TO_GET_A_GRADIENT}")

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        """Give each image the loss terms that it would get alone. Subclasses may share a pass."""
        return losses_one_by_one(self, images, targets)

    def after_pre_hooks(self, images: Sequence[Tensor]) -> Sequence[Tensor]:
        """Apply the adapter's forward pre-hooks, for methods that don't go through `forward`.

        A user may put a defence there, and an attack that skipped it would see another detector.
        """
        if not self._forward_pre_hooks:
            return images
        with with_attributes(self, forward=lambda given, *_, **__: given, _forward_hooks={}):
            seen: Sequence[Tensor] = self(images)
        return seen


def require_colours(model: str, channels: int) -> None:
    if channels != 3:
        raise UserError(f"model={model} takes colours only. Set modalities=[rgb].")


def checked_names(given: object) -> list[str | None]:
    """Read a user's class names, among which may be torchvision's `__background__` and `N/A`."""
    listed = []
    if isinstance(given, Sequence) and not isinstance(given, str):
        listed = list(given)
    if listed[:1] == ["__background__"]:
        listed = listed[1:]
    names = [None if name in (None, "N/A") else str(name) for name in listed]
    real = [name for name in names if name is not None]
    if not real or len(set(real)) < len(real):
        raise UserError(f"class_names={given} must list different names, such as [car,bus].")
    return names
