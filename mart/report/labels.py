"""Where a picture's boxes get their class and score, so that no label hides another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_LINES_IN_A_WIDTH, _LETTER_WIDTH = 30, 0.62
_LONGEST_NAME, _MOST_LABELS = 18, 20


@dataclass
class Label:
    text: str
    verdict: str
    left: float
    top: float
    width: float
    height: float

    def overlaps(self, other: "Label") -> bool:
        sideways = other.left - self.width < self.left < other.left + other.width
        return sideways and abs(self.top - other.top) < self.height


def caption_of(box: dict[str, Any]) -> str:
    """A missed object has no score, and neither has a box of release 0.1.0."""
    return box["class"] + (f" {box['score']:.2f}" if "score" in box else "")


def place_labels(boxes: Sequence[dict[str, Any]], size: Sequence[int]) -> list[Label]:
    """Label the boxes in their order, above or else below, for as long as there is room."""
    labels: list[Label] = []
    for box in boxes:
        free = (each for each in _places(box, size) if not any(map(each.overlaps, labels)))
        if len(labels) < _MOST_LABELS and (label := next(free, None)):
            labels.append(label)
    return labels


def _places(box: dict[str, Any], size: Sequence[int]) -> Iterator[Label]:
    name = box["class"]
    short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
    text, height = caption_of(box | {"class": short}), size[0] / _LINES_IN_A_WIDTH
    width = _LETTER_WIDTH * height * len(text)
    left = max(min(box["box"][0], size[0] - width), 0)
    for top in (box["box"][1] - height, box["box"][3]):
        yield Label(text, box["verdict"], left, max(min(top, size[1] - height), 0), width, height)
