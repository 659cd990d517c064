"""Whether a device can be used, at which precision, and how it rounds."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import nms

from mart.errors import UserError, require_choice

_HALF_TYPES = {"16": torch.float16, "bf16": torch.bfloat16}
_GET_TORCH = "Install a build of torch that supports this card and driver (see pytorch.org)"


def precision_on(
    device_type: str, key: str, asked: object, tell: Callable[[str], None] | None = None
) -> str:
    """Check the setting `key`, and give `32`, `16` or `bf16` as it is used on this device.

    Args:
        tell: Is given a sentence for the user if that is not what was asked for.
    """
    name = str(asked).removesuffix("-mixed").removesuffix("-true")
    require_choice(key, name, ("32", *_HALF_TYPES))
    if device_type != "cpu" or name == "32":
        return name
    if cpu_has_bf16():
        used, note = "bf16", "runs as bf16 on a CPU."
    else:
        used = "32"
        note = "runs in float32: this CPU has no bf16 instructions, and emulating them is slower."
    if tell is not None and used != name:
        tell(f"{key}={asked} {note}")
    return used


def cpu_has_bf16() -> bool:
    """Whether torch's convolutions use bf16 instructions. Emulated, one took 20 times as long."""
    backends: Any = torch.backends
    if not (backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    if torch.cpu._is_avx2_supported():  # on x86, oneDNN also says yes where it only emulates them
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return True


def at_precision(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Give the autocast context for a precision that `precision_on` gave."""
    if precision not in _HALF_TYPES:
        return nullcontext()
    return torch.autocast(device.type, _HALF_TYPES[precision])


def require_working(device: torch.device, instead: str) -> None:
    """Refuse a device on which torch, cuDNN or torchvision can't run a kernel.

    Each of them may have been built without support for a card that the driver finds.

    Args:
        instead: What the message offers the user in place of this device.
    """
    try:
        one = torch.ones(1, 1, 1, 1, device=device)
        F.conv2d(one, one).item()
        nms(one.new_ones(1, 4), one.flatten(), 0.5)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise UserError(
            f"{device} can't be used with torch {torch.__version__} ({cause}). {_GET_TORCH}, "
            f"update the driver, or use {instead}."
        ) from error


def asked_device(asked: str | torch.device | None) -> torch.device | None:
    """Check the argument `device`, and give it with its index."""
    if asked is None:
        return None
    try:
        device = torch.device(asked)
    except RuntimeError as error:
        raise UserError(f"device={asked} is unknown. Give cpu, cuda or cuda:N.") from error
    require_working(device, instead='device="cpu"')
    return torch.empty(0, device=device).device


@contextmanager
def placed(detector: object, asked: torch.device | None) -> Iterator[torch.device]:
    """Keep a detector on the device that is asked for, by default its own, and then put it back."""
    own = getattr(detector, "device", None)
    if not isinstance(own, torch.device):
        weights = detector.parameters() if isinstance(detector, nn.Module) else ()
        own = next((each.device for each in weights), torch.device("cpu"))
    if asked is None:
        require_working(own, instead='device="cpu"')
    device = asked or own
    if device == own or not isinstance(detector, nn.Module):
        yield device
        return
    try:
        detector.to(device)
        yield device
    finally:
        detector.to(own)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def rounding_settings(device: torch.device) -> dict[str, bool]:
    """Give torch's switches that change what float32 computes on this device."""
    backends: Any = torch.backends
    on_cuda = device.type == "cuda"
    has_tf32 = on_cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    return {
        "tf32_convolutions": has_tf32 and backends.cudnn.conv.fp32_precision == "tf32",
        "tf32_matmul": has_tf32 and backends.cuda.matmul.fp32_precision == "tf32",
        "cudnn_autotuner": on_cuda and bool(backends.cudnn.benchmark),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
