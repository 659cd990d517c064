"""How weights were trained. It is stored with them, and so outlives the run's config."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from mart.assembly.stored_config import parse_config, with_resolvers_as_text
from mart.data.dataset import checked_range
from mart.data.images import ValueRange
from mart.storage.checkpoints import Checkpoint

Settings = dict[str, Any]  # plain values under dotted keys
Stage = dict[str, Any]  # steps that were taken under the same settings

# These choose the first weights of a run that is given none.
FIRST_WEIGHTS_KEYS = (
    *("model.backbone_weights", "model.pretrained"),
    *("model.repo", "model.arch", "model.factory"),
)
# These shape the training, and the test too.
SHARED_KEYS = ("seed", "trainer.precision", "defense", "model.min_size", "model.max_size")
_TRAINING_KEYS = (
    *("train_attack", "val_attack"),
    *("model.optimizer", "model.gradient_clip_norm", "model.trainable_backbone_layers"),
    *("datamodule.train_dataset", "datamodule.val_dataset"),
    *("datamodule.ims_per_batch", "datamodule.flip", "datamodule.keep_overlap"),
    *("trainer.accumulate_grad_batches", "trainer.gradient_clip_val"),
)


def is_under(key: str, *parents: str) -> bool:
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))


def chosen_settings(config: Any, keys: tuple[str, ...], prefix: str = "") -> Settings:
    """Flatten the parts of a config that `keys` name."""
    settings: Settings = {}
    for name in config:
        key = f"{prefix}{name}"
        if not any(is_under(key, each) or is_under(each, key) for each in keys):
            continue  # unread, so its interpolations need not resolve
        if isinstance(value := config[name], Mapping):
            settings |= chosen_settings(value, keys, f"{key}.")
        elif is_under(key, *keys) and name != "save_images":
            is_node = OmegaConf.is_config(value)
            settings[key] = OmegaConf.to_container(value, resolve=True) if is_node else value
    return settings


def training_settings(config: Any, model_settings: Mapping[str, Any]) -> Settings:
    """`model_settings` are those that the detector really got, which its weights may bring."""
    keys = (*_TRAINING_KEYS, *SHARED_KEYS)
    return chosen_settings(config, keys) | chosen_settings({"model": model_settings}, keys)


def stored_config(checkpoint: Checkpoint) -> Any:
    if not checkpoint.config:
        return OmegaConf.create()
    return with_resolvers_as_text(parse_config(checkpoint.config, "The checkpoint"))


def finished_stages(checkpoint: Checkpoint) -> list[Stage]:
    """Give the training behind a checkpoint's weights, the oldest first, as far as it is known."""
    stages = checkpoint.recipe
    if stages is None and checkpoint.global_step:  # release 0.1.0 kept only the run's config
        config = stored_config(checkpoint)
        settings = training_settings(config, checkpoint.model_settings)
        stages = [new_stage(0, checkpoint.max_steps, config.get("weights"), settings)]
    return closed_at(checkpoint.global_step, stages or [])


def trained_value_range(weights: Checkpoint) -> ValueRange | None:
    """The `value_range` of the pictures that these weights last learned from."""
    stages = finished_stages(weights)
    stored = stages[-1]["settings"].get("datamodule.train_dataset.value_range") if stages else None
    return None if stored is None else checked_range(stored)


def new_stage(first_step: int, max_steps: int, weights: str | None, settings: Settings) -> Stage:
    return {
        "first_step": first_step,
        "last_step": None,  # that of the checkpoint, while the training goes on
        "max_steps": max_steps,
        "weights": weights,
        "settings": settings,
    }


def closed_at(step: int, stages: list[Stage]) -> list[Stage]:
    closed = [each | {"last_step": step} if each["last_step"] is None else each for each in stages]
    return [each for each in closed if each["last_step"] > each["first_step"]]
