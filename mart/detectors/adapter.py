"""What every adapter tells the rest of mart about the detector that it holds."""

import hashlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mart.detectors.adapters.temporary import with_attributes
from mart.errors import UserError, first_few
from mart.runtime.isolation import own_draws
from mart.storage.checkpoints import tensors_sha256
from mart.types import EVERY_CAPABILITY, Candidates, Capability, Target

# Of up to 200,000 anchors, objectives get those with the best scores.
_CANDIDATES = 2000


class Adapter(nn.Module):
    """A detector behind the protocols of `mart.types`.

    Attributes:
        gives: Which of detections, candidates and losses it can give.
        class_names: The names of labels 1, 2, ..., with None where a label has no class. None if
            the detector doesn't know them.
        may_lack_background: Whether its head may have been trained with label 0 as a real class.
            It then takes one name more than `class_count`.
        uses_every_weight: Whether each training step gives every trainable weight a gradient.
        value_range: That of the pictures which its weights learned from, where one was set.
    """

    gives: frozenset[Capability] = EVERY_CAPABILITY
    class_names: list[str | None] | None = None
    may_lack_background: bool = False
    uses_every_weight: bool = False
    value_range: tuple[float, float] | None = None

    @property
    def network(self) -> nn.Module:
        """The module whose state dict is saved, so that it loads in its own library too."""
        return self.get_submodule("model")

    @property
    def device(self) -> torch.device:
        first = next(chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if first is None else first.device

    @property
    def class_count(self) -> int | None:
        """The number of labels without the background, where the head shows it."""
        return None

    @property
    def detection_limit(self) -> int | None:
        """The most detections that an image gets, where that is known."""
        return None

    @property
    def blueprint(self) -> dict[str, Any] | None:
        """Plain values that a checkpoint needs to build the network again, beside its settings."""
        return None

    def settings(self) -> dict[str, Any]:
        """All but the weights that the outputs depend on, such as sizes and thresholds."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Hash the weights and settings, whatever the device, mode or memory format."""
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

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        raise UserError("This detector gives no gradients. Choose an attack that needs none.")

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        """Give each image the loss terms that it would get alone; here, from a pass of its own."""
        losses = []
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            with own_draws(index):
                losses.append(self([image], [target], detect=False).losses)
        return losses

    def after_pre_hooks(self, images: Sequence[Tensor]) -> Sequence[Tensor]:
        """Give the images that `forward` would get, for the methods that don't go through it."""
        if not self._forward_pre_hooks:
            return images
        with with_attributes(self, forward=lambda given, *_, **__: given, _forward_hooks={}):
            seen: Sequence[Tensor] = self(images)
        return seen


def not_finite(*batches: Tensor) -> Tensor:
    """Give (B,) bool: which images have a value that isn't finite in any tensor (B, ...)."""
    sums = [each.detach().flatten(1).sum(dim=1, dtype=torch.float32) for each in batches]
    return ~torch.stack(sums).isfinite().all(dim=0)


def likeliest(logits: Tensor) -> Tensor:
    """Give the rows of (N, K) `logits` that are worth an objective's look."""
    return logits.detach().amax(dim=1).topk(min(_CANDIDATES, len(logits))).indices


def best_pairs(boxes: Tensor, scores: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give the boxes, scores and columns of the best (N, K) `scores`. A box may come twice."""
    best, places = scores.flatten().topk(min(limit, scores.numel()))
    return boxes[places // scores.shape[1]], best, places % scores.shape[1]


def require_colours(model: str, channels: int) -> None:
    if channels != 3:
        raise UserError(f"model={model} takes colours only. Set modalities=[rgb].")


def checked_names(given: object) -> list[str | None]:
    """Read a list of class names, also as torchvision lists them, with its two placeholders."""
    listed = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else []
    listed = listed[1:] if listed[:1] == ["__background__"] else listed
    names = [None if name in (None, "N/A") else str(name) for name in listed]
    real = [name for name in names if name is not None]
    if not real or len(set(real)) < len(real):
        raise UserError(f"class_names={given} must list different names, such as [car,bus].")
    return names


def plain_attributes(network: nn.Module) -> dict[str, Any]:
    """Each layer's kind and its numbers and words, where a library keeps its settings so."""
    # RoI pooling works out its scales in the first pass.
    left_out = {*vars(nn.Module()), "scales"}
    return {
        f"{path}:{type(layer).__name__}": {
            name: value
            for name, value in sorted(vars(layer).items())
            if name not in left_out and _is_plain(value)
        }
        for path, layer in network.named_modules()
    }


def named_settings(given: object) -> dict[str, Any]:
    """A user's function or object by its name and plain attributes: the same in any process."""
    attributes = sorted(getattr(given, "__dict__", {}).items())
    plain = {name: value for name, value in attributes if _is_plain(value) and name != "training"}
    return {getattr(given, "__qualname__", type(given).__qualname__): plain}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str)
