"""All the parts of one run, built and checked before any long work."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from pytorch_lightning import Callback

from mart.assembly.attacks import build_attacks, build_training_attack
from mart.assembly.data import build_data
from mart.assembly.detector import BuiltDetector, build_detector
from mart.assembly.job import Job
from mart.assembly.objects import create
from mart.assembly.old_settings import old_settings
from mart.assembly.recipe import training_settings
from mart.assembly.resuming import settle_record
from mart.assembly.start import Start, find_start
from mart.assembly.trainer import Hardware, batches_per_step, plan_steps
from mart.attacks.footprint import LARGE_PICTURE, require_room
from mart.callbacks.checkpoints import CheckpointWriter
from mart.callbacks.progress import Progress
from mart.callbacks.schedule import Schedule
from mart.callbacks.signals import Signals
from mart.callbacks.time_budget import DataWaits, StepStarts
from mart.data import CocoDetection
from mart.datamodules import DetectionDataModule
from mart.detectors.verification import ordinary_picture, verify
from mart.evaluation.chosen import ChosenAttack
from mart.evaluation.fitting import FittingData
from mart.evaluation.splits import AnnotatedSplit
from mart.evaluation.store.folder import RunFolder
from mart.metrics import DetectionMetric
from mart.metrics.average_precision import COCO_LIMIT
from mart.models import LitModular
from mart.runtime.isolation import derive_seed, seeded
from mart.runtime.memory import keep_freed_memory
from mart.storage.checkpoints import Checkpoint
from mart.storage.privacy import private

_MOST_IMAGES_IN_A_TRAINING_MAP = 5000


@dataclass(kw_only=True)
class Run:
    job: Job
    folder: Path
    hardware: Hardware
    start: Start
    data: DetectionDataModule
    built: BuiltDetector
    attacks: dict[str, ChosenAttack]
    schedule: Schedule
    model: LitModular


def assemble_run(job: Job, folder: Path, hardware: Hardware) -> Run:
    config, fit = job.config, job.config["fit"]
    attacks = build_attacks("attack", config) if config["test"] else {}
    val_attacks = build_attacks("val_attack", config) if fit else {}
    train_attack = build_training_attack(config) if fit else None
    start = find_start(job, folder)
    optimizer = create("model.optimizer", config["model"]["optimizer"]) if fit else None
    data = build_data(
        config,
        fits_attack=any(each.fits_on == "training" for each in attacks.values()),
        weights=start.weights[1] if start.weights else None,
    )
    _make_room(data, {"val": val_attacks, "test": attacks}, hardware)

    first = data.datasets["train" if fit else "test"]
    with seeded(derive_seed(config["seed"], "weights"), torch.device("cpu")):
        built = build_detector(
            config,
            first,
            start.weights,
            job.overridden,
            resumes=start.resumes,
            device=hardware.device,
            most_objects=max(each.annotations.most_objects() for each in data.datasets.values()),
        )
    for dataset in data.datasets.values():
        dataset.use_class_names(built.class_names)

    for each in (*attacks.values(), *val_attacks.values()):
        each.attack.require_suitable(built.detector)
    if train_attack is not None:
        train_attack.attack.require_suitable(built.detector)

    schedule, window = Schedule(max_steps=0, validate_every=None), None
    if fit:
        verify(built.detector, ordinary_picture(first))
        for split, chosen in (("val", val_attacks), ("test", attacks)):
            _rehearse(chosen, built.detector, data.datasets.get(split))
        per_step = batches_per_step(config["trainer"])
        batches = math.ceil(len(first) / data.ims_per_batch)
        schedule = plan_steps(config["trainer"], batches, validates="val" in data.datasets)
        data.batch_numbers = range(
            start.progress.global_step * per_step, schedule.max_steps * per_step
        )
        if config["model"].get("training_metrics", True):
            images = min(len(first), _MOST_IMAGES_IN_A_TRAINING_MAP)
            window = math.ceil(images / data.ims_per_batch / per_step)

    # Every stage has the same per-class keys: those of all the splits in use.
    class_names = {
        label: category.name
        for dataset in data.datasets.values()
        for label, category in dataset.categories_by_label.items()
    }
    model = LitModular(
        built.detector,
        optimizer=optimizer,
        metric=partial(_metric, config, _one_label_a_name(class_names), built),
        train_attack=train_attack,
        val_attacks={name: each.attack for name, each in val_attacks.items()},
        test_attacks={name: each.attack for name, each in attacks.items()},
        training_window=window,
        seed=config["seed"],
        eval_batch_size=config["datamodule"]["eval_batch_size"],
    )
    model.figures, model.history = start.progress.figures, start.progress.history
    run = Run(
        job=job,
        folder=folder,
        hardware=hardware,
        start=start,
        data=data,
        built=built,
        attacks=attacks,
        schedule=schedule,
        model=model,
    )
    _settle_record(run)
    if "val" in data.datasets:
        model.splits["validation"] = AnnotatedSplit(data.datasets["val"])
    if "test" in data.datasets:
        model.run_folder = _run_folder(run)
    return run


def _make_room(
    data: DetectionDataModule, attacks: dict[str, dict[str, ChosenAttack]], hardware: Hardware
) -> None:
    for split, dataset in data.datasets.items():
        sizes = dataset.annotations.image_sizes.tolist()
        width, height = max(sizes, key=math.prod, default=(0, 0))
        chosen = {name: each.attack for name, each in attacks.get(split, {}).items()}
        require_room(chosen, width, height, hardware.device)
        if width * height >= LARGE_PICTURE:
            keep_freed_memory(False)


def _settle_record(run: Run) -> None:
    settings = training_settings(run.job.config, run.built.travelling_settings)
    for split in run.data.datasets.keys() - {"test"}:
        sha256 = run.data.datasets[split].annotations.sha256
        settings[f"datamodule.{split}_dataset.sha256"] = sha256
    settings |= run.data.held_out
    fits_attack = any(each.fits_on == "training" for each in run.attacks.values())
    settle_record(run.job, run.start, settings, run.schedule.max_steps, fits_attack=fits_attack)


def _run_folder(run: Run) -> RunFolder:
    fitting = None
    if "train" in run.data.datasets:
        shows_progress = run.job.config["trainer"].get("enable_progress_bar", True)
        fitting = FittingData(*run.data.for_fitting(), shows_progress)
    return RunFolder(
        path=run.folder,
        split=AnnotatedSplit(run.data.datasets["test"]),
        attacks=run.attacks,
        earlier=run.start.earlier_run,
        fitting=fitting,
        recall=run.job.config["recall"],
        old_settings=old_settings(run),
    )


def _rehearse(attacks: dict[str, ChosenAttack], detector: Any, data: CocoDetection | None) -> None:
    """An attack that can't run must say so before hours of training, not after."""
    for each in {each.family: each for each in attacks.values()}.values():
        if data is not None:
            each.attack.dry_run(detector, *data[0])


