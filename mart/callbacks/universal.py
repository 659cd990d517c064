"""Fit the universal attacks on the training split, before the test."""

from dataclasses import dataclass
from pathlib import Path

from pytorch_lightning import Callback, Trainer

from mart.attacks import UniversalAttack
from mart.callbacks.progress import progress_bar
from mart.datamodules import DetectionDataModule
from mart.distributed import from_rank_zero, global_rank
from mart.errors import warn
from mart.files import write_bytes
from mart.models import LitModular


@dataclass(eq=False)
class UniversalFitting(Callback):
    """Runs after `Exports`, which has by then removed any picture fitted under other settings."""

    run_folder: Path
    data: DetectionDataModule
    show_progress: bool

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        for name, attack in pl_module.attacks["test"].items():
            if not isinstance(attack, UniversalAttack):
                continue
            # One rank fits, so that the picture doesn't depend on how many there are.
            if global_rank() == 0:
                path = self.run_folder / "attacks" / name / "picture.png"
                if attack.picture is None and path.is_file():
                    attack.load(path)
                elif attack.picture is None:
                    with trainer.precision_plugin.forward_context():
                        self._fit(name, attack, pl_module)
                write_bytes(path, attack.to_png())
            attack.picture = from_rank_zero(attack.picture)

    def _fit(self, name: str, attack: UniversalAttack, model: LitModular) -> None:
        bar = progress_bar(f"Fitting {name}", attack.steps, "step", shown=self.show_progress)
        with bar, model.stopwatch.during("attack"):
            effort = attack.fit(
                model.detector,
                iter(self.data.training_loader(range(attack.steps))),
                device=model.device,
                seed=model.seed,
                on_step=bar.update,
            )
        if effort.dead_gradients:
            warn(
                f"{name}: the gradient was zero or not finite in {effort.dead_gradients} of "
                f"{attack.steps} fitting steps, so the attack may be too weak."
            )
