"""Build the data module from the `datamodule` group, with only the splits that the run uses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mart.assembly.objects import create, mistakes_under, without
from mart.assembly.overlap import settle_overlap
from mart.assembly.recipe import trained_value_range
from mart.data import CocoDetection, synthesize
from mart.data.dataset import checked_range
from mart.data.images import ValueRange
from mart.data.sources.synthetic import CARLA_FOLDER
from mart.datamodules import DetectionDataModule
from mart.distributed import gather_to_all, global_rank, world_size
from mart.errors import UserError
from mart.metrics.torchmetrics_map import NO_OTHER_RULES
from mart.runtime.console import say
from mart.storage.checkpoints import Checkpoint

_OUR_CLASS = "mart.data.CocoDetection"
_SPLIT_KEYS = ("train_dataset", "val_dataset", "test_dataset")
# Passed on only where they are set: a user's own data set class may not take them.
_OPTIONAL_KEYS = ("split", "limit", "value_range", "unlabelled")


def build_data(
    config: Mapping[str, Any], *, fits_attack: bool, weights: Checkpoint | None = None
) -> DetectionDataModule:
    """Read and check the splits.

    Args:
        fits_attack: Whether a test attack is fitted on the training split, which is then needed.
        weights: Those that the run starts from. Their `value_range` holds by default.
    """
    settings, trainer = config["datamodule"], config["trainer"]
    if settings.get("synthesize_if_missing"):
        _synthesize_if_missing(Path(config["paths"]["data_dir"]))
    splits = ["train"] if config["fit"] or fits_attack else []
    if config["fit"] and trainer.get("limit_val_batches") != 0:
        if settings["val_dataset"]["root"] or settings["val_dataset"]["annFile"]:
            splits.append("val")
        elif config["val_attack"]:
            raise UserError("val_attack needs a validation split. Set datamodule.val_dataset.")
        else:
            say("No validation split is given, so validation is skipped and there is no best.ckpt.")
    # The training of a hardening runs no test, but its weights will face one.
    if config["test"] or config.get("harden"):
        splits.append("test")
    value_range = _shared_value_range(settings, weights)
    if fits_attack and not config["fit"]:
        _require_data_to_fit_on(settings["train_dataset"])
    for split in ("train", "val") if config["fit"] else ():
        if split in splits and settings[f"{split}_dataset"].get("unlabelled"):
            raise UserError(
                f"datamodule.{split}_dataset.unlabelled is for the test split. Training needs "
                "annotations."
            )
    datasets = {s: _dataset(s, settings[f"{s}_dataset"], value_range) for s in splits}
    if len({dataset.channels for dataset in datasets.values()}) > 1:
        found = ", ".join(f"{split} {each.modalities}" for split, each in datasets.items())
        raise UserError(f"All splits need depth, or none. Their modalities are: {found}.")
    _require_known_rules(config, datasets)
    trained_range = getattr(datasets["train"], "value_range", None) if config["fit"] else None
    if trained_range:
        # The recipe is made from the config, and takes the range along with the weights.
        settings["train_dataset"]["value_range"] = list(trained_range)
    held_out = settle_overlap(config, datasets, weights, value_range)
    if not config["test"]:
        datasets.pop("test", None)

    data: DetectionDataModule = create(
        "datamodule",
        without(settings, "synthesize_if_missing", "eval_batch_size", "keep_overlap", *_SPLIT_KEYS),
        datasets=datasets,
        seed=config["seed"],
        pin_memory=trainer["accelerator"] in ("gpu", "cuda"),
        eight_bit=True,
    )
    data.held_out = held_out
    if config["fit"] and data.ims_per_batch % world_size():
        raise UserError(
            f"datamodule.ims_per_batch={data.ims_per_batch} can't be divided among {world_size()} "
            f"ranks. Set it to a multiple, such as datamodule.ims_per_batch={world_size()}."
        )
    return data


def _shared_value_range(
    settings: Mapping[str, Any], weights: Checkpoint | None
) -> ValueRange | None:
    """The range of a split that sets none: the training's, the weights', or another split's."""
    ranges = []
    for key in _SPLIT_KEYS:
        with mistakes_under(f"datamodule.{key}"):
            given = (settings.get(key) or {}).get("value_range")
            ranges.append(None if given is None else checked_range(given))
    train, val, test = ranges
    return train or (trained_value_range(weights) if weights else None) or val or test


def _require_data_to_fit_on(settings: Mapping[str, Any]) -> None:
    if not settings["root" if settings.get("unlabelled") else "annFile"]:
        raise UserError(
            "The attack is fitted on the train split, and there is none. Set "
            "datamodule.train_dataset.root= and datamodule.train_dataset.annFile=, or give the "
            "attack a file=."
        )


def _dataset(
    split: str, settings: Mapping[str, Any], value_range: ValueRange | None
) -> CocoDetection:
    key = f"datamodule.{split}_dataset"
    needed = ("root",) if settings.get("unlabelled") else ("root", "annFile")
    if not settings[needed[-1]]:
        unset = [f"{key}.{name}=" for name in needed if not settings[name]]
        skip = {"train": ", or fit=false", "test": ", or test=false"}.get(split, "")
        raise UserError(f"This run uses the {split} split. Set {' and '.join(unset)}{skip}.")
    root = Path(settings["root"] or "")
    if CARLA_FOLDER in root.parts and not root.exists():
        raise UserError(
            f"{key}.root={root} is no folder. Set paths.data_dir, or fill it with "
            f"`python -m mart.data download {CARLA_FOLDER} DIR` or `... synthesize DIR`."
        )
    unused = [name for name in _OPTIONAL_KEYS if settings.get(name) is None]
    unused += ["unlabelled"] if settings.get("unlabelled") is False else []
    arguments = {"_target_": _OUR_CLASS, **without(settings, *unused)}
    if value_range is None:
        return create(key, arguments)
    if arguments["_target_"] == _OUR_CLASS:
        return create(key, arguments, default_value_range=value_range)
    return create(key, arguments, value_range=list(value_range))


def _require_known_rules(config: Mapping[str, Any], datasets: Mapping[str, CocoDetection]) -> None:
    if config["metric"]["_target_"] == "mart.metrics.TorchmetricsMAP":
        for dataset in datasets.values():
            if dataset.annotations.has_own_rules():
                raise UserError(NO_OTHER_RULES)


def _synthesize_if_missing(folder: Path) -> None:
    if global_rank() == 0 and not (folder / CARLA_FOLDER).exists():
        say(f"Drawing synthetic scenes into {folder}")
        synthesize(folder)
    gather_to_all(None)  # the others wait for it
