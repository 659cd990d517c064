"""What a test tells its attacks: the score from which a detection counts, and the classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from torch import Tensor

from mart.class_names import match_names
from mart.errors import UserError, first_few

# One class or several, each by its name or its label. None stands for all.
Classes: TypeAlias = str | int | Sequence[str | int] | None

_NAMES_SHOWN = 100


@dataclass(frozen=True)
class Aim:
    """The operating point of a test.

    Attributes:
        threshold: The score from which a detection counts.
        class_names: Those of the detector's labels 1, 2, ...; empty if they are unknown.
    """

    threshold: float
    class_names: Sequence[str | None] = ()

    def labels_of(self, classes: Classes) -> list[int]:
        """Give the labels of these classes in rising order, and none for None."""
        return sorted({self._label_of(each) for each in as_class_list(classes)})

    def names_of(self, labels: Iterable[int]) -> list[str]:
        """Give each label's name, or its number where it has none."""
        names = dict(enumerate(self.class_names, start=1))
        return [names.get(label) or str(label) for label in labels]

    def _label_of(self, given: str | int) -> int:
        (named,) = match_names([str(given)], self.class_names)
        if isinstance(given, str):
            if not named:
                raise UserError(f"classes: the detector has no class {given!r}. {self._choices()}")
            return named
        if named and named != given:
            raise UserError(
                f"classes: {given} is a label, and also the name of the class with label {named}. "
                f"Give the class's name in quotes, as in \"classes=['{given}']\"."
            )
        if given < 1 or 0 < len(self.class_names) < given:
            raise UserError(f"classes: the detector has no label {given}. {self._choices()}")
        return given

    def _choices(self) -> str:
        names = [name for name in self.class_names if name]
        if not names:
            return (
                "Its classes have no names, so give their labels, which count from 1, or name them "
                "with model.class_names=[...] (in Python: class_names=)."
            )
        return f"Choose from: {first_few(names, _NAMES_SHOWN)}."


def as_class_list(classes: object) -> list[str | int]:
    """Check the form of a `classes=` setting, and give it as a list, which is empty for None."""
    if classes is None:
        return []
    given = classes.tolist() if isinstance(classes, Tensor) else classes
    if isinstance(given, set | frozenset):
        given = sorted(given, key=str)  # a set's order would differ between processes
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    listed: list[str | int] = []
    for each in given:
        if isinstance(each, bool) or not isinstance(each, str | Integral):
            raise UserError(f"classes={classes} must list the names or the labels of classes.")
        listed.append(str(each) if isinstance(each, str) else int(each))
    if not listed:
        raise UserError("classes=[] names no class. Leave it out to aim at all classes.")
    return listed
