"""The splits that a run uses, and no others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mart.assembly.objects import create, without
from mart.console import say
from mart.data import CocoDetection, synthesize
from mart.data.overlap import overlap_warning
from mart.data.synthetic import CARLA_FOLDER
from mart.datamodules import DetectionDataModule
from mart.distributed import gather_to_all, global_rank, world_size
from mart.errors import UserError, warn

_SPLIT_KEYS = ("train_dataset", "val_dataset", "test_dataset")
# Passed on only where they are set: a user's own data set class may not take them.
_OPTIONAL_KEYS = ("split", "limit", "value_range", "unlabelled")


def build_data(config: Mapping[str, Any], *, fits_attack: bool) -> DetectionDataModule:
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
    if config["test"]:
        splits.append("test")
    datasets = {split: _dataset(split, settings[f"{split}_dataset"]) for split in splits}
    if len({dataset.channels for dataset in datasets.values()}) > 1:
        found = ", ".join(f"{split} {each.modalities}" for split, each in datasets.items())
        raise UserError(f"All splits need depth, or none. Their modalities are: {found}.")
    if global_rank() == 0:
        _warn_of_overlap(datasets)

    data: DetectionDataModule = create(
        "datamodule",
        without(settings, "synthesize_if_missing", "eval_batch_size", *_SPLIT_KEYS),
        datasets=datasets,
        seed=config["seed"],
        pin_memory=trainer["accelerator"] in ("gpu", "cuda"),
        eight_bit=True,
    )
    if config["fit"] and data.ims_per_batch % world_size():
        raise UserError(
            f"datamodule.ims_per_batch={data.ims_per_batch} can't be divided among {world_size()} "
            f"ranks. Set it to a multiple, such as datamodule.ims_per_batch={world_size()}."
        )
    return data


def _dataset(split: str, settings: Mapping[str, Any]) -> CocoDetection:
    key = f"datamodule.{split}_dataset"
    if settings.get("unlabelled") and split != "test":
        raise UserError(f"{key}.unlabelled is for the test split. Training needs annotations.")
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
    return create(key, {"_target_": "mart.data.CocoDetection", **without(settings, *unused)})


def _warn_of_overlap(datasets: Mapping[str, CocoDetection]) -> None:
    # A user's own data set class need not keep its pictures in files.
    pictures = {
        split: [dataset.picture_path(index) for index in range(len(dataset))]
        for split, dataset in datasets.items()
        if "train" in datasets and isinstance(dataset, CocoDetection)
    }
    trained_on = pictures.pop("train", [])
    for split, paths in pictures.items():
        if message := overlap_warning("train", trained_on, split, paths):
            warn(message)


def _synthesize_if_missing(folder: Path) -> None:
    if global_rank() == 0 and not (folder / CARLA_FOLDER).exists():
        say(f"Drawing synthetic scenes into {folder}")
        synthesize(folder)
    gather_to_all(None)  # the others wait for it
