"""Open a file of tensors without running anything that it names.

A pickled object becomes a `Placeholder`, which keeps its attributes and has none of its code.
"""

import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mart.errors import UserError, first_few

# Training scripts pickle their settings beside the weights, and some the whole model.
_HARMLESS = re.compile(
    r"(omegaconf|hydra|typing|pathlib|numpy|argparse|functools|mart|torchmetrics|torchvision"
    r"|pytorch_lightning|lightning|ultralytics|torch\.optim|torch\.nn\.modules)\..+"
    r"|collections\.defaultdict|builtins\.(dict|list|tuple|int|float|bool|str|object|getattr)"
)
# Before zip files: a magic number, a version, the system's description, and then the content.
_PICKLES_IN_THE_OLD_FORMAT = 4


class Placeholder:
    """Its subclasses have the module and name of the class that they stand for."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def read_inertly(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        stand_ins: list[Any] = [(_stand_in(name), name) for name in _classes_in(path)]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises all kinds
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UserError(
            f"{path} can't be opened as plain weights ({cause}). If it is whole and you trust it, "
            "open it yourself and save the model's state_dict() alone."
        ) from error


def layers_of(module: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Like `named_modules`, for a module that was pickled whole. Nothing for other values."""
    if isinstance(children := getattr(module, "_modules", None), dict):
        yield path, module
        for name, child in children.items():
            yield from layers_of(child, f"{path}.{name}".lstrip("."))


def weights_of(module: object) -> dict[str, Tensor]:
    """Like `state_dict`, for a module that was pickled whole."""
    return {
        f"{path}.{name}".lstrip("."): value.detach()
        for path, layer in layers_of(module)
        for group in ("_parameters", "_buffers")
        for name, value in vars(layer).get(group, {}).items()
        if isinstance(value, Tensor)
        and name not in vars(layer).get("_non_persistent_buffers_set", ())
    }


def _classes_in(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if refused := sorted(name for name in names if not _HARMLESS.fullmatch(name)):
            raise pickle.UnpicklingError(f"it would run {first_few(refused)}")
        return names
    with path.open("rb") as file:
        names = [
            str(argument).replace(" ", ".").replace("__builtin__", "builtins")
            for _ in range(_PICKLES_IN_THE_OLD_FORMAT)
            for operation, argument, _position in pickletools.genops(file)
            if operation.name == "GLOBAL"
        ]
    return [name for name in names if _HARMLESS.fullmatch(name)]  # torch refuses the others


def _stand_in(name: str) -> Any:
    if name == "collections.defaultdict":
        return lambda *_arguments: {}
    module, _, kind = name.rpartition(".")
    return type(kind, (Placeholder,), {"__module__": module})
