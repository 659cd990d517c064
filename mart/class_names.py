"""The one rule by which the classes of detectors and data sets match by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

# Pascal VOC's words for COCO's classes, which darknet's and RT-DETR's COCO models use too, and
# other spellings of COCO's words.
_COCO_WORDS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
}
# Only between letters, because `1-2` is not `12`.
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[ _/-]+(?=[^\W\d_])")


def match_names(names: Sequence[str | None], known: Sequence[str | None]) -> list[int]:
    """Give each of `names` its label in `known`, which counts from 1, or 0 if it has none.

    An exact name wins. Then letter case is ignored, then what parts the words, and last VOC's words
    count as COCO's. A step leaves out names that it can't tell apart, on either side. So give whole
    lists: two classes are then never merged.
    """
    exact = {name: label for label, name in enumerate(known, start=1) if name}
    labels = [exact.get(name or "", 0) for name in names]
    for spell in (loose_name, _joined, _in_coco_words):
        if all(labels):
            break
        theirs = _distinct_spellings(known, spell)
        for spelling, position in _distinct_spellings(names, spell).items():
            if not labels[position] and spelling in theirs:
                labels[position] = theirs[spelling] + 1
    return labels


def loose_name(name: str) -> str:
    """Give the same text for names that differ only in letter case, letter width or spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _joined(name: str) -> str:
    """Give `pottedplant` for `Potted plant`, `potted_plant` and `potted-plant`."""
    return _SEPARATOR.sub("", loose_name(name))


def _in_coco_words(name: str) -> str:
    joined = _joined(name)
    return _COCO_WORDS.get(joined, joined)


def _distinct_spellings(names: Sequence[str | None], spell: Callable[[str], str]) -> dict[str, int]:
    """Give the spellings that only one of the names has, each with that name's position."""
    spelled = [(spell(name), position) for position, name in enumerate(names) if name]
    counts = Counter(spelling for spelling, _ in spelled)
    return {spelling: position for spelling, position in spelled if counts[spelling] == 1}
