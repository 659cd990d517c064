"""Export a model as the folder that `from_pretrained` opens, with its image processor."""

import copy
import inspect
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.alterations import Alteration, alterations
from mart.detectors.adapters.state_dicts import plain_tensor
from mart.detectors.adapters.transformers.adapter import HuggingFaceDetector
from mart.detectors.adapters.transformers.inputs import has_users_code
from mart.detectors.registry import Export

# These give each query one class, so no limit can bring more detections than there are queries.
_WITH_SOFTMAX = ("detr", "table-transformer", "yolos")
_STOCK_CODE = ("transformers.", "timm.", "mart.detectors.adapters.")


def export(detector: Adapter) -> Export | None:
    if not isinstance(detector, HuggingFaceDetector):
        return None
    return Export(
        kind="a folder for from_pretrained",
        suffixes=(),
        write=partial(_write, detector),
        usage=_usage,
        left_out=_left_out(detector),
    )


def _left_out(detector: HuggingFaceDetector) -> list[str]:
    model, sentences = detector.model, []
    lost = [each for each in alterations(model) if not _is_built_again(model, each)]
    if lost:
        sentences.append(f"{lost[0]}, and no such code is in the exported folder.")
    if has_users_code(detector.preprocessing.as_processor()):
        sentences.append("Your own code in the image processor is not in the exported folder.")
    limit, usual = detector.limit, detector.limit_of_processor
    if limit < usual or (limit > usual and model.config.model_type not in _WITH_SOFTMAX):
        sentences.append(
            f"detections_per_image={limit} is not in the exported folder, whose processor keeps "
            f"{usual} detections in a picture."
        )
    return sentences


def _is_built_again(model: nn.Module, alteration: Alteration) -> bool:
    """Whether `from_pretrained` brings this code by itself, or code that does the same."""
    layer = model.get_submodule(alteration.path)
    if alteration.what.startswith("its own"):  # a layer of theirs, or our quicker copy of one
        return type(layer).__module__.startswith(_STOCK_CODE)
    if alteration.what.endswith("hook"):  # by which transformers records, and mart converts
        hooks = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        return all(getattr(hook, "__module__", "").startswith(_STOCK_CODE) for hook in hooks)
    return False


def _usage(path: Path) -> str:
    return (
        "from transformers import AutoImageProcessor, AutoModelForObjectDetection\n\n"
        f"model = AutoModelForObjectDetection.from_pretrained({str(path)!r})\n"
        f"processor = AutoImageProcessor.from_pretrained({str(path)!r})"
    )


def _write(detector: HuggingFaceDetector, path: Path) -> None:
    model = copy.copy(detector.model)
    model.config = copy.deepcopy(model.config)  # saving writes into it too
    _forget_folders(model.config)
    if detector.class_names:
        names = [name or "N/A" for name in detector.class_names]
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}
    weights = model.state_dict(keep_vars=True)
    copies = {id(each): plain_tensor(each) for each in weights.values()}  # tied ones stay tied
    model.save_pretrained(path, state_dict={key: copies[id(each)] for key, each in weights.items()})
    processor = copy.copy(detector.preprocessing.as_processor())
    for name in [name for name, value in vars(processor).items() if inspect.isroutine(value)]:
        delattr(processor, name)
    processor.save_pretrained(path)
    for file in path.iterdir():
        shutil.copymode(path / "config.json", file)  # safetensors lets only the owner read
        with file.open("r+b") as written:
            os.fsync(written.fileno())


def _forget_folders(config: Any) -> None:
    """transformers leaves out the folder that a model came from, but not that of its backbone."""
    config.name_or_path = ""
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            _forget_folders(getattr(config, name))
