"""`mart.evaluate`: the whole engine behind one call."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mart.attacks import Attack
from mart.attacks.base import look_for_gradients
from mart.attacks.footprint import require_room
from mart.detectors import as_detector
from mart.detectors.adapter import Adapter
from mart.detectors.adapters.float32 import in_float32
from mart.distributed import is_distributed
from mart.errors import UserError, require_int, warn
from mart.evaluation.chosen import SAVED_IMAGES, ChosenAttack, require_threshold
from mart.evaluation.evaluator import Evaluator
from mart.evaluation.given_attacks import as_tested, choose
from mart.evaluation.given_data import split_for
from mart.evaluation.given_defense import Transform, defended
from mart.evaluation.given_fit_data import training_split_for
from mart.evaluation.guesses.naming import try_guesses
from mart.evaluation.intervals import Bootstrap
from mart.evaluation.own_code import describe_own_code
from mart.evaluation.parts import Parts, with_fitted_wholes
from mart.evaluation.progress import EvaluationProgress
from mart.evaluation.results import Results
from mart.evaluation.run import RunRecord
from mart.evaluation.scoreboard import Scoreboard
from mart.evaluation.splits import AnnotatedSplit, Split
from mart.evaluation.store.folder import RunFolder
from mart.evaluation.store.run_files import holds_a_command
from mart.evaluation.summary import Training, write_results
from mart.evaluation.training_data import FittingData
from mart.metrics import MeanAveragePrecision
from mart.metrics.average_precision import COCO_LIMIT
from mart.metrics.bootstrap import require_resamples
from mart.metrics.diagnosis import DEFAULT_THRESHOLD
from mart.pixels import on_device, require_image
from mart.report.page import write_report
from mart.runtime.console import recorded_warnings, say
from mart.runtime.determinism import repeatable_kernels
from mart.runtime.devices import asked_device, at_precision, placed, precision_on
from mart.runtime.freezing import own_turn, require_own_process
from mart.runtime.memory import explaining_lack_of_memory
from mart.runtime.stopwatch import Stopwatch
from mart.storage.files import locked_folder
from mart.types import Figures


def evaluate(
    model: object,
    data: Any,
    attacks: Mapping[str, Attack] | None = None,
    *,
    fit_data: Any = None,
    threshold: float = DEFAULT_THRESHOLD,
    class_names: Sequence[str | None] | None = None,
    defense: Transform | Sequence[Transform] | None = None,
    device: str | torch.device | None = None,
    precision: int | str = 32,
    batch_size: int | None = None,
    seed: int = 0,
    resamples: int | None = None,
    output_dir: str | Path | None = None,
    recall: bool = True,
) -> Results:
    """Score `data` clean and under each named attack. The model is left as it was.

    Args:
        model: Anything that `as_detector` takes.
        data: Samples `(image, target)` in torchvision's format, as a data set, list, loader or
            generator. docs/python.md lists the other forms that are taken. If the data names its
            classes, they match the detector's by name; otherwise its labels are the detector's.
        attacks: By name, such as `{"standard": mart.attacks.standard(eps=2)}`.
        fit_data: Other pictures in any form of `data`, on which patches and universal attacks are
            fitted. It is read only if an attack needs that.
        threshold: The score from which a detection counts in your application.
        class_names: The names of the model's labels 1, 2, ..., in place of its own.
        defense: A transform of the colours (3, H, W) in front of the model, or several in order.
        device: By default the model's.
        precision: 32, 16 or "bf16". On a CPU, half precision is bf16 where it has instructions for
            that, and float32 elsewhere.
        batch_size: The images that share a pass: by default 1 on a CPU, and up to 8 on a GPU.
        seed: With each image's id, seeds every random draw.
        resamples: Those of the bootstrap behind the intervals, by default 1,000. 0 turns them off.
        output_dir: Write a run folder there, and go on from its journal. Results that it
            already holds are moved to `earlier/` inside it.
        recall: With False, nothing is taken from the journal.
    """
    require_int("seed", seed, minimum=0)
    bootstrap = Bootstrap()
    if resamples is not None:
        require_resamples("resamples", resamples)
        bootstrap.resamples = resamples
    threshold = require_threshold(threshold)
    chosen = choose(attacks, SAVED_IMAGES if output_dir else 0, has_fit_data=fit_data is not None)
    if is_distributed():
        raise UserError("mart.evaluate runs in one process. For several, use the command line.")
    require_own_process()
    with own_turn(), explaining_lack_of_memory(), ExitStack() as stack:
        warnings = stack.enter_context(recorded_warnings())
        stopwatch = Stopwatch()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(repeatable_kernels())

        # A copy, since it may yet be named.
        bare = copy.copy(in_float32(as_detector(model, class_names=class_names)))
        was_unnamed = bare.class_names is None
        device = asked_device(device)
        split, names = split_for(data, bare, device)
        for message in split.warnings:  # from when the data set was built
            warn(message)
        training = None
        if any(each.fits_on == "training" for each in chosen.values()):
            training = training_split_for(fit_data, bare, split, device)
        chosen = as_tested(chosen, threshold, split, training)
        every_attack = with_fitted_wholes(chosen).values()

        detector, defenses = defended(bare, defense)
        if bare.preprocessing_note:
            say(bare.preprocessing_note)
        device = stack.enter_context(placed(detector, device))
        precision = precision_on(device.type, "precision", precision, tell=say)
        _check_first_image(split, chosen, device)
        with at_precision(device, precision):
            if isinstance(split, AnnotatedSplit):
                guessed = was_unnamed and bare.class_names is not None
                try_guesses(bare, split.dataset, order=guessed, device=device)
            else:
                try_guesses(bare, split, order=was_unnamed, device=device)
            images = (on_device(split[index][0], device) for index in range(len(split)))
            look_for_gradients(every_attack, detector, images)
        for attack in every_attack:
            attack.require_suitable(detector)

        path = stack.enter_context(_output_folder(output_dir))
        folder = RunFolder(
            path=path,
            split=split,
            attacks=chosen,
            threshold=threshold,
            recall=recall,
            fitting=None if training is None else FittingData(split=training),
        )
        record = RunRecord(
            path=path,
            test=folder,
            detector=detector,
            network=bare.network,
            class_names=split.class_names,
            device=device,
            precision=precision,
            seed=seed,
            bootstrap=bootstrap,
            command="mart.evaluate",
            model={"name": type(bare.network).__name__},
            defense=defenses,
            metric="mart.metrics.MeanAveragePrecision",
            splits={} if training is None else {"train": training},
            own_code=describe_own_code(detector, chosen),
        )
        record.require_free_folder()
        record.take_folder()

        limit = max(detector.detection_limit or 0, COCO_LIMIT)
        metric = partial(MeanAveragePrecision, class_names=names, max_detections=limit)
        board = Scoreboard("test", chosen, metric, folder.parts, threshold=threshold)
        with at_precision(device, precision):
            figures, shared = _score(detector, folder, board, device, seed, batch_size, stopwatch)
        record.model["detections_per_image"] = board.detection_limit
        write_results(
            record,
            figures,
            board,
            batch_size=shared,
            training=Training(),
            stopwatch=stopwatch,
            warnings=warnings,
        )
        if output_dir is not None:
            write_report(path)
        return Results.load(path)


def _check_first_image(
    split: Split, chosen: Mapping[str, ChosenAttack], device: torch.device
) -> None:
    first, _ = split[0]
    attacks = {name: each.attack for name, each in chosen.items()}
    require_room(attacks, first.shape[-1], first.shape[-2], device, Parts(chosen))
    require_image(on_device(first, device))


def _score(
    detector: Adapter,
    folder: RunFolder,
    board: Scoreboard,
    device: torch.device,
    seed: int,
    batch_size: int | None,
    stopwatch: Stopwatch,
) -> tuple[Figures, int]:
    """Score every image of the folder's split. Give the figures, and the batch size as used."""
    split = folder.split
    attacks = {name: each.attack for name, each in folder.attacks.items()}
    with closing(EvaluationProgress("test", attacks, len(split))) as progress:
        evaluator = Evaluator(
            detector,
            attacks,
            board,
            device=device,
            seed=seed,
            batch_size=batch_size,
            folder=folder,
            stopwatch=stopwatch,
            progress=progress,
        )
        for index in range(len(split)):
            with stopwatch.during("data"):
                image, target = split[index]
            evaluator.process(([image], [target]), more_coming=index + 1 < len(split))
        return evaluator.finish(), evaluator.batch_size


@contextmanager
def _output_folder(output_dir: str | Path | None) -> Iterator[Path]:
    """Give the locked folder, or without an `output_dir` a temporary one."""
    if output_dir is None:
        with tempfile.TemporaryDirectory(prefix="mart-") as temporary:
            yield Path(temporary)
        return
    path = Path(output_dir).expanduser().absolute()
    if holds_a_command(path):
        raise UserError(
            f"output_dir={output_dir} holds a run of the command line, with weights of its "
            "own. Choose another folder."
        )
    with locked_folder(path):
        yield path
