"""Open the detectors that transfer attacks name as their `surrogate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mart.assembly.loading import open_detector
from mart.assembly.models import pretrained_model
from mart.assembly.networks import make_detector
from mart.assembly.trust import Trust, code_named_in
from mart.detectors.adapter import Adapter
from mart.errors import UserError
from mart.runtime.randomness import seeded


def with_surrogates(
    key: str, settings: Any, opened: dict[str, Adapter], config: Mapping[str, Any]
) -> Any:
    """Give an attack's settings with a detector in place of each surrogate's name, at any depth.

    Args:
        key: Where the settings stand in the config, for messages.
        opened: The surrogates so far, by name. New ones are added, so that each is opened once.
        config: The command's own. A surrogate's run folder may name the same code.
    """
    if isinstance(settings, list):
        return [
            with_surrogates(f"{key}.{n}", each, opened, config) for n, each in enumerate(settings)
        ]
    if not isinstance(settings, Mapping):
        return settings
    given = settings.get("surrogate")
    if settings.get("_target_") == "mart.attacks.transfer" and isinstance(given, str):
        if given not in opened:
            opened[given] = _open(f"{key}.surrogate", given, config)
        return {**settings, "surrogate": opened[given]}
    return {
        name: with_surrogates(f"{key}.{name}", each, opened, config)
        for name, each in settings.items()
    }


def _open(key: str, given: str, config: Mapping[str, Any]) -> Adapter:
    if Path(given).expanduser().exists():
        trust = Trust(everything=config.get("trust_code") is True, named=code_named_in(config))
        return open_detector(Path(given).expanduser(), trust)
    model = pretrained_model(given)
    if model is None:
        raise UserError(
            f"{key}={given} names no trained detector. Give a run folder, a file of weights, or a "
            "model that comes with its weights, such as hf_detr or retinanet_resnet50_fpn."
        )
    with seeded(0, torch.device("cpu")):
        return make_detector(model, None, None).eval()
