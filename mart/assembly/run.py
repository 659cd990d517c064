"""All the parts of one run, built and checked before any long work."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from mart.assembly.attacks import aim_attacks, build_attacks, build_training_attack
from mart.assembly.command_facts import command_facts
from mart.assembly.data import build_data
from mart.assembly.detector import BuiltDetector, build_detector
from mart.assembly.hardening_optimizer import settle_optimizer
from mart.assembly.job import Config, Job
from mart.assembly.objects import builders_in, create
from mart.assembly.recipe import training_settings
from mart.assembly.repeating import repeat_commands
from mart.assembly.resuming import settle_record
from mart.assembly.start import Start, find_start
from mart.assembly.trainer import Hardware, batches_per_step, plan_steps
from mart.attacks.aim import Aim
from mart.attacks.base import look_for_gradients
from mart.attacks.footprint import LARGE_PICTURE, require_room
from mart.callbacks.schedule import Schedule
from mart.data import CocoDetection
from mart.datamodules import DetectionDataModule
from mart.detectors.adapter import Adapter
from mart.detectors.verification import ordinary_picture, verify
from mart.evaluation.chosen import ChosenAttack, with_own_controls
from mart.evaluation.intervals import Bootstrap
from mart.evaluation.own_code import describe_own_code
from mart.evaluation.parts import Parts, in_parts, with_fitted_wholes
from mart.evaluation.run import RunRecord
from mart.evaluation.splits import AnnotatedSplit
from mart.evaluation.store.folder import RunFolder
from mart.evaluation.training_data import FittingData
from mart.metrics import DetectionMetric
from mart.metrics.average_precision import COCO_LIMIT
from mart.models import LitModular
from mart.pixels import on_device
from mart.runtime.memory import keep_freed_memory
from mart.runtime.randomness import derive_seed, seeded
from mart.storage.checkpoints import Settings
from mart.storage.results import BackboneWeights, OwnCode

_MOST_IMAGES_IN_A_TRAINING_MAP = 5000


@dataclass(kw_only=True)
class Run:
    """The parts of one run of the command. `record` has its folder."""

    job: Job
    hardware: Hardware
    start: Start
    data: DetectionDataModule
    built: BuiltDetector
    schedule: Schedule
    model: LitModular
    record: RunRecord


def assemble_run(job: Job, folder: Path, hardware: Hardware) -> Run:
    """Build every part, the cheap ones first, so that a mistake in the config shows at once."""
    config, fit = job.config, job.config["fit"]
    attacks = build_attacks("attack", config) if config["test"] else {}
    val_attacks = build_attacks("val_attack", config) if fit else {}
    train_attacks = build_attacks("train_attack", config) if fit else {}
    train_attack = build_training_attack(config, train_attacks)
    start = find_start(job, folder)
    optimizer = None
    if fit:
        settle_optimizer(job, start)
        optimizer = create("model.optimizer", config["model"]["optimizer"])
    fits_attack = any(each.fits_on == "training" for each in attacks.values())
    data = build_data(
        config,
        fits_attack=fits_attack,
        weights=start.weights[1] if start.weights else None,
    )
    _make_room(data, {"val": val_attacks, "test": in_parts(attacks)}, hardware)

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

    splits = {name: AnnotatedSplit(dataset) for name, dataset in data.datasets.items()}
    aim = Aim(config["threshold"], tuple(built.class_names))
    attacks = in_parts(with_own_controls(aim_attacks("attack", attacks, aim, splits)))
    val_attacks = aim_attacks("val_attack", val_attacks, aim, splits)
    while_training = [each.attack for each in val_attacks.values()]
    if train_attack is not None:
        (aimed,) = aim_attacks("train_attack", train_attacks, aim, splits).values()
        train_attack.attack = aimed.attack
        while_training.append(aimed.attack)

    every_attack = [*with_fitted_wholes(attacks).values(), *while_training]
    # An untrained detector may find nothing in the whole training set.
    tried = range(1 if fit else len(first))
    device = built.detector.device_for_pictures(hardware.device)
    images = (on_device(first[index][0], device) for index in tried)
    look_for_gradients(every_attack, built.detector, images)
    for attack in every_attack:
        attack.require_suitable(built.detector)

    schedule = Schedule(max_steps=0, validate_every=None)
    if fit:
        verify(built.detector, ordinary_picture(first))
        _dry_run(val_attacks, built.detector, data.datasets.get("val"))
        _dry_run(attacks, built.detector, data.datasets.get("test"))
        schedule = _plan_training(config, data, start.progress.global_step)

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
        test_parts=Parts(attacks),
        training_window=_training_window(config, data) if fit else None,
        threshold=config["threshold"],
        seed=config["seed"],
        eval_batch_size=config["datamodule"]["eval_batch_size"],
    )
    model.figures, model.history = start.progress.figures, start.progress.history

    settings = _stage_settings(config, built, data)
    if any(attack.needs.threshold for attack in while_training):
        settings["threshold"] = config["threshold"]
    settle_record(job, start, settings, schedule.max_steps, fits_attack=fits_attack)

    if "val" in splits:
        model.splits["validation"] = splits["val"]
    if "test" in splits:
        model.run_folder = RunFolder(
            path=folder,
            split=splits["test"],
            attacks=attacks,
            threshold=config["threshold"],
            earlier=start.earlier_run,
            fitting=_fitting_data(config, data),
            recall=config["recall"],
            command=command_facts(config, attacks, hardware, data, built),
        )
    record = RunRecord(
        path=folder,
        test=model.run_folder,
        detector=built.detector,
        network=built.network,
        class_names=built.class_names,
        device=hardware.device,
        precision=hardware.precision,
        seed=config["seed"],
        bootstrap=Bootstrap(**config["bootstrap"]),
        command=job.command,
        model={"name": built.architecture, **built.travelling_settings},
        defense=config["defense"] or {},
        metric=config["metric"]["_target_"],
        task_name=config["task_name"],
        tags=config["tags"],
        splits=splits,
        variables=job.variables,
        own_code=_own_code(config, built, attacks, train_attacks),
        backbone=BackboneWeights(**built.backbone) if built.backbone else None,
        repeat=repeat_commands(job, start, built, settings),
    )
    return Run(
        job=job,
        hardware=hardware,
        start=start,
        data=data,
        built=built,
        schedule=schedule,
        model=model,
        record=record,
    )


def _own_code(
    config: Config,
    built: BuiltDetector,
    attacks: dict[str, ChosenAttack],
    train_attacks: dict[str, ChosenAttack],
) -> dict[str, OwnCode]:
    """A function of the user's counts even if it only puts mart's or a library's parts together."""
    others = {"detector": builders_in(built.settings), "defense": builders_in(config["defense"])}
    for chosen in attacks.values():
        others[f"attack/{chosen.family}"] = builders_in(chosen.settings)
    for chosen in train_attacks.values():
        others["train_attack"] = [chosen.attack, *builders_in(chosen.settings)]
    return describe_own_code(built.detector, attacks, others)


