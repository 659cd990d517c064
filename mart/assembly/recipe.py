"""The recipe: how weights were trained, as a list of stages.

It is stored with the weights, and grows when a later run trains on from them.
"""

from collections.abc import Mapping
from typing import Any

from mart.data.dataset import checked_range
from mart.data.images import ValueRange
from mart.storage.checkpoints import Checkpoint, Settings, Stage
from mart.storage.configs import chosen_settings
from mart.storage.migrations.recipes import read_recipe

# These choose the first weights of a run that is given none.
FIRST_WEIGHTS_KEYS = (
    *("model.backbone_weights", "model.pretrained"),
    *("model.repo", "model.arch", "model.factory"),
)
# These shape the training, and the test too.
SHARED_KEYS = ("seed", "trainer.precision", "defense", "model.min_size", "model.max_size")
_STAGE_KEYS = (
    *SHARED_KEYS,
    *("train_attack", "val_attack"),
    *("model.optimizer", "model.gradient_clip_norm", "model.trainable_backbone_layers"),
    *("datamodule.train_dataset", "datamodule.val_dataset"),
    *("datamodule.ims_per_batch", "datamodule.flip", "datamodule.keep_overlap"),
    *("trainer.accumulate_grad_batches", "trainer.gradient_clip_val"),
)


def training_settings(config: Mapping[Any, Any], model_settings: Mapping[str, Any]) -> Settings:
    """Give what a stage records of a config.

    `model_settings` are those that the detector really got, which its weights may have brought.
    """
    of_the_model = chosen_settings({"model": model_settings}, _STAGE_KEYS)
    return chosen_settings(config, _STAGE_KEYS) | of_the_model


def finished_stages(checkpoint: Checkpoint) -> list[Stage]:
    """Give the training behind a checkpoint's weights, the oldest first, as far as it is known."""
    return closed_at(checkpoint.global_step, read_recipe(checkpoint, _STAGE_KEYS))


def closed_at(step: int, stages: list[Stage]) -> list[Stage]:
    """End the open stage at `step`, and drop the stages in which no step was taken."""
    closed = []
    for stage in stages:
        last_step = step if stage["last_step"] is None else stage["last_step"]
        if last_step > stage["first_step"]:
            closed.append(stage | {"last_step": last_step})
    return closed


def trained_value_range(weights: Checkpoint) -> ValueRange | None:
    """The `value_range` of the pictures that these weights last learned from."""
    stages = finished_stages(weights)
    if not stages:
        return None
    stored = stages[-1]["settings"].get("datamodule.train_dataset.value_range")
    return None if stored is None else checked_range(stored)
