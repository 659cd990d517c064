"""How busy and how full the device and this process are."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import psutil
import pynvml
import torch
from pytorch_lightning import Trainer

from mart.callbacks.monitor import Monitor
from mart.distributed import global_rank
from mart.models import LitModular
from mart.types import Figures

_MIB = 2**20


def get_device_stats(device: torch.device | str, *, full: bool = False) -> Figures:
    """Give this process's figures and the device's, with their units in their names.

    A figure that the device can't give is left out. CPU percentages cover the time since the last
    call, and the process's counts 100 for each busy core. `full` adds all of CUDA's `memory_stats`.
    """
    device = torch.device(device)
    process, memory = _process(os.getpid()), psutil.virtual_memory()
    stats = {
        "process_cpu_percent": process.cpu_percent(),
        "process_memory_mib": process.memory_info().rss / _MIB,
        "process_peak_memory_mib": peak_memory_mib(),
        "process_threads_count": process.num_threads(),
        "host_cpu_percent": psutil.cpu_percent(),
        "host_memory_percent": memory.percent,
        "host_memory_available_mib": memory.available / _MIB,
    }
    if device.type == "cuda":
        stats |= _cuda_stats(device)
        if full:
            stats |= {f"cuda/{k}": v for k, v in torch.cuda.memory_stats(device).items()}
    elif device.type == "mps":
        stats["memory_allocated_mib"] = torch.mps.current_allocated_memory() / _MIB
        stats["memory_reserved_mib"] = torch.mps.driver_allocated_memory() / _MIB
    return {key: float(value) for key, value in stats.items()}


def peak_memory_mib() -> float:
    """Give the most memory that this process has held."""
    if psutil.WINDOWS:
        return psutil.Process().memory_info()._asdict()["peak_wset"] / _MIB
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (_MIB if psutil.MACOS else 1024)


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)  # kept, because it remembers the last CPU reading


def _cuda_stats(device: torch.device) -> Figures:
    stats = {
        "memory_allocated_mib": torch.cuda.memory_allocated(device) / _MIB,
        "memory_peak_mib": torch.cuda.max_memory_allocated(device) / _MIB,
        "memory_reserved_mib": torch.cuda.memory_reserved(device) / _MIB,
    }
    sensors: dict[str, Callable[[], float]] = {
        "utilization_percent": lambda: torch.cuda.utilization(device),
        "power_watts": lambda: torch.cuda.power_draw(device) / 1000,
        "temperature_celsius": lambda: torch.cuda.temperature(device),
    }
    for key, read in sensors.items():
        with suppress(pynvml.NVMLError, RuntimeError):  # not every card has every sensor
            stats[key] = read()
    return stats


class DeviceStatsMonitor(Monitor):
    """Logs rank 0's `get_device_stats` under `device_stats/`, on logging steps."""

    def __init__(self, *, enabled: bool = True, full: bool = False) -> None:
        super().__init__(enabled=enabled)
        self.full = full

    def start(self, stage: str, trainer: Trainer, model: LitModular) -> None:
        self.read(stage, trainer, model)  # starts the span that CPU percentages cover

    def read(self, stage: str, trainer: Trainer, model: LitModular) -> Figures:
        if global_rank() != 0:
            return {}
        stats = get_device_stats(model.device, full=self.full)
        return {f"device_stats/{key}": value for key, value in stats.items()}
