"""The `fit_data` that `mart.evaluate` is given, as a `Split` without the pictures under test."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from mart.data.checks.overlap import shared_pictures
from mart.detectors.adapter import Adapter
from mart.errors import UserError, first_few, warn
from mart.evaluation.given_data import split_for
from mart.evaluation.splits import CocoCategory, Objects, Split
from mart.metrics.records import Records
from mart.storage.fingerprints import short_hash
from mart.storage.results import SplitDescription
from mart.types import Target


def training_split_for(
    fit_data: Any, detector: Adapter, test: Split, device: torch.device | None
) -> Split:
    """Give the data under the same labels as `test`.

    Raises:
        UserError: If all of its pictures are in `test`.
    """
    detector = copy.copy(detector)  # the test's labels are settled, so nothing may rename it now
    if detector.class_names is None and test.class_names:
        detector.class_names = list(test.class_names)
    try:
        split, _ = split_for(fit_data, detector, device)
    except UserError as error:
        message = str(error)
        prefix = "fit_" if message.startswith("data") else "fit_data: "
        raise UserError(prefix + message) from None
    if split.channels != test.channels:
        raise UserError("data and fit_data both need depth, or neither may have it.")
    for message in split.warnings:  # from when the data set was built
        warn(message)

    shared = _shared(split, test)
    if not shared:
        return split
    finding = (
        f"Pictures of fit_data that are also in data ({len(shared)}): "
        f"{first_few(f'fit_data[{index}]' for index in shared)}."
    )
    if len(shared) == len(split):
        raise UserError(
            f"{finding} Without them, nothing is left to fit on. An attack does better on the "
            "pictures that it was fitted on, so give fit_data= other pictures."
        )
    warn(f"{finding} The fit leaves out {len(shared)} of its {len(split)} pictures.")
    return Selection(split, sorted({*range(len(split))} - {*shared}))


def _shared(ours: Split, theirs: Split) -> list[int]:
    """Give the positions of our pictures that they have too."""
    our_files, their_files = ours.files(), theirs.files()
    if our_files and their_files:  # as the command does, without decoding them
        return shared_pictures(our_files, their_files)
    known = {each.colours for each in theirs.digests}
    return [index for index, each in enumerate(ours.digests) if each.colours in known]


class Selection(Split):
    """The images of a split that have these indices."""

    def __init__(self, whole: Split, indices: Sequence[int]) -> None:
        self._whole, self._indices = whole, indices
        self.class_names, self.channels = whole.class_names, whole.channels
        self.synthetic, self.unlabelled = whole.synthetic, whole.unlabelled

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        image, target = self._whole[self._indices[index]]
        return image, {**target, "index": index}

    def file_name(self, index: int) -> str:
        return self._whole.file_name(self._indices[index])

    def own_id(self, index: int) -> int | str:
        return self._whole.own_id(self._indices[index])

    def index_of(self, number: int) -> int:
        return self._indices.index(self._whole.index_of(number))

    def categories(self, records: Records) -> dict[int, CocoCategory]:
        return self._whole.categories(records)

    def objects(self) -> Objects:
        boxes, labels, counts = self._whole.objects()
        by_image = torch.arange(len(labels)).split(counts)
        rows = torch.cat([by_image[index] for index in self._indices])
        return Objects(boxes[rows], labels[rows], [counts[index] for index in self._indices])

    def content_hash(self) -> str:
        return short_hash([self._whole.content_hash(), list(self._indices)])

    def describe(self) -> SplitDescription:
        whole = self._whole.describe()
        return replace(
            whole,
            images=len(self),
            images_before_limit=whole.images_before_limit - whole.images + len(self),
            boxes=whole.boxes - len(self._whole.objects().labels) + len(self.objects().labels),
        )