def _one_label_a_name(class_names: dict[int, str]) -> dict[int, str]:
    """A class that neither the detector nor a box has may get another label in each split."""
    labels = {name: label for label, name in sorted(class_names.items(), reverse=True)}
    return {label: name for name, label in sorted(labels.items(), key=lambda item: item[1])}


def _metric(config: dict[str, Any], names: dict[int, str], built: BuiltDetector) -> DetectionMetric:
    own = built.detector.detection_limit or built.settings.get("detections_per_image")
    limit = max(own or 0, COCO_LIMIT)
    return create("metric", config["metric"], class_names=names, max_detections=limit)


def assemble_callbacks(run: Run, signals: Signals) -> list[Callback]:
    """The user's callbacks, among those that every run has. The order matters."""
    config, progress = run.job.config, run.start.progress
    run.built.describe_in(progress)
    _make_private(progress, run.job)
    chooser = next((f"{name}/" for name in run.model.attacks["validation"]), "")
    writer = CheckpointWriter(
        folder=run.folder / "checkpoints",
        checkpoint=progress,
        network=run.built.network,
        schedule=run.schedule,
        signals=signals,
        monitor=f"validation_metrics/{chooser}map",
        every_seconds=60 * config["checkpoint_every_minutes"],
    )
    shows_progress = config["trainer"].get("enable_progress_bar", True)
    chosen = [
        create(f"callbacks.{name}", settings)
        for name, settings in (config["callbacks"] or {}).items()
        if settings is not None
    ]
    bars = [Progress()] if shows_progress else []
    return [StepStarts(), signals, run.schedule, *bars, writer, *chosen, DataWaits()]


def _make_private(checkpoint: Checkpoint, job: Job) -> None:
    """People mail checkpoints. `settle_record` has seen to the origin and the recipe."""
    stored = OmegaConf.to_container(OmegaConf.create(job.hydra_files["config.yaml"]))
    checkpoint.config = OmegaConf.to_yaml(private(stored, job.variables))
    checkpoint.model_settings = private(checkpoint.model_settings, job.variables)
    checkpoint.blueprint = private(checkpoint.blueprint, {})
