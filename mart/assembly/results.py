"""What the command knows of a finished run, for its `results.json`."""

from collections.abc import Sequence

import msgspec

from mart.assembly.recipe import closed_at
from mart.assembly.run import Run
from mart.detectors.verification import precision_used
from mart.errors import MartWarning
from mart.evaluation import summary
from mart.evaluation.splits import AnnotatedSplit
from mart.runtime.devices import rounding_settings
from mart.storage.checkpoints import tensors_sha256
from mart.storage.results import RunResults, TrainingStage, WeightsDescription


def describe_run(run: Run, step: int, warnings: Sequence[MartWarning]) -> RunResults:
    """Call on rank 0."""
    config, model = run.job.config, run.model
    facts = summary.RunFacts(
        task_name=config["task_name"],
        tags=config["tags"],
        command=run.job.command,
        seed=config["seed"],
        device=run.hardware.device_name,
        ranks=run.hardware.ranks.world_size,
        precision=precision_used(run.built.detector, run.hardware.precision),
        numerics={
            **rounding_settings(run.hardware.device),
            "eval_batch_size": model.eval_batch_size,
            "loss_scale": model.figures.get("training/loss_scale"),
            "skipped_steps": model.figures.get("training/skipped_steps"),
        },
        model={"name": run.built.architecture, **run.built.travelling_settings},
        class_names=run.built.class_names,
        defense=config["defense"] or {},
        metric=config["metric"]["_target_"],
        weights=WeightsDescription(
            sha256=tensors_sha256(run.built.network.state_dict()),
            started_from=str(run.start.weights[0]) if run.start.weights else None,
            step=step,
            recipe=msgspec.convert(
                closed_at(step, run.start.progress.recipe or []), list[TrainingStage]
            ),
        ),
        data={name: AnnotatedSplit(each).describe() for name, each in run.data.datasets.items()},
        history=model.history,
    )
    board, bootstrap = model.scoreboards["test"], summary.Bootstrap(**config["bootstrap"])
    return summary.describe_run(
        facts, model.figures, board, model.run_folder, model.stopwatch, bootstrap, warnings
    )
