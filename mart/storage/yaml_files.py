"""Read YAML that someone else wrote, in bounded time and memory."""

from typing import Any

import yaml

from mart.errors import UserError

MOST_CHARACTERS = 10_000_000
MOST_VALUES = 1_000_000  # with every alias written out
MOST_LEVELS = 50


def load_yaml(text: str, source: object, *, as_text: bool = False) -> Any:
    """Give the document as plain values, or None if it is empty.

    Args:
        source: What an error names, such as the file's path.
        as_text: Keep every value a string, also `no` and `010`.

    Raises:
        UserError: If the text is damaged, or past one of this module's limits.
    """
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{source}: It has over {MOST_CHARACTERS:,} characters of YAML.")
    try:
        _require_bounded(text, source)
        return yaml.load(text, Loader=yaml.BaseLoader if as_text else yaml.SafeLoader)
    except UserError:
        raise
    # A value that doesn't fit its tag, such as `!!bool maybe`, raises Python's own errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        cause = " ".join(str(error).split())[:500]
        raise UserError(f"{source}: It is not valid YAML: {cause}.") from error


def _require_bounded(text: str, source: object) -> None:
    """Measure the document as if its aliases were written out, without building it.

    Nine levels of nine aliases fit into 500 bytes, and stand for 387 million values.
    """
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # their values, characters and levels
    parents: list[tuple[str | None, int, int]] = []  # an anchor, and both counts at its start
    levels_below = [0]  # of the document, and of each open list or mapping
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        levels = 0
        if isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"the alias *{event.anchor} is unknown, or lies inside itself")
            more_values, more_characters, levels = anchors[event.anchor]
            values, characters = values + more_values, characters + more_characters
        elif isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, values, characters))
            levels_below.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = parents.pop()
            levels = levels_below.pop() + 1
            anchors[anchor] = values - values_before, characters - characters_before, levels
        levels_below[-1] = max(levels_below[-1], levels)
        if len(parents) + levels > MOST_LEVELS:
            raise UserError(f"{source}: Its YAML is nested over {MOST_LEVELS} levels deep.")
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            raise UserError(
                f"{source}: With its aliases written out, its YAML has over {MOST_VALUES:,} "
                f"values or {MOST_CHARACTERS:,} characters."
            )
