"""What a checkpoint says of the training behind its weights.

The first checkpoints, of commit 55b2a18, hold the run's config and neither a recipe nor an origin.
Those of 1b3845a hold both. Release 0.1.0, which is either, kept no scored pictures out of training.
"""

from mart.storage.checkpoints import Checkpoint, Settings, Stage
from mart.storage.configs import chosen_settings, config_of

_KEEP_OVERLAP = "datamodule.keep_overlap"
_TRAINING_SPLIT = "datamodule.train_dataset"


def read_recipe(checkpoint: Checkpoint, keys: tuple[str, ...]) -> list[Stage]:
    """Give the stages of training, the oldest first. `keys` are the settings that a stage holds."""
    if checkpoint.recipe is not None:
        return checkpoint.recipe
    if not checkpoint.global_step:
        return []
    config = config_of(checkpoint)
    model = chosen_settings({"model": checkpoint.model_settings}, keys)
    stage = Stage(
        first_step=0,
        last_step=None,
        max_steps=checkpoint.max_steps,
        weights=config.get("weights"),
        settings=chosen_settings(config, keys) | model,
    )
    return [stage]


def read_origin(checkpoint: Checkpoint, keys: tuple[str, ...]) -> Settings:
    """Give the settings among `keys` that chose the run's first weights."""
    return checkpoint.origin or chosen_settings(config_of(checkpoint), keys)


def comparable(stored: Settings, now: Settings) -> Settings:
    """Give stored settings without the differences to `now` that only a new release has made.

    The stage itself stays as it is, since it records how the weights were really trained.
    """
    settings = dict(stored)
    for key, value in stored.items():
        if key.rpartition(".")[2] == "draws" and value == 1 and now.get(key) is None:
            settings[key] = None
    if stored.get(_KEEP_OVERLAP) is None and now.get(_KEEP_OVERLAP) is True:
        settings[_KEEP_OVERLAP] = True
    return settings


def trained_on_whole_split(stage: Settings) -> bool:
    """Whether a stage had no way to leave scored pictures out. Its run goes on as it began."""
    return _KEEP_OVERLAP not in stage


def trained_on(stage: Settings, *, sha256: str, source: str) -> bool:
    """Whether a stage's training split had these annotations. 55b2a18 stored only their path."""
    if f"{_TRAINING_SPLIT}.sha256" in stage:
        return bool(stage[f"{_TRAINING_SPLIT}.sha256"] == sha256)
    return bool(stage.get(f"{_TRAINING_SPLIT}.annFile") == source)
