"""The detector families: what mart must know about each library whose models it takes.

To add a family, write one module with an `Adapter`, a builder and a `Family`, and list it in
`REGISTERED`. A file in `configs/model/` whose `_target_` is that builder makes it a `model=`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from torch import Tensor, nn

from mart.detectors.adapter import Adapter, Blueprint
from mart.storage.checkpoints import Checkpoint

# By name, because these modules import this one. The first family that takes a model gets it.
REGISTERED: tuple[str, ...] = (
    "mart.detectors.adapters.torchvision.family:TORCHVISION",
    "mart.detectors.adapters.transformers.family:TRANSFORMERS",
    "mart.detectors.adapters.ultralytics.family:ULTRALYTICS",
    "mart.detectors.adapters.onnx:ONNX",
)

StateDict = Mapping[str, Tensor]


@dataclass(frozen=True)
class ModelChoice:
    """The same as `model=config` on the command line, with `model.arch=` if there is one."""

    config: str
    arch: str | None = None


@dataclass(frozen=True, kw_only=True)
class Export:
    """How one detector is saved for its own library.

    Attributes:
        kind: What is written, as words for a message, such as "a state dict".
        suffixes: Those that the file may have, with the usual one first. A folder has none.
        write: Makes the file or folder at a new path, and leaves the detector as it is.
        usage: Gives the Python code that opens the file or folder at a path.
        left_out: A sentence for each way in which the saved model is not the one that mart tested.
    """

    kind: str
    suffixes: Sequence[str]
    write: Callable[[Path], None]
    usage: Callable[[Path], str]
    left_out: Sequence[str] = ()

    @property
    def suffix(self) -> str:
        """The usual suffix, which is empty for a folder."""
        return self.suffixes[0] if self.suffixes else ""


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to recognise, adapt, load, build and export the detectors of one library.

    Each function gives None, or leaves its argument as it is, for what is not the family's. None
    of them may run code from a file. Only `library` and `adapt` are needed.

    A `Checkpoint` leads to its builder by its `architecture`, which is the name of a `model`
    config. The builder is offered `num_classes` (with the background), `channels`, and that
    checkpoint as `saved`. mart then loads the weights into the adapter's `network`.

    Attributes:
        library: The top-level Python package. Its code counts as stock code, not as the user's.
        adapt: Wraps the object that a user gives to `as_detector`.
        read_file: Opens a file in a format of the family's own.
        read_pickle: Makes a checkpoint of what `torch.save` wrote, given that content and its
            path. Objects of the library's classes arrive as placeholders without any code.
        describe_weights: Adds what the family can tell about a checkpoint that names no
            architecture, given also the file's content and path.
        count_outputs: Reads the number of classes, with the background, from a state dict.
        count_channels: Reads the number of input channels from a state dict.
        restore: Sets, on a network that has just got a checkpoint's weights, what no state dict
            holds. It also gets the file's path and the `model` config. It gives what later
            checkpoints must have in their blueprint, so that it can do the same from them.
        models_to_try: The models that a bare state dict is tried in, where the run's own model is
            one of them and doesn't fit it.
        pretrained_models: Those that download their weights, by the names that `surrogate=` takes.
        export: Says how an adapter is saved, or raises `UserError` if it can't be. A detector that
            no family exports is saved as a state dict.
    """

    library: str
    adapt: Callable[[object], Adapter | None]
    # Loading
    read_file: Callable[[Path], Checkpoint | None] | None = None
    read_pickle: Callable[[object, Path], Checkpoint | None] | None = None
    describe_weights: Callable[[Checkpoint, object, Path], Checkpoint] | None = None
    # Building
    count_outputs: Callable[[StateDict], int | None] | None = None
    count_channels: Callable[[StateDict], int | None] | None = None
    restore: Callable[[nn.Module, Checkpoint, Path, Mapping[str, object]], Blueprint] | None = None
    models_to_try: Sequence[ModelChoice] = ()
    pretrained_models: Mapping[str, ModelChoice] = field(default_factory=dict)
    # Exporting
    export: Callable[[Adapter], Export | None] | None = None


def families() -> tuple[Family, ...]:
    return _imported(REGISTERED)


def family_libraries() -> frozenset[str]:
    """Give the top-level packages of all families."""
    return _libraries_of(REGISTERED)


@cache
def _imported(names: tuple[str, ...]) -> tuple[Family, ...]:
    return tuple(resolve_name(name) for name in names)


@cache  # the search for a user's code asks for each method of each layer
def _libraries_of(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(family.library for family in _imported(names))
