"""Attacks that are fitted on data before they attack any image.

To add one, subclass `FittedAttack`. The engine fits it, keeps its state in the journal, and loads
that state again in a resumed test.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import ClassVar, Literal, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

from mart.attacks.base import Attack
from mart.attacks.probe.result import ProbeResult
from mart.attacks.search.requests import Search
from mart.types import Batch, Detector, Target

State: TypeAlias = dict[str, Tensor]
FitData: TypeAlias = Literal["training", "calibration"]
Result = TypeVar("Result")


class CalibrationSet(Protocol):
    """A fixed sample of the images under test, the same for any batch size and number of ranks."""

    @property
    def class_counts(self) -> list[int]:
        """The number of objects in the whole set, by label."""

    def map(self, search: Callable[[Tensor, Target], Search[Result]]) -> list[Result]:
        """Run `search` on each image, on the rank that will also score that image.

        Every rank must call this, and gets all results. They must be tensors or plain values.
        """


class TrainingSet(Protocol):
    """The images to fit on, as they are stored. None of them is under test.

    In unlabelled images, the clean detections that reach the threshold stand in for the truth.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        """Give a float image on the device, and its target, which may have crowds too."""

    def labels(self, index: int) -> Tensor:
        """Give the labels of the image's objects, without the crowds and the difficult ones.

        Only an unlabelled image has to be read for that.
        """


class Advance(Protocol):
    """Moves a progress bar on."""

    def __call__(self, count: int = 1, /) -> None: ...


class Checkpoints(Protocol):
    """Keeps partial work under a name of the attack's choice, until the test has finished."""

    def read(self, name: str) -> State | None:
        """Give None if nothing was written under this name, or if the file is damaged."""

    def write(self, name: str, state: State) -> None: ...


class FitContext(Protocol):
    """What the engine offers to an attack that it fits.

    Attributes:
        name: The attack's name in this test, for messages.
        seed: The test's seed. The fit must derive all its random draws from it.
        batch_size: The images that may share a detector pass. The result must not depend on it.
        on_step: Call it after each gradient on an image under test.
        on_query: Call it after each query on such an image.
        checkpoints: None where nothing is kept, as in a validation.
    """

    name: str
    detector: Detector
    device: torch.device
    seed: int
    batch_size: int
    probe_result: ProbeResult
    on_step: Callable[[], None] | None
    on_query: Callable[[], None] | None
    calibration_set: CalibrationSet
    checkpoints: Checkpoints | None

    @property
    def training_set(self) -> TrainingSet: ...

    def training_batches(self, count: int) -> Iterator[Batch]:
        """Give `count` batches of the training set, shuffled and mirrored as in a training."""

    def progress(
        self, total: int, done: int = 0, unit: str = "step"
    ) -> AbstractContextManager[Advance]:
        """Show a progress bar with the remaining time, and give the function that advances it.

        Args:
            done: What a fit that goes on from a checkpoint has finished already.
        """


class FittedAttack(Attack):
    """An attack that learns something from data first, such as one patch for all images.

    The engine works on a shallow copy, so `fit_on` and `load_state_dict` must assign attributes
    and not change their values in place. It loads any stored state first, and then calls `fit_on`
    unless that has made the attack `is_fitted`. An attack with `parts` is fitted once, as a whole,
    and the parts of the fitted copy are scored.

    Attributes:
        fits_on: The data that the journal's key must cover. With `training`, `fit_on` reads the
            training set or its batches, and runs on one rank whose state the others load. With
            `calibration`, it reads the calibration set, and runs on every rank.
    """

    fits_on: ClassVar[FitData] = "training"

    @property
    @abstractmethod
    def is_fitted(self) -> bool: ...

    @abstractmethod
    def fit_on(self, context: FitContext) -> None: ...

    @abstractmethod
    def state_dict(self) -> State:
        """What `fit_on` has learned."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None:
        """Take up a `state_dict`, on the CPU. On a KeyError or ValueError, the engine fits anew."""

    def artifacts(self) -> dict[str, Callable[[], bytes]]:
        """By name, the files that the user gets in `attacks/<name>/`, and what gives their content.

        The engine reads the names before the fit, so that it can refuse to replace a user's file.
        """
        return {}
