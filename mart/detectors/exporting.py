"""Hand a detector back: save it as its own library does, so that it runs without mart."""

import copy
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.alterations import has_hooks
from mart.detectors.adapters.any_module import InFront
from mart.detectors.adapters.state_dicts import as_state_dict
from mart.detectors.class_map import ClassMap
from mart.detectors.defenses.defended import Defended
from mart.detectors.families import as_detector
from mart.detectors.registry import Export, families
from mart.errors import UserError, warn
from mart.runtime.freezing import own_turn
from mart.storage.fingerprints import named_settings

# A folder with one of these would pass for a file of weights.
_SUFFIXES_OF_FILES = (".bin", ".ckpt", ".onnx", ".pt", ".pth", ".safetensors")


def save_detector(detector: object, path: str | Path) -> Path:
    """Save a detector as its own library does, at full precision, and give the path.

    That is a `.pt` for `ultralytics.YOLO`, a folder for transformers' `from_pretrained`, or else a
    state dict as `.pth`, `.pt` or `.safetensors`. A warning names each thing that is not saved and
    that the detections depend on, such as a defence.

    Args:
        detector: Any model that `as_detector` takes, if it has torch weights. It is left as it was.
        path: Nothing may be there yet. Missing parent folders are made.
    """
    export = plan_export(detector)
    path = write_export(export, path)
    for sentence in export.left_out:
        warn(sentence)
    return path


def plan_export(detector: object) -> Export:
    """Say how a detector would be saved, or refuse one that can't be. This writes nothing."""
    bare, left_out = _bare(as_detector(detector))
    for family in families():
        export = family.export(bare) if family.export else None
        if export is not None:
            break
    else:
        export = as_state_dict(bare)
    return replace(export, left_out=[*left_out, *export.left_out])


def write_export(export: Export, path: str | Path) -> Path:
    """Write the file or folder whole or not at all, and give its path."""
    path = unused_path(path)
    _require_suffix(export, path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mart-export-", dir=path.parent) as folder:
            written = Path(folder, path.name)
            with own_turn():  # an evaluation in another thread changes the model for a while
                export.write(written)
            written.rename(unused_path(path))
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} can't be written ({cause}). Choose another place.") from error
    return path


def unused_path(path: str | Path) -> Path:
    """Expand `~`, and refuse a path at which there is anything, even a broken link."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111, as Path's own raises for an unknown user
    # `missing/../best.pt` names nothing only until its parent folder is made.
    if os.path.lexists(path) or os.path.lexists(os.path.realpath(path)):
        raise UserError(
            f"{path} exists, and an export replaces nothing. Choose a new name, or delete it first "
            "if it is an earlier export."
        )
    return path


def _require_suffix(export: Export, path: Path) -> None:
    if export.suffixes:
        fits = path.suffix in export.suffixes
        advice = f"End the name in {' or '.join(export.suffixes)}."
    else:
        fits = path.suffix.lower() not in _SUFFIXES_OF_FILES
        advice = f"Give a name without {path.suffix}."
    if fits:
        return
    if path.suffix.lower() == ".onnx":
        advice += " docs/export.md says how to get ONNX from that."
    raise UserError(f"{path} doesn't suit this detector, which is saved as {export.kind}. {advice}")


def _bare(detector: Adapter) -> tuple[Adapter, list[str]]:
    """Take off what mart does around the model. Gives the rest, and a sentence for each part."""
    layers = [detector]
    while isinstance(layers[-1], InFront):
        layers.append(layers[-1].inner)
    names, left_out = detector.class_names, []
    for layer in layers:
        if isinstance(layer, Defended):
            (name,) = named_settings(layer.transform)
            left_out.append(
                f"The defense {name} is not in the exported file. To get the detections that mart "
                "tested, apply it to each picture first."
            )
        if isinstance(layer, ClassMap):
            names = layer.inner.class_names
            left_out.append(
                "The class_map is not in the exported file, which gives the model's own classes."
            )
        if layer.value_range is not None:
            low, high = layer.value_range
            left_out.append(
                f"The value_range is not in the exported file. Scale each picture first, so that "
                f"{low:g} becomes black and {high:g} white."
            )
        if has_hooks(layer):
            left_out.append("The hooks on the detector are not in the exported file.")
    bare = copy.copy(layers[-1])
    bare.class_names = names
    return bare, list(dict.fromkeys(left_out))
