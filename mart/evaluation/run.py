"""What `mart.evaluate` and the command both do around a test: take a folder, and write results."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from mart.attacks.methods.standard.attack import STANDARD_VERSION
from mart.detectors.adapter import Adapter
from mart.detectors.verification import precision_used
from mart.distributed import world_size
from mart.errors import MartWarning, UserError, warn
from mart.evaluation.intervals import Bootstrap
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.splits import Split
from mart.evaluation.store.folder import RunFolder
from mart.evaluation.store.run_files import require_no_clash, set_results_aside
from mart.evaluation.summary import RunFacts, describe_run
from mart.report.results import read_results
from mart.runtime.devices import device_name, rounding_settings
from mart.runtime.stopwatch import Stopwatch
from mart.storage.checkpoints import tensors_sha256
from mart.storage.files import remove_partial_files, write_json
from mart.storage.privacy import private
from mart.storage.results import RunResults, Settings, TrainingStage, WeightsDescription, as_plain
from mart.types import Figures, History

# The fields of `results.json` that may hold a path, or a value from the environment.
_FROM_SETTINGS = ("task_name", "tags", "model", "defense", "probe", "weights", "data", "warnings")


@dataclass(kw_only=True)
class Training:
    """Where a run's weights came from. The defaults are those of a model that is given as it is.

    Attributes:
        started_from: The file of weights, or the checkpoint, that the run opened.
        numerics: The loss scale of float16 training, and the steps that it skipped.
    """

    started_from: str | None = None
    step: int = 0
    recipe: list[TrainingStage] = field(default_factory=list)
    history: History = field(default_factory=dict)
    numerics: dict[str, float | None] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class RunRecord:
    """A run's facts, and the folder that records it.

    Call `require_free_folder` on every rank. Then call `take_folder` before the work and
    `write_results` after it, both on rank 0.

    Attributes:
        test: What the test keeps in the folder, or None if the run only trains.
        detector: Behind its defences.
        network: The module whose weights are the model's own.
        precision: As it was asked for. The results have the one that the detector really ran at.
        model, defense, metric: How the results name them.
        splits: All that the run has read, by name. The test's may be left out.
        variables: Of the environment. The results show their names in place of their values.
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

    def write_results(
        self,
        figures: Figures,
        board: Scoreboard,
        *,
        batch_size: int | None,
        training: Training,
        stopwatch: Stopwatch,
        warnings: Sequence[MartWarning],
    ) -> None:
        """Write `results.json`.

        Args:
            board: That of the test, closed.
            batch_size: The images that shared a pass in the test.
            warnings: The list that is recording the run's warnings.
        """
        facts = RunFacts(
            task_name=self.task_name,
            tags=list(self.tags),
            command=self.command,
            seed=self.seed,
            device=device_name(self.device),
            ranks=world_size(),
            precision=precision_used(self.detector, self.precision),
            numerics={
                **rounding_settings(self.device),
                "eval_batch_size": batch_size,
                **training.numerics,
            },
            model=self.model,
            class_names=list(self.class_names),
            defense=self.defense,
            metric=self.metric,
            weights=WeightsDescription(
                sha256=tensors_sha256(self.network.state_dict()),
                started_from=training.started_from,
                step=training.step,
                recipe=training.recipe,
            ),
            data={name: split.describe() for name, split in self.splits.items()},
            history=training.history,
        )
        results = describe_run(
            facts, figures, board, self.test, stopwatch, self.bootstrap, warnings
        )
        _write_privately(self.path / "results.json", results, self.variables)

    def _compare_versions(self) -> None:
        """Say so if an attack that is tested again has another version in the earlier results."""
        if self.test is None:
            return
        for run in filter(None, (self.path, self.test.earlier)):
            with suppress(UserError):  # it has no results, or none that can be read
                for name, stored in read_results(run).attacks.items():
                    chosen = self.test.attacks.get(name)
                    if stored.threat.version and chosen and chosen.attack.describe().version:
                        note_version_of_standard(stored.threat.version)


def note_version_of_standard(earlier: object) -> None:
    """Warn if the earlier run of a folder or a resume had another version than today's."""
    if earlier != STANDARD_VERSION:
        warn(
            f"The earlier run used version {earlier} of standard, and this one uses version "
            f"{STANDARD_VERSION}. Don't compare their figures."
        )


def _write_privately(path: Path, results: RunResults, variables: Mapping[str, str]) -> None:
    """People mail this file, so it must hold neither their home folder nor `variables`."""
    content = as_plain(results)
    for key in _FROM_SETTINGS:
        content[key] = private(content[key], variables)
    content["command"] = shlex.join(private(shlex.split(results.command), variables))
    for attack in content["attacks"].values():
        for key in ("settings", "threat"):
            attack[key] = private(attack[key], variables)
    for sign in content["false_figures"]:
        sign["reason"] = private(sign["reason"], variables)
    write_json(path, content, indent=2)
