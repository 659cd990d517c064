"""Throughput, device utilisation and the time that is left."""

import time
from collections import deque
from typing import NamedTuple

import torch
from pytorch_lightning import Trainer

from mart.callbacks.monitor import Monitor
from mart.distributed import gather_to_all, global_rank, world_size
from mart.errors import require_choice, require_int, require_number
from mart.models import LitModular
from mart.types import Batch, Figures

_SECONDS_PER = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}

# The makers' dense peaks in TFLOP/s, by the exact name that CUDA reports: a card with a similar
# name may be far smaller.
_H100_SXM = {"fp32": 67, "tf32": 494.5, "fp16": 989.5, "bf16": 989.5}
_A100 = {"fp32": 19.5, "tf32": 156, "fp16": 312, "bf16": 312}
_V100_SXM, _V100_PCIE = {"fp32": 15.7, "fp16": 125}, {"fp32": 14.0, "fp16": 112}
_TERAFLOPS: dict[str, dict[str, float]] = {
    "NVIDIA H100 80GB HBM3": _H100_SXM,
    "NVIDIA H200": _H100_SXM,
    "NVIDIA H100 PCIe": {"fp32": 51, "tf32": 378, "fp16": 756.5, "bf16": 756.5},
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA A10": {"fp32": 31.2, "tf32": 62.5, "fp16": 125, "bf16": 125},
    "Tesla V100-SXM2-16GB": _V100_SXM,
    "Tesla V100-SXM2-32GB": _V100_SXM,
    "Tesla V100-PCIE-16GB": _V100_PCIE,
    "Tesla V100-PCIE-32GB": _V100_PCIE,
    "Tesla T4": {"fp32": 8.1, "fp16": 65},
}


class _Work(NamedTuple):
    """What one rank did in one batch, or in several."""

    seconds: float
    batches: float
    samples: float
    attack_steps: float
    flops: float


class SpeedMonitor(Monitor):
    """Logs `throughput/` and `time/` over the last `window_size` batches, from the second on.

    Args:
        peak_flops_per_device: For `mfu`, the model FLOPs utilisation. By default it comes from a
            table of devices, and for any other device `mfu` is left out.
        count_flops: Ask the model's `flops_per_batch`, which costs a step for each new shape.
        time_unit: Of the `time/` keys: `seconds`, `minutes`, `hours` or `days`.

    Attributes:
        throughput: The last value that it has logged under each `throughput/` key.
    """

    def __init__(
        self,
        *,
        enabled: bool = True,
        window_size: int = 100,
        peak_flops_per_device: float | None = None,
        count_flops: bool = True,
        time_unit: str = "hours",
    ) -> None:
        super().__init__(enabled=enabled)
        self.window_size = require_int("window_size", window_size, minimum=1)
        if peak_flops_per_device is not None:
            require_number("peak_flops_per_device", peak_flops_per_device)
        self.peak = peak_flops_per_device
        self.count_flops = count_flops
        self._unit = _SECONDS_PER[require_choice("time_unit", time_unit, _SECONDS_PER)]
        self.throughput: Figures = {}
        self._windows: dict[str, deque[_Work]] = {}
        self._seconds = {"train": 0.0, "val": 0.0, "test": 0.0}
        self._batches = dict.fromkeys(self._seconds, 0)
        self._attack_steps = 0
        self._since = time.perf_counter()

    def start(self, stage: str, trainer: Trainer, model: LitModular) -> None:
        self._windows[stage], self._batches[stage] = deque(maxlen=self.window_size), 0
        if self._count_attack_step not in model.attack_step_listeners:
            model.attack_step_listeners.append(self._count_attack_step)
        if self.peak is None and model.device.type == "cuda":
            self.peak = peak_flops(torch.cuda.get_device_name(model.device), str(trainer.precision))
        self._since = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        now = time.perf_counter()  # training rates leave out the scoring too
        self._seconds["val"] += now - self._since
        self._since = now

    def observe(self, stage: str, trainer: Trainer, model: LitModular, batch: Batch) -> None:
        seconds = time.perf_counter() - self._since
        flops = 0.0
        if self.count_flops:
            self.count_flops = False  # stays so if counting fails
            with self.tolerating_failure():
                flops = model.flops_per_batch(batch)
                self.count_flops = True
        self._seconds[stage] += seconds
        self._batches[stage] += 1
        if self._batches[stage] > 1:  # the first pays for starting up
            samples = len(batch[0])
            self._windows[stage].append(_Work(seconds, 1, samples, self._attack_steps, flops))
        self._attack_steps, self._since = 0, time.perf_counter()

    def read(self, stage: str, trainer: Trainer, model: LitModular) -> Figures:
        window = self._windows.get(stage, ())
        by_rank = gather_to_all([float(sum(column)) for column in zip(*window, strict=True)])
        figures = {f"time/{name}": spent / self._unit for name, spent in self._seconds.items()}
        figures["time/total"] = sum(self._seconds.values()) / self._unit
        if not all(by_rank):  # a rank has measured no batch yet
            return figures
        rates = _rates([_Work(*sums) for sums in by_rank])
        prefix = "throughput" if stage == "train" else f"throughput/{stage}"
        for name, rate in rates.items():
            figures[f"{prefix}/{name}_per_sec"] = rate
            figures[f"{prefix}/device/{name}_per_sec"] = rate / world_size()
        if self.peak and "flops" in rates:
            figures[f"{prefix}/device/mfu"] = rates["flops"] / world_size() / self.peak
        self.throughput |= {key: each for key, each in figures.items() if key.startswith(prefix)}
        if stage != "val":
            if stage == "train":
                total = trainer.num_training_batches
            else:
                total = trainer.num_test_batches[0]
            left = max(total - self._batches[stage], 0)
            figures["time/remaining_estimate"] = left / rates["batches"] / self._unit
        return figures

    def _count_attack_step(self) -> None:
        self._attack_steps += 1


def _rates(by_rank: list[_Work]) -> Figures:
    """Give the work per second of all ranks together, leaving out what none of them did."""
    seconds = max(work.seconds for work in by_rank)
    totals = {
        "batches": by_rank[global_rank()].batches,  # a batch spans all ranks
        "samples": sum(work.samples for work in by_rank),
        "attack_steps": sum(work.attack_steps for work in by_rank),
        "flops": sum(work.flops for work in by_rank),
    }
    return {name: total / seconds for name, total in totals.items() if total}


def peak_flops(device_name: str, precision: str) -> float | None:
    """Give the FLOP/s at the Trainer's `precision`, or None for a device that is not listed."""
    peaks = _TERAFLOPS.get(device_name, {})
    if precision.startswith(("16", "bf16")):
        kind = "bf16" if precision.startswith("bf16") else "fp16"
    else:  # a detector is mostly convolutions, which cuDNN runs in TF32 where it can
        kind = "tf32" if "tf32" in peaks and torch.backends.cudnn.allow_tf32 else "fp32"
    return peaks[kind] * 1e12 if kind in peaks else None
