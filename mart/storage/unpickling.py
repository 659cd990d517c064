"""Open a file of tensors without running anything that it names.

A pickled object becomes a `Placeholder`, which keeps its attributes and has none of its code.
"""

import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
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
# Zip files of torch's that hold code, by a part that only they have.
_PROGRAMS = {
    "constants.pkl": ("a TorchScript file", "torch.jit.load"),
    "archive_format": ("a program of torch.export", "torch.export.load"),
}

# A pickle stores a repeated value once, so a small file can stand for a boundless one.
MOST_GROWTH = 100  # times the file's size, for its unpacked parts and for its tensors
MOST_VALUES = 20_000_000  # numbers and letters beside the tensors
MOST_LEVELS = 50
MOST_LAYERS = 20_000


class Placeholder:
    """A pickled object's attributes. Its class has the module and name of the object's own."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def read_inertly(path: Path, libraries: Collection[str] = ()) -> Any:
    """Give what a file of torch's or a safetensors file holds, with its objects as placeholders.

    Args:
        libraries: Further packages whose objects may be in it. Those of any other are refused.
    """
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}.")
    require_whole(path)
    _require_no_program(path)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        classes = _classes_in(path, libraries)
        stand_ins: list[Any] = [(_stand_in(name), name) for name in classes]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises all kinds
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise UserError(
            f"{path} can't be opened as plain weights ({cause}). If it is whole and you trust it, "
            "open it yourself and save the model's state_dict() alone."
        ) from error


def require_whole(path: Path) -> None:
    """Refuse one of torch's zip files that is cut short or damaged. torch checks no checksum."""
    with path.open("rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            return
    fault = _fault_of_zip(path)
    if fault is None:
        return
    best, advice = path.with_name("best.ckpt"), ""
    if path.name == "last.ckpt":
        advice = ", or start the run anew in another folder"
        if best.is_file() and _fault_of_zip(best) is None:
            advice = f", or go on from the best validation with resume={best}"
    raise UserError(f"{path} {fault}. Copy it again{advice}.")


def _require_no_program(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        parts = {name.partition("/")[2] for name in archive.namelist()}
    for part, (kind, loader) in _PROGRAMS.items():
        if part in parts:
            raise UserError(
                f"{path} is {kind}, which holds code, and weights never run code. If you trust "
                f"it, open it with {loader} and give the result to mart.evaluate, or return that "
                "from the function of model=python model.factory=my_package.build."
            )


def _fault_of_zip(path: Path) -> str | None:
    size = path.stat().st_size
    if not zipfile.is_zipfile(path):
        return (
            f"is cut short after {size:,} bytes, as an interrupted copy or a full disk leaves a "
            "file"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            parts = archive.infolist()
            if sum(part.file_size for part in parts) > MOST_GROWTH * size:
                return f"would unpack to over {MOST_GROWTH} times its size"
            # After `set_crc32_options(False)`, torch writes the same checksum for every part.
            has_checksums = len({part.CRC for part in parts}) > 1
            damaged = archive.testzip() if has_checksums else None
    except Exception as error:  # a damaged file raises all kinds
        return f"is damaged ({error})"
    return None if damaged is None else f"is damaged: its part {damaged} fails its checksum"


def require_plain(value: object, source: str, *, objects: bool = False) -> None:
    """Allow numbers, text and tensors, in lists and dicts of a bounded size.

    Args:
        objects: Also allow placeholders, whose attributes the caller won't read.
    """
    sizes: dict[int, int] = {}

    def size_of(item: object, level: int) -> int:
        if level > MOST_LEVELS:
            raise UserError(f"{source} is nested over {MOST_LEVELS} levels deep.")
        if isinstance(item, str):
            return 1 + len(item)
        if item is None or isinstance(item, int | float | Tensor):
            return 1
        if objects and isinstance(item, Placeholder):
            return 1
        if not isinstance(item, dict | list | tuple):
            raise UserError(f"{source} holds a {type(item).__name__}, which is no plain value.")
        if id(item) not in sizes:
            parts = [*item, *item.values()] if isinstance(item, dict) else item
            sizes[id(item)] = 1 + sum(size_of(part, level + 1) for part in parts)
        return sizes[id(item)]

    if size_of(value, 0) > MOST_VALUES:
        raise UserError(f"{source} has over {MOST_VALUES:,} values, with its repeats written out.")


def require_stored(weights: Mapping[str, Tensor], path: Path) -> None:
    """Refuse tensors that claim values which the file doesn't hold."""
    room = MOST_GROWTH * path.stat().st_size
    for name, tensor in weights.items():
        room -= tensor.numel() * tensor.element_size()
        if room < 0 or tensor.is_meta or tensor.layout != torch.strided:
            raise UserError(f"{path} doesn't hold the values of its {name} {tuple(tensor.shape)}.")


def layers_of(module: object) -> Iterator[tuple[str, Any]]:
    """Like `named_modules`, for a module that was pickled whole. Nothing for other values."""
    waiting, count = [("", module)], 1
    while waiting:
        path, layer = waiting.pop()
        children = getattr(layer, "_modules", None)
        if not isinstance(children, dict):
            continue
        count += len(children)
        if count > MOST_LAYERS or path.count(".") > MOST_LEVELS:
            raise UserError(
                f"The pickled model has over {MOST_LAYERS:,} layers, or {MOST_LEVELS} levels."
            )
        yield path, layer
        for name, child in reversed(children.items()):
            waiting.append((f"{path}.{name}".lstrip("."), child))


def weights_of(module: object) -> dict[str, Tensor]:
    """Like `state_dict`, for a module that was pickled whole."""
    return {
        f"{path}.{name}".lstrip("."): value.detach()
        for path, layer in layers_of(module)
        for group in ("_parameters", "_buffers")
        if isinstance(vars(layer).get(group), dict)
        for name, value in vars(layer)[group].items()
        if isinstance(value, Tensor)
        and name not in vars(layer).get("_non_persistent_buffers_set", ())
    }


def _classes_in(path: Path, libraries: Collection[str]) -> list[str]:
    """Give the dotted names of the classes and functions in a pickle that need a stand-in."""

    def is_harmless(name: str) -> bool:
        return bool(_HARMLESS.fullmatch(name)) or name.partition(".")[0] in libraries

    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        refused = sorted(name for name in names if not is_harmless(name))
        if refused:
            raise pickle.UnpicklingError(f"it would run {first_few(refused)}")
        return names
    with path.open("rb") as file:
        names = [
            str(argument).replace(" ", ".").replace("__builtin__", "builtins")
            for _ in range(_PICKLES_IN_THE_OLD_FORMAT)
            for operation, argument, _position in pickletools.genops(file)
            if operation.name == "GLOBAL"
        ]
    return [name for name in names if is_harmless(name)]  # torch refuses the others


def _stand_in(name: str) -> Any:
    if name == "collections.defaultdict":
        return lambda *_arguments: {}
    module, _, kind = name.rpartition(".")
    return type(kind, (Placeholder,), {"__module__": module})
