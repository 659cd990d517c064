"""Export a detector as a state dict, for torchvision and for a user's own module."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from mart.detectors.adapter import Adapter
from mart.detectors.registry import Export
from mart.errors import UserError
from mart.storage.files import atomic_write


def as_state_dict(
    detector: Adapter, building: Callable[[], Sequence[str] | None] = lambda: None
) -> Export:
    """Export the weights of the detector's network under their own names.

    Args:
        building: Gives the lines of Python that build it as `model`, or None if they are unknown.
    """
    if not detector.network.state_dict():
        raise UserError(
            "This detector shows no weights, as a plain function or a frozen script doesn't, so "
            "there is nothing to export. Give the torch module that it runs."
        )
    return Export(
        kind="a state dict",
        suffixes=(".pth", ".pt", ".safetensors"),
        write=partial(_write, detector.network),
        usage=lambda path: _usage(detector, building(), path),
    )


def plain_tensor(values: Tensor) -> Tensor:
    """Give a copy on the CPU, in the usual memory format, that shares its memory with nothing."""
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write(network: nn.Module, path: Path) -> None:
    weights = network.state_dict()  # it also holds the layers' versions, which loading reads
    for name, values in weights.items():
        if isinstance(values, Tensor):
            weights[name] = plain_tensor(values)
        elif path.suffix == ".safetensors":
            raise UserError(f"The model's {name} is no tensor. End the file's name in .pth.")
    with atomic_write(path) as file:
        if path.suffix == ".safetensors":
            file.write(safetensors.torch.save(weights))
        else:
            torch.save(weights, file)


def _usage(detector: Adapter, building: Sequence[str] | None, path: Path) -> str:
    if building is None:
        inside = detector.weights_prefix.removesuffix(".")
        which = f"the .{inside} of your wrapper" if inside else "built by your own code"
        building = ["", f"model = ...  # {which}"]
    if path.suffix == ".safetensors":
        library, weights = "safetensors.torch", f"safetensors.torch.load_file({str(path)!r})"
    else:
        library, weights = "torch", f"torch.load({str(path)!r}, weights_only=True)"
    lines = [f"import {library}", *building, f"model.load_state_dict({weights})", "model.eval()"]
    if detector.class_names:
        names = enumerate(detector.class_names, start=1 - detector.label_shift)
        by_label = {label: name for label, name in names if name is not None}
        lines.append(f"names = {by_label}  # mart drops any other label")
    return "\n".join(lines)
