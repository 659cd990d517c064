"""What an attack may learn of the whole test set before it starts."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from mart.attacks.probe.result import ProbeResult
from mart.attacks.search.requests import Search
from mart.types import Target


class FitContext(Protocol):
    """The same on every rank, and however the images are batched."""

    on_step: Callable[[], None] | None  # to call after each gradient
    pilots_all: bool  # the set is so small that `pilot` searches every image

    @property
    def probe_result(self) -> ProbeResult: ...

    def class_counts(self) -> list[int]:
        """The set's number of objects, by label."""

    def pilot(self, search: Callable[[Tensor, Target], Search[Any]]) -> Sequence[Any]:
        """Search a fixed sample of the images, each on the rank that will also score it.

        Gives every rank all the results, which must be plain values.
        """


class RoundStore(Protocol):
    """Keeps what an image has reached after a round, by its seed and the round's number."""

    def read(self, seed: int, number: int) -> dict[str, Tensor] | None: ...

    def write(self, seed: int, number: int, tensors: dict[str, Tensor]) -> None: ...


@runtime_checkable
class Plans(Protocol):
    """An attack that studies the set first. A journal keeps its plan for a resumed test."""

    def planned(
        self,
        context: FitContext,
        plan: list[Any],
        detector: Any,
        seed: int,
        kept: RoundStore | None = None,
    ) -> Self:
        """Give the attack for this set. It adds to `plan` whatever plain values that lacks."""
