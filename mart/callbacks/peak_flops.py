"""The dense peaks that makers state for their devices."""

import torch

# TFLOP/s, by the exact name that CUDA reports: a look-alike may be a far smaller card.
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


def peak_flops(device_name: str, precision: str) -> float | None:
    """FLOP/s at the Trainer's `precision`, or None for a device that is not in the table."""
    peaks = _TERAFLOPS.get(device_name, {})
    if precision.startswith(("16", "bf16")):
        kind = "bf16" if precision.startswith("bf16") else "fp16"
    else:  # a detector is mostly convolutions, which cuDNN runs in TF32 where it can
        kind = "tf32" if "tf32" in peaks and torch.backends.cudnn.allow_tf32 else "fp32"
    return peaks[kind] * 1e12 if kind in peaks else None
