"""The progress bar of a validation or a test, for `mart.evaluate` and the command alike."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from mart.attacks.base import Attack, Needs
from mart.distributed import world_size
from mart.runtime.console import progress_bar
from mart.storage.attack_records import ImageChecks
from mart.types import CLEAN


@dataclass
class _Work:
    """The steps of one attack on this rank's images.

    Attributes:
        most: The most steps that it says it takes on one image, or 0 if it takes none.
        images_left: Those that it has not finished.
        finished_images, finished_steps: The finished images, and the steps that they took.
        open_steps: Those taken on unfinished images, as on the calibration set during a fit.
        is_recalled: Whether its latest image came from the journal, as the next then will.
    """

    most: int
    images_left: int
    finished_images: int = 0
    finished_steps: int = 0
    open_steps: int = 0
    is_recalled: bool = False

    @property
    def steps_left(self) -> int:
        if self.is_recalled or self.images_left <= 0:
            return 0
        # Images stop early, so the finished ones tell what the others will take. The limit counts
        # as one more image, or a first image without objects would promise no work at all.
        per_image = (max(self.most, 1) + self.finished_steps) / (1 + self.finished_images)
        expected = max(round(self.images_left * per_image) - self.open_steps, self.images_left)
        allowed = self.images_left * self.most - self.open_steps
        if self.most and allowed >= 0:  # a user's attack may not say what it needs
            return min(expected, allowed)
        return expected


class EvaluationProgress:
    """Counts the steps that this rank has taken, against those that it is expected to take.

    A step is a gradient or a query. An attack that takes neither has one step for each image, and
    so has a test without attacks. What comes from the journal is no part of the count or the total.

    Args:
        stage: `validation` or `test`.
        images: Those of this rank. The ranks have equal shares, so the first stands for all.
    """

    def __init__(
        self, stage: str, attacks: Mapping[str, Attack], images: int, *, shown: bool = True
    ) -> None:
        needs = {name: attack.needs for name, attack in attacks.items()}
        self._works = {name: _Work(_most_steps(each), images) for name, each in needs.items()}
        self._works = self._works or {CLEAN: _Work(0, images)}
        self._images, self._finished_images, self._steps = images, 0, 0
        self._has_recalled = False
        title = "Attacking" if attacks else "Testing"
        if world_size() > 1:
            title += " on rank 0"
        if stage == "validation":
            title = "Validating"
        unit = _unit(list(needs.values()))
        # The rate is the mean since the start, because the steps of a shared pass end together.
        self._bar = progress_bar(title, self._total, unit, shown=shown, smoothing=0)

    def expect(self, name: str, attack: Attack) -> None:
        """Take note of an attack that has been adapted or fitted, and may need other steps."""
        if name in self._works:
            self._works[name].most = _most_steps(attack.needs)
            self._show()

    def expect_another_image(self, name: str) -> None:
        """An image is computed again, to check the journal or for the gallery."""
        if name in self._works:
            self._works[name].images_left += 1
            self._works[name].is_recalled = False

    def step(self, name: str) -> None:
        self._steps += 1
        if name in self._works:
            self._works[name].open_steps += 1
            self._works[name].is_recalled = False
        self._show()

    def finish_outcome(self, name: str, checks: ImageChecks, *, recalled: bool = False) -> None:
        """One image is through the attack of this name, or has been scored clean."""
        work = self._works.get(name)
        if work is None:
            return
        steps = checks.get("gradients", 0) + checks.get("queries", 0)
        if not (steps or work.most):
            steps = 1
            self._steps += not recalled
        work.images_left -= 1
        work.finished_images += 1
        work.finished_steps += steps
        work.is_recalled = recalled
        if recalled:
            self._has_recalled = True
            if not self._steps and not self._bar.disable:
                self._bar.start_t = time.time()  # reading the journal tells nothing of the rate
        else:
            work.open_steps = max(work.open_steps - steps, 0)
        self._show()

    def finish_image(self) -> None:
        self._finished_images += 1
        self._show()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave work that has no steps here out of the rate, as a fit on the training set."""
        began = time.time()
        yield
        if not self._bar.disable:
            self._bar.start_t += time.time() - began

    def close(self) -> None:
        # tqdm draws no last line if its start was moved past its latest one.
        self._bar.last_print_t = time.time()
        self._bar.close()

    @property
    def _total(self) -> int:
        return self._steps + sum(work.steps_left for work in self._works.values())

    def _show(self) -> None:
        if self._bar.disable:
            return
        notes = []
        if CLEAN not in self._works or self._has_recalled:
            notes.append(f"{self._finished_images}/{self._images} images")
        if self._has_recalled:
            notes.append("with the journal")
        self._bar.set_postfix_str(", ".join(notes), refresh=False)
        self._bar.total = self._total
        self._bar.update(self._steps - self._bar.n)


def _most_steps(needs: Needs) -> int:
    return needs.gradients + needs.queries


def _unit(needs: list[Needs]) -> str:
    if not needs:
        return "image"
    if all(each.gradients and not each.queries for each in needs):
        return "gradient"
    if all(each.queries and not each.gradients for each in needs):
        return "query"
    return "step"
