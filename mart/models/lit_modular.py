"""A detector, its attacks and its metrics as one LightningModule."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from mart.attacks import Attack, TrainingAttack
from mart.boxes import learnable_target
from mart.distributed import from_rank_zero, gather_to_all, global_rank, world_size
from mart.evaluation.evaluator import Evaluator
from mart.evaluation.parts import Parts
from mart.evaluation.progress import EvaluationProgress
from mart.evaluation.scoreboard import ImageResult, Scoreboard
from mart.evaluation.splits import Split
from mart.evaluation.store.folder import RunFolder
from mart.metrics import DetectionMetric, MeanAveragePrecision
from mart.metrics.diagnosis import DEFAULT_THRESHOLD
from mart.metrics.figures import is_logged
from mart.models.divergence import DivergenceGuard
from mart.models.flops import FlopCounts
from mart.models.loss_scale import LossScale
from mart.models.optimizers import Optimization
from mart.pixels import on_device
from mart.runtime.randomness import derive_seed, reseed
from mart.runtime.stopwatch import Stopwatch
from mart.types import CLEAN, Batch, Detections, DetectorOutput, Figures, History, Target

# The figures whose course is kept in `history`, for the charts of the report.
_CHARTED = re.compile(r"training/loss|(training|validation)_metrics/((?!map_per_class)[^/]+/)?map")


class LitModular(LightningModule):
    """Trains a detector, and scores it clean and under each attack.

    Validation and test hand their batches to an `Evaluator`, and give its finished images to
    the callbacks.

    Args:
        detector: A module that follows the `Detector` protocol.
        metric: Makes a new metric, for each stage and attack.
        test_parts: Which of `test_attacks` are parts of one attack, and so are reported as a mean.
        training_window: The steps that each training mAP covers; None for no training mAP.
        threshold: The score from which a detection counts.
        seed: Seeds each training step with its number, and each attack with its image's id.
        eval_batch_size: The images that share a pass in validation and test: by default 1 on a
            CPU, and elsewhere as many as fit, up to 8.

    Attributes:
        figures: The latest value of every figure, under flat keys such as `test_metrics/pgd/map`.
        history: The `[step, value]` pairs of the loss and of each mAP in training and validation.
        attack_step_listeners: Each is called after every gradient of an attack.
        evaluation_progress: The bar of the validation or test that is running, if it has one.
        run_folder: Where the test keeps its journal, images and predictions, if anywhere.
        splits: By stage, all the images that will come, so that attacks can study them first.
    """

    def __init__(
        self,
        detector: nn.Module,
        *,
        optimizer: Optimization | None = None,
        metric: Callable[[], DetectionMetric] = MeanAveragePrecision,
        train_attack: TrainingAttack | None = None,
        val_attacks: Mapping[str, Attack] | None = None,
        test_attacks: Mapping[str, Attack] | None = None,
        test_parts: Parts | None = None,
        training_window: int | None = 100,
        threshold: float = DEFAULT_THRESHOLD,
        seed: int = 0,
        eval_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.detector = detector
        self.optimization = optimizer or Optimization()
        self.train_attack = train_attack
        self.attacks = {"validation": dict(val_attacks or {}), "test": dict(test_attacks or {})}
        self.scoreboards = {
            "training": Scoreboard("training", (), metric),
            "validation": Scoreboard(
                "validation", self.attacks["validation"], metric, threshold=threshold
            ),
            "test": Scoreboard(
                "test", self.attacks["test"], metric, test_parts, threshold=threshold
            ),
        }
        self.training_window = training_window
        self.seed = seed
        self.figures: Figures = {}
        self.history: History = {}
        self.eval_batch_size = eval_batch_size
        self.run_folder: RunFolder | None = None
        self.splits: dict[str, Split] = {}
        self._evaluator: Evaluator | None = None
        self._unscored: list[tuple[Sequence[Detections], list[Target]]] = []
        self._loss_scale: LossScale | None = None
        self.stopwatch = Stopwatch()
        self.attack_step_listeners: list[Callable[[], None]] = []
        self.evaluation_progress: EvaluationProgress | None = None
        self._attack_steps_in_batch = 0
        self._flops = FlopCounts(detector)
        self._guard = DivergenceGuard()
        parts_in_eval = [part for part in detector.modules() if not part.training]
        self._kept_in_eval = parts_in_eval if detector.training else []
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Leave alone the parts that the detector came with in eval mode, such as its norms."""
        super().train(mode)
        for part in self._kept_in_eval:
            part.training = False
        return self

    def forward(self, images: list[Tensor], targets: list[Target] | None = None) -> DetectorOutput:
        return self._pass(images, targets, detect=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization(self.detector)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _index: int) -> Batch:
        # Targets stay on the host: sifting them on a GPU would make each step wait for it.
        images, targets = batch
        return [on_device(image, device) for image in images], targets

    def on_train_start(self) -> None:
        steps = self.trainer.max_steps
        self._total_steps = steps if steps > 0 else self.trainer.estimated_stepping_batches
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None:
            skipped = self.figures.get("training/skipped_steps", 0)
            self._loss_scale = LossScale(scaler, self.device, skipped)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        step, part = self.global_step, batch_idx % self.trainer.accumulate_grad_batches
        reseed(derive_seed(self.seed, step, part, global_rank()), self.device)
        rate = self.optimization.rate_at(step, self._total_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate

        self._attack_steps_in_batch = 0
        if self.train_attack is not None:
            with self.stopwatch.during("attack"):
                images = self.train_attack(
                    self.detector, images, targets, seed=self.seed, step=step, on_step=self._stepped
                )
        output = self._pass(images, targets, detect=self.training_window is not None)
        if self.training_window is not None:
            self._unscored.append((output.detections, targets))
        loss = torch.stack([term.float() for term in output.losses.values()]).sum()
        self._guard.observe(loss)
        if part + 1 == self.trainer.accumulate_grad_batches:
            self._report_training(step + 1, {"loss": loss, **output.losses}, rate)
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._loss_scale is not None:
            self._loss_scale.observe()

    def validation_step(self, batch: Batch, batch_idx: int) -> list[ImageResult]:
        return self._evaluate("validation", batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> list[ImageResult]:
        return self._evaluate("test", batch, batch_idx)

    def on_validation_start(self) -> None:
        self._evaluator = None  # that of a pass that was cut short
        self.share_buffers()

    def on_test_start(self) -> None:
        self._evaluator = None

    def on_validation_epoch_end(self) -> None:
        self._finish("validation")

    def on_test_epoch_end(self) -> None:
        self._finish("test")

    def on_train_end(self) -> None:
        self.share_buffers()
        if self._loss_scale is not None:
            self.figures |= self._loss_scale.read()

    def training_metric(self) -> DetectionMetric:
        """Bring the training's metric up to date, which waits for the device, and give it."""
        metric = self.scoreboards["training"].metrics[CLEAN]
        with self.stopwatch.during("metrics"), torch.no_grad():
            for detections, targets in self._unscored:
                if detections:
                    metric.update(detections, targets)
                    metric.compact()
        self._unscored = []
        return metric

    def share_buffers(self) -> None:
        """Give all ranks the first one's running statistics, which are the ones that are saved."""
        if world_size() > 1:
            buffers = list(self.detector.buffers())
            for own, first in zip(buffers, from_rank_zero(buffers), strict=True):
                own.copy_(first)

    def flops_per_batch(self, batch: Batch) -> float:
        """The FLOPs of the step just taken on `batch`, with its attack steps."""
        images, targets = batch
        if not images:
            return 0
        if self.trainer.training:
            work = "train" if self.training_window is None else "train_and_detect"
            flops = self._flops.of(work, images, targets)
        else:
            passes = 1 + len(self.attacks["test" if self.trainer.testing else "validation"])
            pairs = zip(images, targets, strict=True)
            flops = passes * sum(self._flops.of("detect", [i], [t]) for i, t in pairs)
        if self._attack_steps_in_batch:
            one_step = self._flops.of("attack_step", images[:1], targets[:1])
            flops += self._attack_steps_in_batch * one_step
        return flops

    def _pass(
        self, images: list[Tensor], targets: list[Target] | None, *, detect: bool
    ) -> DetectorOutput:
        if targets is not None:
            targets = [learnable_target(t, image) for image, t in zip(images, targets, strict=True)]
        return self.detector(images, targets, detect=detect)

    def _evaluate(self, stage: str, batch: Batch, index: int) -> list[ImageResult]:
        self._attack_steps_in_batch = 0
        evaluator, trainer = self._evaluator_of(stage), self.trainer
        more_coming = False
        # Where images share passes, some may wait for those of the next batch.
        if evaluator.batch_size > 1 and not trainer.sanity_checking:
            batches = trainer.num_test_batches if stage == "test" else trainer.num_val_batches
            more_coming = index + 1 < sum(batches)
        return evaluator.process(batch, more_coming=more_coming)

    def _evaluator_of(self, stage: str) -> Evaluator:
        """It is made on first use, since only a step runs under the trainer's autocast."""
        if self._evaluator is None:
            self._evaluator = Evaluator(
                self.detector,
                self.attacks[stage],
                self.scoreboards[stage],
                device=self.device,
                seed=self.seed,
                batch_size=self.eval_batch_size,
                split=self.splits.get(stage),
                folder=self.run_folder if stage == "test" else None,
                stopwatch=self.stopwatch,
                progress=self.evaluation_progress,
                on_step=self._stepped,
            )
        return self._evaluator

    def _finish(self, stage: str) -> None:
        with self.trainer.precision_plugin.forward_context():
            evaluator = self._evaluator_of(stage)
            figures = evaluator.finish()
        self._evaluator, self.eval_batch_size = None, evaluator.batch_size
        if not self.trainer.sanity_checking:
            self._publish(figures, self.global_step)

    def _stepped(self) -> None:
        self._attack_steps_in_batch += 1
        for listener in self.attack_step_listeners:
            listener()

    def _report_training(self, step: int, losses: dict[str, Tensor], rate: float) -> None:
        def is_due(every: int | None) -> bool:
            return bool(every and (step % every == 0 or step == self._total_steps))

        logs, scores = is_due(self.trainer.log_every_n_steps), is_due(self.training_window)
        if logs or scores or self.device.type == "cpu":  # a GPU would have to be waited for
            self._guard.check(self.detector, step)
            self.training_metric()
        if logs:
            values = torch.stack([loss.detach().float() for loss in losses.values()])
            means = torch.stack(gather_to_all(values)).mean(dim=0).tolist()
            named = {**dict(zip(losses, means, strict=True)), "lr": rate}
            figures = {f"training/{name}": value for name, value in named.items()}
            if self._loss_scale is not None:
                figures |= self._loss_scale.read()
            self._publish(figures, step)
        if scores:
            with self.stopwatch.during("metrics"):
                figures = self.scoreboards["training"].close()
            self._publish(figures, step)

    def _publish(self, figures: Figures, step: int) -> None:
        self.figures |= figures
        defined = {key: value for key, value in figures.items() if not math.isnan(value)}
        for key in filter(_CHARTED.fullmatch, defined):
            self.history.setdefault(key, []).append([step, defined[key]])
        logged = {key: value for key, value in defined.items() if is_logged(key)}
        # `Trainer.test` returns only what it logged itself. In training it would log a step late.
        if not self.trainer.testing:
            for logger in self.trainer.loggers:
                logger.log_metrics(logged, step=step)
        self.log_dict(logged, logger=self.trainer.testing, batch_size=1)
