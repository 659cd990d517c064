"""Keep the pictures that a run scores apart from those that its weights learn.

A run that trains leaves the test and validation pictures out of its training split, and notes that
in its recipe. A run that tests given weights looks in their recipe for what they have learned.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mart.assembly.recipe import finished_stages
from mart.data import CocoDetection
from mart.data.checks.overlap import Picture, describe_overlap, shared_pictures
from mart.data.images import ValueRange
from mart.distributed import from_rank_zero, global_rank
from mart.errors import UserError, warn
from mart.evaluation.splits import AnnotatedSplit
from mart.runtime.console import say
from mart.storage.checkpoints import Checkpoint, Settings, require_type
from mart.storage.migrations.recipes import trained_on, trained_on_whole_split
from mart.storage.privacy import with_home
from mart.types import CLEAN

_TOO_GOOD = "They are trained on, so figures on them are too good."
_TO_KEEP = "set datamodule.keep_overlap=true to test on what was trained on"
_READING_KEYS = ("root", "annFile", "modalities", "split", "limit", "value_range", "unlabelled")
# Keys of a recipe's stage.
_KEEP = "datamodule.keep_overlap"
_HELD_OUT_SPLITS = "datamodule.held_out.splits"  # hashes of those that share no picture with it
_HELD_OUT_IMAGES = "datamodule.held_out.images"  # the numbers of the images that were left out


def settle_overlap(
    config: Mapping[str, Any],
    datasets: dict[str, CocoDetection],
    weights: Checkpoint | None,
    value_range: ValueRange | None,
) -> Settings:
    """Take scored pictures out of the training split, and give what the recipe records of that.

    Raises:
        UserError: If none is left, or if the weights have learned test pictures already.
    """
    settings = config["datamodule"]
    keep = settings.get("keep_overlap", False)
    if not isinstance(keep, bool):
        raise UserError(f"datamodule.keep_overlap={keep} must be true or false.")
    stages = [stage["settings"] for stage in finished_stages(weights)] if weights else []
    if stages and "test" in datasets:
        refusal = None
        if global_rank() == 0:
            refusal = _judge_earlier_training(stages, datasets, settings.get("train_dataset"), keep)
        refusal = from_rank_zero(refusal)
        if refusal:
            raise UserError(refusal)
    if "train" not in datasets:
        return {}

    train = datasets["train"]
    if not config["fit"]:
        _keep_from_the_fit(train, datasets["test"], keep)
        return {}
    if config["resume"]:
        keep = keep or any(trained_on_whole_split(s) and _is_split_of(s, train) for s in stages)
    # A run with `test=false` may be resumed for its test.
    test = datasets.get("test") or _read_if_possible(settings.get("test_dataset"), value_range)
    scored = {"test": test, "val": datasets.get("val")}
    before, held_out = train.annotations.image_numbers, []
    for name, split in scored.items():
        if split is not None and _hold_out(train, name, split, keep, is_used=name in datasets):
            held_out.append(split.annotations.sha256)
    if config.get("harden") and "val" in datasets:
        _keep_from_validation(datasets)
    left_out = np.setdiff1d(before, train.annotations.image_numbers).tolist()
    return {_HELD_OUT_SPLITS: held_out, _HELD_OUT_IMAGES: left_out}


def _keep_from_the_fit(train: CocoDetection, test: CocoDetection, keep: bool) -> None:
    """Take the test pictures out of a training split that only an attack is fitted on."""
    ours, theirs = _pictures(train), _pictures(test)
    shared = from_rank_zero(shared_pictures(ours, theirs) if global_rank() == 0 else None)
    if not shared:
        return
    finding = describe_overlap("train", [ours[at] for at in shared], "test", theirs)
    if keep:
        warn(f"{finding} The attack is fitted on them, so it seems stronger than it is.")
    elif len(shared) < len(ours):
        train.leave_out(shared)
        warn(f"{finding} The attack's fit leaves out {len(shared)} of its {len(ours)} pictures.")
    else:
        raise UserError(
            f"{finding} Without them, nothing is left to fit the attack on. Give "
            "datamodule.train_dataset other pictures, or set datamodule.keep_overlap=true to test "
            "the attack on what it was fitted on."
        )


def _keep_from_validation(datasets: dict[str, CocoDetection]) -> None:
    """Take the test pictures out of a validation split that chooses the weights to be tested."""
    ours, theirs = _pictures(datasets["val"]), _pictures(datasets["test"])
    shared = from_rank_zero(shared_pictures(ours, theirs) if global_rank() == 0 else None)
    if len(shared) == len(ours):
        del datasets["val"]
        say("All validation pictures are test pictures too, so validation is skipped.")
    elif shared:
        datasets["val"].leave_out(shared)
        say(f"Validation leaves out {len(shared)} of its pictures, which are test pictures too.")


def _hold_out(
    train: CocoDetection, name: str, split: CocoDetection, keep: bool, *, is_used: bool
) -> bool:
    """Take the pictures of `split` out of `train`, and give whether the two then share none.

    Args:
        keep: Only warn of shared pictures.
        is_used: Whether this run scores `split`, which a later one may do otherwise.
    """
    ours, theirs = _pictures(train), _pictures(split)
    shared = from_rank_zero(shared_pictures(ours, theirs) if global_rank() == 0 else None)
    if not shared:
        return True
    finding = describe_overlap("train", [ours[at] for at in shared], name, theirs)
    if not keep and len(shared) < len(ours):
        train.leave_out(shared)
        warn(f"{finding} Training leaves out {len(shared)} of its {len(ours)} pictures.")
        return True
    if not keep and name == "test" and is_used:
        raise UserError(
            f"{finding} Without them, nothing is left to train on. Give a test split of other "
            f"pictures, or {_TO_KEEP}."
        )
    warn(f"{finding} {_TOO_GOOD}", false_figures_of=CLEAN if name == "test" else None)
    return False


def _judge_earlier_training(
    stages: Sequence[Settings],
    datasets: Mapping[str, CocoDetection],
    named: Mapping[str, Any] | None,
    keep: bool,
) -> str | None:
    """Warn of test pictures that the weights learned, or give the reason for a refusal.

    `named` has the keys of this command's training split, which may be theirs in another place.
    """
    test = datasets["test"]
    for stage in stages:
        held_out, left_out = stage.get(_HELD_OUT_SPLITS, []), stage.get(_HELD_OUT_IMAGES, [])
        require_type((held_out, left_out), tuple[list[str], list[int]], "The weights' recipe")
        if test.annotations.sha256 in held_out:
            continue  # which spares reading a large training split
        train = _training_split(stage, datasets.get("train"), named)
        if train is None:
            continue
        is_learned = ~np.isin(train.annotations.image_numbers, left_out)
        learned = [each for at, each in enumerate(_pictures(train)) if is_learned[at]]
        finding = describe_overlap("train", learned, "test", _pictures(test))
        if not finding:
            continue
        # Whoever names the training split itself as the test split means to score it.
        is_named = (test.annotations.source, test.split) == (train.annotations.source, train.split)
        was_kept = trained_on_whole_split(stage) or stage[_KEEP]
        if not (keep or was_kept or is_named or test.unlabelled):
            return (
                f"{finding} The weights have learned them, so figures on them would be too good. "
                f"Give a test split without them, or {_TO_KEEP}."
            )
        warn(f"{finding} {_TOO_GOOD}", false_figures_of=CLEAN)
        break
    return None


def _training_split(
    stage: Settings, in_use: CocoDetection | None, named: Mapping[str, Any] | None
) -> CocoDetection | None:
    """Give the split that a stage was trained on, if it is still to be found."""
    if in_use is not None and _is_split_of(stage, in_use):
        return in_use
    stored = {key: with_home(stage.get(f"datamodule.train_dataset.{key}")) for key in _READING_KEYS}
    for keys in (stored, named):
        found = _read_if_possible(keys, stored["value_range"])
        if found is not None and _is_split_of(stage, found):
            return found
    return None


def _is_split_of(stage: Settings, split: CocoDetection) -> bool:
    return trained_on(stage, sha256=split.annotations.sha256, source=str(split.annotations.source))


def _read_if_possible(
    keys: Mapping[str, Any] | None, value_range: ValueRange | None = None
) -> CocoDetection | None:
    """Give a split that is only compared with another. Its keys may be a stranger's."""
    given: dict[str, Any] = {key: (keys or {}).get(key) for key in _READING_KEYS}
    given["unlabelled"] = bool(given["unlabelled"])
    with suppress(ValueError, TypeError, OSError), warnings.catch_warnings(action="ignore"):
        source = Path(given["root" if given["unlabelled"] else "annFile"])
        if source.is_file() or source.is_dir():  # a device or a pipe would never end
            return CocoDetection(**given, default_value_range=value_range)
    return None


def _pictures(dataset: CocoDetection) -> Sequence[Picture]:
    return AnnotatedSplit(dataset).files()
