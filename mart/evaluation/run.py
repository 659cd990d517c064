"""What `mart.evaluate` and the command both do before a run: state its facts, and take a folder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.detectors.adapter import Adapter
from mart.errors import UserError, warn
from mart.evaluation.intervals import Bootstrap
from mart.evaluation.splits import Split
from mart.evaluation.store.folder import RunFolder
from mart.evaluation.store.run_files import require_no_clash, set_results_aside
from mart.report.results import read_results
from mart.storage.files import remove_partial_files
from mart.storage.results import AttackDescription, BackboneWeights, OwnCode, Settings
from mart.types import Figures


@dataclass(kw_only=True, eq=False)
class RunRecord:
    """A run's facts, and the folder that records it.

    Call `require_free_folder` on every rank. Then call `take_folder` before the work and
    `summary.write_results` after it, both on rank 0.

    Attributes:
        test: What the test keeps in the folder, or None if the run only trains.
        detector: Behind its defences.
        network: The module whose weights are the model's own.
        precision: As it was asked for. The results have the one that the detector really ran at.
        model, defense, metric: How the results name them.
        splits: All that the run has read, by name. The test's may be left out.
        variables: Of the environment. The results show their names in place of their values.
        own_code, backbone, repeat, throughput: As `results.json` has them.
    """

    path: Path
    test: RunFolder | None
    detector: Adapter
    network: nn.Module
    class_names: Sequence[str | None]
    device: torch.device
    precision: str
    seed: int
    bootstrap: Bootstrap
    command: str
    model: Settings
    defense: Settings
    metric: str
    task_name: str = "mart"
    tags: Sequence[object] = ()
    splits: Mapping[str, Split] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    own_code: dict[str, OwnCode]
    backbone: BackboneWeights | None = None
    repeat: dict[str, str] = field(default_factory=dict)
    throughput: Figures = field(default_factory=dict)

    def require_free_folder(self) -> None:
        """Refuse a folder in which the run would replace a file of the user's."""
        require_no_clash(self.path, self.test.outputs() if self.test else {})

    def take_folder(self, *, with_checkpoints: bool = False) -> None:
        """Set earlier results aside. Call it after every check, so that a slip costs nothing.

        Args:
            with_checkpoints: Keep a copy of them too, since training is about to replace them.
        """
        self._compare_versions()
        remove_partial_files(self.path)
        set_results_aside(self.path, with_checkpoints=with_checkpoints)

    def _compare_versions(self) -> None:
        """Say so if an attack that is tested again has another version in the earlier results."""
        if self.test is None:
            return
        today = {}
        for row, names in self.test.parts.by_row(self.test.attacks).items():
            chosen = self.test.attacks[names[0]]
            today[row] = (chosen.part.whole if chosen.part else chosen.attack).describe()
        for run in filter(None, (self.path, self.test.earlier)):
            with suppress(UserError):  # it has no results, or none that can be read
                for row, stored in read_results(run).attacks.items():
                    if row in today:
                        _note_versions(stored.threat, today[row])


def _note_versions(earlier: AttackDescription, today: AttackDescription) -> None:
    is_same_method = (earlier.patch is None) == (today.patch is None)
    if earlier.version and today.version and is_same_method and not today.control:
        method = "standard" if today.patch is None else "standard_patch"
        _note_version(method, earlier.version, today.version)


def note_version_of_standard(earlier: object) -> None:
    """Warn if the earlier run of a folder or a resume had another version than today's."""
    _note_version("standard", earlier, STANDARD_VERSION)


def _note_version(method: str, earlier: object, today: int) -> None:
    if earlier != today:
        warn(
            f"The earlier run used version {earlier} of {method}, and this one uses version "
            f"{today}. Don't compare their figures."
        )
