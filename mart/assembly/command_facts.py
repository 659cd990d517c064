"""The settings of a command, as the migration of stored journals wants them."""

from mart.assembly.detector import BuiltDetector
from mart.assembly.job import Config
from mart.assembly.trainer import Hardware
from mart.attacks import UniversalAttack
from mart.datamodules import DetectionDataModule
from mart.evaluation.chosen import ChosenAttack
from mart.storage.checkpoints import tensors_sha256
from mart.storage.migrations.commands import AttackFacts, CommandFacts


def command_facts(
    config: Config,
    attacks: dict[str, ChosenAttack],
    hardware: Hardware,
    data: DetectionDataModule,
    built: BuiltDetector,
) -> CommandFacts:
    """What the migration of a stored journal compares that journal's settings with."""
    return CommandFacts(
        config=config,
        attacks={name: _attack_facts(chosen) for name, chosen in attacks.items()},
        accelerator=hardware.accelerator,
        precision=hardware.precision,
        class_names=built.class_names,
        model_settings=built.settings,
        detections_per_image=built.travelling_settings.get("detections_per_image"),
        annotations_sha256={name: each.annotations.sha256 for name, each in data.datasets.items()},
        ims_per_batch=data.ims_per_batch,
        flip=data.flip,
        weights_sha256=lambda: tensors_sha256(built.network.state_dict()),
    )


def _attack_facts(chosen: ChosenAttack) -> AttackFacts:
    attack, picture_sha256 = chosen.attack, None
    if isinstance(attack, UniversalAttack) and attack.picture is not None:
        picture_sha256 = tensors_sha256({"picture": attack.picture})
    return AttackFacts(
        family=chosen.family,
        settings=chosen.settings,
        is_fitted_on_training_set=chosen.fits_on == "training",
        picture_sha256=picture_sha256,
    )
