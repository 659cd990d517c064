"""The loaders of a run's three splits."""

import math
import os
import signal
import threading
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import psutil
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from mart.data import CocoDetection
from mart.distributed import global_rank, world_size
from mart.errors import require_int
from mart.evaluation.batches import TrainingBatches, TrainingImages, collate
from mart.evaluation.splits import AnnotatedSplit
from mart.types import Target

Loader: TypeAlias = DataLoader[tuple[Tensor, Target]]
_MOST_WORKERS = 8


class DetectionDataModule(LightningDataModule):
    """Shards the splits itself, so the Trainer must not add samplers of its own.

    Args:
        datasets: By split: `train`, `val` and `test`, as far as they are used.
        ims_per_batch: The training batch over all ranks.
        num_workers: Processes that read images, on each rank. None: as many as the cores allow,
            up to 8, where memory is pinned for a GPU, and otherwise none.
        flip: Mirror half of the training images.
        eight_bit: Give uint8 images where they are the same picture. `LitModular` turns them
            into floats on its device, so a quarter of the bytes travel.

    Attributes:
        batch_numbers: The training batches still to come, as one long epoch.
        held_out: What was kept out of the training split, as settings for the weights' recipe.
    """

    def __init__(
        self,
        datasets: Mapping[str, CocoDetection],
        *,
        ims_per_batch: int = 2,
        num_workers: int | None = 0,
        flip: bool = True,
        seed: int = 0,
        pin_memory: bool = False,
        eight_bit: bool = False,
    ) -> None:
        super().__init__()
        self.datasets = dict(datasets)
        self.ims_per_batch = require_int("ims_per_batch", ims_per_batch, minimum=1)
        if num_workers is None:
            num_workers = _spare_cores() if pin_memory else 0
        self.num_workers = require_int("num_workers", num_workers, minimum=0)
        self.flip = flip
        self.seed = seed
        self.pin_memory = pin_memory
        self.eight_bit = eight_bit
        self.batch_numbers = range(len(datasets.get("train", ())) // ims_per_batch)
        self.held_out: dict[str, object] = {}

    @property
    def sizes_are_fixed(self) -> bool:
        """Whether the annotations give all pictures of each split one size."""
        sizes = [each.annotations.image_sizes for each in self.datasets.values()]
        return all(each.all() and (each == each[0]).all() for each in sizes)

    def train_dataloader(self) -> Loader:
        return self.training_loader(self.batch_numbers, global_rank(), world_size())

    def val_dataloader(self) -> Loader:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Loader:
        return self._evaluation_loader("test")

    def training_loader(self, numbers: range, rank: int = 0, ranks: int = 1) -> Loader:
        """Load one rank's part of the training batches with these numbers."""
        batches = TrainingBatches(
            images=len(self.datasets["train"]),
            numbers=numbers,
            batch_size=self.ims_per_batch,
            flip=self.flip,
            seed=self.seed,
            rank=rank,
            ranks=ranks,
        )
        return self._loader(TrainingImages(self._images("train")), batches)

    def _evaluation_loader(self, split: str) -> Loader:
        dataset = self._images(split)
        return self._loader(dataset, evaluation_batches(len(dataset), global_rank(), world_size()))

    def _images(self, split: str) -> CocoDetection | AnnotatedSplit:
        dataset = self.datasets[split]
        return AnnotatedSplit(dataset) if self.eight_bit else dataset

    def _loader(self, dataset: Any, batches: Iterable[list[int]] | TrainingBatches) -> Loader:
        return DataLoader(
            dataset,
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_leave_signals_to_the_parent,
            generator=torch.Generator(),  # or starting a loader would draw from the global one
        )


def evaluation_batches(images: int, rank: int, ranks: int) -> list[list[int]]:
    """Give this rank's batches of one index each, so that every image is scored exactly once.

    An empty batch at the end gives all ranks the same number of batches.
    """
    indices = range(rank, math.ceil(images / ranks) * ranks, ranks)
    return [[index] if index < images else [] for index in indices]


def _spare_cores() -> int:
    """Give this rank's share of the cores that the job may use, less one for the rank itself."""
    cores = len(psutil.Process().cpu_affinity()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores - 1, 1), _MOST_WORKERS)


def _leave_signals_to_the_parent(_worker: int) -> None:
    """Let a loader's worker ignore signals, apart from its parent's SIGTERM.

    Schedulers signal every process of a job, and a dead worker would abort the last save.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_when_the_parent_asks, daemon=True).start()
