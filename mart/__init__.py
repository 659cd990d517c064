"""Find out how an object detector holds up under attack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mart.version import __version__

if TYPE_CHECKING:
    from mart.assembly.loading import load_detector
    from mart.detectors import as_detector
    from mart.detectors.exporting import save_detector
    from mart.evaluation import Results, evaluate

__all__ = ["Results", "__version__", "as_detector", "evaluate", "load_detector", "save_detector"]

# Loaded on first use, so that `import mart` and the command's help don't wait for torch.
_HOMES = {
    "Results": "mart.evaluation",
    "as_detector": "mart.detectors",
    "evaluate": "mart.evaluation",
    "load_detector": "mart.assembly.loading",
    "save_detector": "mart.detectors.exporting",
}
_LIBRARIES = ("attacks", "data", "detectors", "metrics")


def __getattr__(name: str) -> Any:
    if name in _LIBRARIES:
        return import_module(f"mart.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mart' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_LIBRARIES})