def _make_room(
    data: DetectionDataModule, attacks: dict[str, dict[str, ChosenAttack]], hardware: Hardware
) -> None:
    """Refuse a split whose largest picture can't be attacked in the memory that there is."""
    for split, dataset in data.datasets.items():
        sizes = dataset.annotations.image_sizes.tolist()
        width, height = max(sizes, key=math.prod, default=(0, 0))
        chosen = attacks.get(split, {})
        by_name = {name: each.attack for name, each in chosen.items()}
        require_room(by_name, width, height, hardware.device, Parts(chosen))
        if width * height >= LARGE_PICTURE:
            keep_freed_memory(False)


def _dry_run(
    attacks: dict[str, ChosenAttack], detector: Adapter, data: CocoDetection | None
) -> None:
    """An attack that can't run must say so before hours of training, not after."""
    if data is None:
        return
    one_of_each_family = {each.family: each.attack for each in attacks.values()}
    for attack in (*one_of_each_family.values(), *Parts(attacks).fitted_wholes.values()):
        attack.dry_run(detector, *data[0])


def _plan_training(config: Config, data: DetectionDataModule, first_step: int) -> Schedule:
    """Give the schedule, and tell `data` which of the training's batches are still to come."""
    batches = math.ceil(len(data.datasets["train"]) / data.ims_per_batch)
    per_step = batches_per_step(config["trainer"])
    schedule = plan_steps(config["trainer"], batches, validates="val" in data.datasets)
    data.batch_numbers = range(first_step * per_step, schedule.max_steps * per_step)
    return schedule


def _training_window(config: Config, data: DetectionDataModule) -> int | None:
    """The steps that each training mAP covers: one pass over the split, unless that is large."""
    if not config["model"].get("training_metrics", True):
        return None
    images = min(len(data.datasets["train"]), _MOST_IMAGES_IN_A_TRAINING_MAP)
    return math.ceil(images / data.ims_per_batch / batches_per_step(config["trainer"]))


def _stage_settings(config: Config, built: BuiltDetector, data: DetectionDataModule) -> Settings:
    """What the recipe records of this run's training."""
    settings = training_settings(config, built.travelling_settings)
    for split in data.datasets.keys() - {"test"}:
        settings[f"datamodule.{split}_dataset.sha256"] = data.datasets[split].annotations.sha256
    return settings | data.held_out


def _fitting_data(config: Config, data: DetectionDataModule) -> FittingData | None:
    if "train" not in data.datasets:
        return None
    return FittingData(
        split=AnnotatedSplit(data.datasets["train"]),
        ims_per_batch=data.ims_per_batch,
        flip=data.flip,
        loader=lambda numbers: iter(data.training_loader(numbers)),
        shows_progress=config["trainer"].get("enable_progress_bar", True),
    )


def _one_label_a_name(class_names: dict[int, str]) -> dict[int, str]:
    """A class that neither the detector nor a box has may get another label in each split."""
    labels = {name: label for label, name in sorted(class_names.items(), reverse=True)}
    return {label: name for name, label in sorted(labels.items(), key=lambda item: item[1])}


def _metric(config: Config, names: dict[int, str], built: BuiltDetector) -> DetectionMetric:
    own = built.detector.detection_limit or built.settings.get("detections_per_image")
    limit = max(own or 0, COCO_LIMIT)
    return create("metric", config["metric"], class_names=names, max_detections=limit)
