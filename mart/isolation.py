"""Run a detector without leaving a trace on it or on the random generators."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def derive_seed(*parts: object) -> int:
    """Mix values such as the run's seed and an image id into one seed, the same in any process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and this device's, and no other."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block; afterwards the generators go on as before."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        reseed(seed, device)
        yield


@contextmanager
def frozen(detector: object) -> Iterator[None]:
    """Put a module in eval mode with no weight gradients, and restore both on any exit."""
    modules = list(detector.modules()) if isinstance(detector, nn.Module) else []
    training = [module for module in modules if module.training]
    trainable = [p for m in modules for p in m.parameters(recurse=False) if p.requires_grad]
    try:
        for module in training:
            module.training = False
        # Autocast caches only casts of trainable weights, so none made here outlives the block.
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)
