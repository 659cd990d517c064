"""The `defense` and the `device` that `mart.evaluate` is given, applied to its detector."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mart.detectors import Defended
from mart.detectors.adapter import Adapter
from mart.errors import UserError
from mart.runtime.devices import require_working
from mart.storage.fingerprints import named_settings
from mart.storage.results import Settings

Transform = Callable[[Tensor], Tensor]


def defended(
    detector: Adapter, defense: Transform | Sequence[Transform] | None
) -> tuple[Adapter, Settings]:
    """Give the detector behind the transforms, and all of its defences by name."""
    transforms: Sequence[Transform] = []
    if isinstance(defense, Sequence):
        transforms = defense
    elif defense is not None:
        transforms = [defense]
    for transform in reversed(transforms):
        if not callable(transform) or isinstance(transform, type):
            raise UserError(f"defense={transform!r} is no transform, such as detectors.Jpeg(75).")
        detector = Defended(detector, transform)
    settings: Settings = {}
    for layer in detector.modules():  # the model may have come with defences of its own
        if isinstance(layer, Defended):
            settings |= named_settings(layer.transform)
    return detector, settings


def asked_device(asked: str | torch.device | None) -> torch.device | None:
    if asked is None:
        return None
    try:
        device = torch.device(asked)
    except RuntimeError as error:
        raise UserError(f"device={asked} is unknown. Give cpu, cuda or cuda:N.") from error
    require_working(device, instead='device="cpu"')
    return torch.empty(0, device=device).device  # with its index


@contextmanager
def placed(detector: Adapter, asked: torch.device | None) -> Iterator[torch.device]:
    """Keep the detector on the device that is asked for, and afterwards put it back."""
    own = detector.device
    if asked is None:
        require_working(own, instead='device="cpu"')
    device = asked or own
    if device == own:
        yield device
        return
    try:
        detector.to(device)
        yield device
    finally:
        detector.to(own)
