"""The sides of the speed benchmark. Each runs in its own process, and works only on its turn.

python -m scripts.speed_sides FUNCTION [ARGUMENT ...]
"""

import json
import os
import resource
import sys
import time
import warnings
from typing import Any

if __name__ == "__main__" and sys.argv[1].startswith("mart"):
    from mart.cli.process import tune_process

    tune_process()  # as `python -m mart` does, before torch loads

import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.ops.misc import FrozenBatchNorm2d

DEVICE = torch.device(os.environ.get("BENCH_DEVICE", "cpu"))
BACKBONE = "timm/resnet50.a1_in1k"
LEARNING_RATE = 1e-5  # small, so that the work stays the same from step to step


class Turns:
    """Each call ends a turn: it reports the time since the last one, and waits for the next."""

    def __init__(self) -> None:
        self.since = time.perf_counter()

    def __call__(self, check: float | None = None) -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.since
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else peak
        print(
            "TURN",
            json.dumps({"seconds": seconds, "peak_mib": peak / 2**20, "check": check}),
            flush=True,
        )
        if not sys.stdin.readline():
            os._exit(0)
        self.since = time.perf_counter()


def frames(count: int) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    """1280x960 frames with 30 boxes."""
    torch.manual_seed(0)
    images, targets = [], []
    for _ in range(count):
        corners, sides = torch.rand(30, 2) * torch.tensor([1150, 830]), 20 + torch.rand(30, 2) * 100
        coarse = torch.nn.functional.interpolate(
            torch.rand(1, 3, 30, 40), (960, 1280), mode="bilinear"
        )
        images.append((coarse[0] * 255).round() / 255)
        targets.append(
            {
                "boxes": torch.cat([corners, corners + sides], 1),
                "labels": torch.randint(1, 3, (30,)),
            }
        )
    return images, targets


def our_detector() -> Any:
    from mart.detectors import faster_rcnn

    torch.manual_seed(0)
    return faster_rcnn(num_classes=3, backbone_weights=f"hf:{BACKBONE}").to(DEVICE)


def stock_model() -> Any:
    """As torchvision builds it for an ImageNet backbone: frozen norms, three stages that learn."""
    model = fasterrcnn_resnet50_fpn(num_classes=3, weights_backbone=None)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(child.num_features))
    for name, weight in model.backbone.body.named_parameters():
        weight.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    model.load_state_dict(our_detector().model.state_dict())
    return model.to(DEVICE)


def autocast(precision: str) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16")


def mart_attack(precision: str) -> None:
    from mart.attacks import pgd

    (image,), (target,) = frames(1)
    with autocast(precision):
        pgd(steps=1000).run(our_detector(), image.to(DEVICE), target, on_step=Turns())


def art_attack() -> None:
    from art.estimators.object_detection import PyTorchFasterRCNN

    (image,), (target,) = frames(1)
    kind = "gpu" if DEVICE.type == "cuda" else "cpu"
    estimator = PyTorchFasterRCNN(stock_model(), image.shape, clip_values=(0, 1), device_type=kind)
    truth, turn = [{key: value.numpy() for key, value in target.items()}], Turns()
    while True:
        estimator.loss_gradient(image[None].numpy(), truth)
        turn()


def mart_training(precision: str) -> None:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import LambdaCallback

    from mart.compat import trainer_arguments
    from mart.models import LitModular, Optimization

    optimizer = Optimization(name="sgd", lr=LEARNING_RATE, schedule="constant")
    model, turn = LitModular(our_detector(), optimizer=optimizer, training_window=None), Turns()
    Trainer(
        **trainer_arguments(
            accelerator="gpu" if DEVICE.type == "cuda" else "cpu", precision=precision
        ),
        devices=1,
        max_steps=1000,
        callbacks=[LambdaCallback(on_train_batch_end=lambda *_: turn())],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(model, torch.utils.data.DataLoader([frames(2)] * 1000, batch_size=None))


def plain_training(precision: str) -> None:
    model, (images, targets), turn = stock_model().train(), frames(2), Turns()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    while True:
        moved = [{key: value.to(DEVICE) for key, value in target.items()} for target in targets]
        with autocast(precision):
            loss = sum(model([image.to(DEVICE) for image in images], moved).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        turn()


def detections(images: int, classes: int, objects: int) -> list[tuple[dict, dict]]:
    """100 detections an image: one near each object, and the rest at random."""
    torch.manual_seed(0)
    pairs = []
    for _ in range(images):
        corners, sides = torch.rand(100, 2) * 500, 16 + torch.rand(100, 2) * 130
        boxes, labels = torch.cat([corners, corners + sides], 1), torch.randint(classes, (100,))
        scores = torch.rand(100) + 0.5 * (torch.arange(100) < objects)
        pred = {
            "boxes": boxes + torch.rand(100, 4) * 10 - 5,
            "scores": scores / 1.5,
            "labels": labels,
        }
        pairs.append((pred, {"boxes": boxes[:objects], "labels": labels[:objects]}))
    return pairs


def time_metric(make: Any, shape: tuple[str, ...]) -> None:
    """Time the updates, eight images each, and one compute."""
    pairs, turn = detections(*map(int, shape)), Turns()
    turn()
    while True:
        metric = make()
        for first in range(0, len(pairs), 8):
            metric.update(*map(list, zip(*pairs[first : first + 8], strict=True)))
        turn(float(metric.compute()["map"]))


def mart_map(*shape: str) -> None:
    from mart.metrics import MeanAveragePrecision

    time_metric(MeanAveragePrecision, shape)


def torchmetrics_map(*shape: str) -> None:
    """Each release with its defaults, so without the per-class figures that ours also gives."""
    import torchmetrics

    if hasattr(torchmetrics, "MAP"):
        time_metric(torchmetrics.MAP, shape)
    else:
        kind = torchmetrics.detection.MeanAveragePrecision
        time_metric(lambda: kind(backend="faster_coco_eval"), shape)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]](*sys.argv[2:])
