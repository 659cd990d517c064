"""Load a transformers detector from the hub or a folder: whole, bounded, and without its code."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mart.detectors.adapters.dry_build import MOST_REPEATS, dry_build
from mart.detectors.adapters.torchvision.backbones import resnet
from mart.detectors.fast.folding import resnet_stages
from mart.errors import UserError, first_few
from mart.storage.checkpoints import MOST_CLASSES, MOST_SIDE
from mart.storage.unpickling import require_plain, require_whole

# The highest number under each key of a config that has one of these words.
_LIMITS = {
    "layers|depths|blocks|stages": MOST_REPEATS,
    "^num_.*(queries|tokens|denoising|points|patterns)|proposals|group_detr": 10_000,
    "num_labels": MOST_CLASSES,
    "image_size|eval_size": MOST_SIDE,
}
_ALL_LAYERS = 5


def load_model(
    repo: str | None,
    *,
    num_classes: int | None,
    pretrained: bool,
    trainable_backbone_layers: int | None,
    fast_paths: bool,
) -> Any:
    """Give the model in training mode. The arguments are those of the builders."""
    if repo is None:
        raise UserError("repo= must be set, to a name on the hub or to a folder.")
    if trainable_backbone_layers not in (None, _ALL_LAYERS):
        raise UserError(
            f"trainable_backbone_layers={trainable_backbone_layers} must be 5 for all layers, or "
            "null for those that transformers lets learn."
        )
    try:
        import transformers
    except ImportError as error:
        raise UserError('A Hugging Face model needs an extra: pip install ".[hf]"') from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = _load(transformers, str(repo), num_classes, pretrained)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged config or file of weights raises all kinds
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"repo={repo} can't be loaded ({cause}). Give an object detector's repo or folder."
        ) from error
    config = model.config
    if (
        fast_paths
        and config.model_type == "detr"
        and getattr(config.backbone_config, "backbone", None) == "resnet50"
        and not config.dilation
    ):
        model.model.backbone.model = _FoldedResNet50(model.model.backbone.model)
    if trainable_backbone_layers is not None:
        for name, weight in model.named_parameters():
            if "backbone" in name and weight.is_floating_point():
                weight.requires_grad_(True)
    return model.train()


def require_detr_outputs(config: Any) -> None:
    """Refuse the detectors of transformers that don't turn a picture into queries with classes."""
    if config.model_type.startswith("pp_"):
        cause = "reads documents, and its outputs are not a DETR's"
    elif hasattr(config, "text_config"):
        cause = "needs a text that names what to find"
    else:
        return
    raise UserError(
        f"This {config.model_type} {cause}. Wrap it in a function from a list of images to a list "
        "of detections."
    )


def _load(transformers: Any, repo: str, num_classes: int | None, pretrained: bool) -> Any:
    stored, _ = transformers.PreTrainedConfig.get_config_dict(repo)
    require_plain(stored, f"The config of {repo}")
    _require_allowed(repo, "", stored)
    config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
    require_detr_outputs(config)
    replaces_head = num_classes not in (None, config.num_labels + 1)
    if num_classes and replaces_head:
        config.num_labels = num_classes - 1
    kind = transformers.AutoModelForObjectDetection
    common = {"trust_remote_code": False, "dtype": torch.float32}
    with dry_build(f"The config of {repo}"):
        kind.from_config(copy.deepcopy(config), **common)
    if not pretrained:
        return kind.from_config(config, **common)
    for file in Path(repo).glob("pytorch_model*.bin"):
        require_whole(file)
    model, report = kind.from_pretrained(
        repo, config=config, **common, ignore_mismatched_sizes=True, output_loading_info=True
    )
    _require_loaded(repo, report, replaces_head)
    return model


def _require_allowed(repo: str, key: str, value: Any) -> None:
    """Refuse a config value, at any depth under `key`, that runs code or passes a limit."""
    name = key.rpartition(".")[2]
    # transformers would fetch a kernel's code, and timm another model's config.
    names_code = "_implementation" in name and value not in (None, True, False, "eager", "sdpa")
    names_address = name == "backbone" and isinstance(value, str) and ":" in value
    if names_code or names_address or (name == "quantization_config" and value):
        raise UserError(
            f"The config of {repo} has {key}={value}, which may fetch and run code. Remove that "
            "key, or load the model yourself and give it as model=python or to mart.evaluate."
        )
    if isinstance(value, dict) and name not in ("id2label", "label2id"):
        for inner, item in value.items():
            _require_allowed(repo, f"{key}.{inner}".lstrip("."), item)
    elif isinstance(value, list):
        for item in value:
            _require_allowed(repo, key, item)
    elif isinstance(value, int | float):
        for words, limit in _LIMITS.items():
            if value > limit and re.search(words, name):
                raise UserError(f"The config of {repo} has {key}={value}; the limit is {limit:,}.")


def _require_loaded(repo: str, report: Mapping[str, Any], replaces_head: bool) -> None:
    """transformers leaves a tensor random where the files lack it, or hold another shape."""
    problems = [
        f"{key} is {tuple(stored)} there and {tuple(built)} here"
        for key, stored, built in sorted(report["mismatched_keys"])
        if not (replaces_head and re.search("class|score", key))
    ]
    missing = sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key)
    problems += [f"{key} is missing" for key in missing]
    if not problems:
        return
    others = first_few(sorted(report["unexpected_keys"]), 2)
    raise UserError(
        f"repo={repo} has weights that don't fit its config, so some would stay random: "
        f"{first_few(problems, 2)} ({len(problems)} in all). "
        + (f"It holds others, such as {others}. " if missing and others else "")
        + "Save the whole detector with its own save_pretrained."
    )


class _FoldedResNet50(nn.Module):
    """Stands in for timm's ResNet-50, with the same weights, and folds its frozen norms."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, child in resnet("resnet50", weights=None, trainable_layers=3).named_children():
            self.add_module(name, child)
        self.load_state_dict(original.state_dict())
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return list(resnet_stages(self, pixels).values())
