"""The loaders of a run's three splits."""

import os
import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from mart.data import CocoDetection
from mart.datamodules.flips import DrawnImages
from mart.datamodules.samplers import TrainingBatches, evaluation_batches
from mart.distributed import global_rank, world_size
from mart.errors import require_int
from mart.types import Batch, Target


def collate(samples: Sequence[tuple[Tensor, Target]]) -> Batch:
    """Keep images of different sizes in a list."""
    return [image for image, _ in samples], [target for _, target in samples]


class DetectionDataModule(LightningDataModule):
    """Shards the splits itself, so the Trainer must not add samplers of its own.

    Args:
        datasets: By split: `train`, `val` and `test`, as far as they are used.
        ims_per_batch: The training batch over all ranks.
        flip: Mirror half of the training images.

    Attributes:
        batch_numbers: The training batches still to come, as one long epoch.
    """

    def __init__(
        self,
        datasets: Mapping[str, CocoDetection],
        *,
        ims_per_batch: int = 2,
        num_workers: int = 0,
        flip: bool = True,
        seed: int = 0,
        pin_memory: bool = False,
    ) -> None:
        super().__init__()
        self.datasets = dict(datasets)
        self.ims_per_batch = require_int("ims_per_batch", ims_per_batch, minimum=1)
        self.num_workers = require_int("num_workers", num_workers, minimum=0)
        self.flip = flip
        self.seed = seed
        self.pin_memory = pin_memory
        self.batch_numbers = range(len(datasets.get("train", ())) // ims_per_batch)

    def train_dataloader(self) -> DataLoader[Any]:
        return self.training_loader(self.batch_numbers, global_rank(), world_size())

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def training_loader(self, numbers: range, rank: int = 0, ranks: int = 1) -> DataLoader[Any]:
        batches = TrainingBatches(
            images=len(self.datasets["train"]),
            numbers=numbers,
            batch_size=self.ims_per_batch,
            flip=self.flip,
            seed=self.seed,
            rank=rank,
            ranks=ranks,
        )
        return self._loader(DrawnImages(self.datasets["train"]), batches)

    def _evaluation_loader(self, split: str) -> DataLoader[Any]:
        dataset = self.datasets[split]
        return self._loader(dataset, evaluation_batches(len(dataset), global_rank(), world_size()))

    def _loader(self, dataset: Any, batches: Iterable[Any]) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_leave_signals_to_the_parent,
            generator=torch.Generator(),  # or starting a loader would draw from the global one
        )


def _leave_signals_to_the_parent(_worker: int) -> None:
    """Schedulers signal every process of a job, and a dead worker would abort the last save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_when_the_parent_asks, daemon=True).start()
