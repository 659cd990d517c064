"""Attack and training steps, ours and the peers'. Each side calls `turn` after every step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mart import attacks, detectors
from mart.attacks.search.batching import Batcher
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.runtime.devices import at_precision
from mart.types import Batch

Turn = Callable[[], object]
STEPS = 1000  # more than any benchmark asks for
LEARNING_RATE = 1e-5  # small, so that the work stays the same from step to step


@dataclass
class Work:
    """Faster R-CNN ResNet-50 on 1280x960 frames, or if `tiny` the small one on 64x48."""

    device: str
    precision: str = "32"
    batch_size: int = 1
    backbone_weights: str | None = None
    tiny: bool = False

    def detector(self) -> FasterRCNNDetector:
        torch.manual_seed(0)
        if self.tiny:
            built = detectors.small_faster_rcnn(num_classes=3, min_size=48, max_size=64)
        else:
            built = detectors.faster_rcnn(num_classes=3, backbone_weights=self.backbone_weights)
        return built.to(self.device)

    def frames(self) -> Batch:
        """Smooth pictures with 30 boxes each, on the host."""
        torch.manual_seed(0)
        images, targets, scale = [], [], 20 if self.tiny else 1
        for _ in range(self.batch_size):
            corners = torch.rand(30, 2) * torch.tensor([1150, 830])
            boxes = torch.cat([corners, corners + 20 + torch.rand(30, 2) * 100], dim=1) / scale
            size = 960 // scale, 1280 // scale
            (smooth,) = F.interpolate(torch.rand(1, 3, 30, 40), size, mode="bilinear")
            images.append((smooth * 255).round() / 255)
            targets.append({"boxes": boxes, "labels": torch.randint(1, 3, (30,))})
        return images, targets

    def autocast(self) -> AbstractContextManager[object]:
        return at_precision(torch.device(self.device), self.precision)

    def moved(self, targets: list[Any]) -> list[dict[str, Tensor]]:
        return [{key: value.to(self.device) for key, value in each.items()} for each in targets]


def as_stock(detector: FasterRCNNDetector) -> torch.nn.Module:
    """Its model as torchvision builds it: frozen norms, and weights in the usual memory format."""
    return detector.model.to(memory_format=torch.contiguous_format)


def mart_attack(work: Work, turn: Turn) -> None:
    detector, attack, taken = work.detector(), attacks.pgd(steps=STEPS), 0

    def stepped() -> None:
        nonlocal taken
        # Counted, because the batcher takes fewer images at once if they don't fit.
        taken += 1
        if taken % work.batch_size == 0:
            turn()

    searches = [
        attack.begin(detector, image.to(work.device), target, on_step=stepped)
        for image, target in zip(*work.frames(), strict=True)
    ]
    with work.autocast():
        Batcher(detector, torch.device(work.device), work.batch_size).run(searches)


def art_attack(work: Work, turn: Turn) -> None:
    """Always in float32."""
    from art.estimators.object_detection import PyTorchFasterRCNN

    (images, targets), kind = work.frames(), "gpu" if work.device == "cuda" else "cpu"
    model, pixels = as_stock(work.detector()), torch.stack(images).numpy()
    estimator = PyTorchFasterRCNN(model, images[0].shape, clip_values=(0, 1), device_type=kind)
    truth = [{key: value.numpy() for key, value in target.items()} for target in targets]
    for _ in range(STEPS):
        estimator.loss_gradient(pixels, truth)
        turn()


def plain_attack(work: Work, turn: Turn) -> None:
    model, (images, targets) = as_stock(work.detector()).train(), work.frames()
    clean, targets = torch.stack(images).to(work.device), work.moved(targets)
    change = torch.zeros_like(clean)
    for _ in range(STEPS):
        with work.autocast():
            loss = sum(model(list(clean + change.requires_grad_()), targets).values())
        (gradient,) = torch.autograd.grad(loss, change)
        change = (change.detach() + gradient.sign() / 255).clamp(-8 / 255, 8 / 255)
        change = change.clamp(-clean, 1 - clean)
        turn()


def mart_training(work: Work, turn: Turn) -> None:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import LambdaCallback

    from mart.models import LitModular, Optimization
    from mart.runtime.compat import trainer_arguments

    optimizer = Optimization(name="sgd", lr=LEARNING_RATE, schedule="constant")
    model = LitModular(work.detector(), optimizer=optimizer, training_window=None)
    accelerator = "gpu" if work.device == "cuda" else "cpu"
    Trainer(
        **trainer_arguments(accelerator=accelerator, precision=work.precision),
        devices=1,
        max_steps=STEPS,
        callbacks=[LambdaCallback(on_train_batch_end=lambda *_: turn())],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, torch.utils.data.DataLoader([work.frames()] * STEPS, batch_size=None))


def plain_training(work: Work, turn: Turn) -> None:
    model, (images, targets) = as_stock(work.detector()).train(), work.frames()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(work.device, enabled=work.precision == "16")
    for _ in range(STEPS):
        with work.autocast():
            losses = model([image.to(work.device) for image in images], work.moved(targets))
        optimizer.zero_grad()
        scaler.scale(sum(losses.values())).backward()
        scaler.step(optimizer)
        scaler.update()
        turn()
