"""Keep the home folder's name and the environment's values out of the files that people mail."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_USER, _SOMEONE = "<user>", "<someone>"
# A path starts at the beginning of a word, and each of its parts ends at a slash or the word's end.
_START, _END = r"(?<![^\s=:,'\"\[(])", r"(?=[/\\\s,'\"\])]|[.:]?$|[.:]\s)"
_ANY_HOME = re.compile(r"(?<=/home/|Users[/\\])(?!<)[^/\\\s,'\"\])]+")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)KEY($|_)", re.I)
_LONG_VALUE = 8  # characters; a shorter value may be part of any word by chance
_SMALL_NUMBER = 3  # characters


def private(value: Any, variables: Mapping[str, str]) -> Any:
    """Give plain values as they may be stored: `without_home`, and without the environment.

    The text of each of `variables`, and of any variable whose name sounds secret, is replaced by
    `${oc.env:NAME}`.
    """
    secrets = {
        name: text
        for name, text in os.environ.items()
        if _SECRET_NAME.search(name) and len(text) >= _LONG_VALUE
    }
    names = {
        without_home(spelling): name
        for name, text in {**secrets, **variables}.items()
        for spelling in (text, os.path.normpath(text))  # a path loses its last slash
    }
    texts = sorted(filter(_tells_something, names), key=len, reverse=True)
    value = without_home(value)
    if not texts:
        return value
    pattern = re.compile("|".join(map(_pattern_of, texts)))

    def named(match: re.Match[str]) -> str:
        return f"${{oc.env:{names[match[0]]}}}"

    return _each_text(value, lambda text: pattern.sub(named, text))


def variables_read_by(config: str) -> dict[str, str]:
    """Give the environment's variables that a config's text may read with `${oc.env:NAME}`."""
    if "oc.env" not in config:
        return {}
    # Any word counts, since the name may itself come from another setting.
    return {name: os.environ[name] for name in {*re.findall(r"\w+", config)} & os.environ.keys()}


def without_home(value: Any) -> Any:
    """Write `~` for the home folder, and `<user>` for its name elsewhere, as in `/scratch/NAME`.

    The name of another person's home folder becomes `<someone>`, which can't be undone.
    """
    home = _home()
    folders = sorted({str(home), str(home.resolve())}, key=len, reverse=True)
    own = re.compile(f"{_START}({'|'.join(map(re.escape, folders))}){_END}")
    name = re.compile(rf"(?<=[/\\]){re.escape(home.name)}{_END}")
    # In a container the home folder may be `/` or `/data`, which names nobody.
    is_personal = home.parent.name != ""

    def shortened(text: str) -> str:
        if home.name:
            text = own.sub("~", text)
        if is_personal:
            text = name.sub(_USER, text)
        return _ANY_HOME.sub(_SOMEONE, text)

    return _each_text(value, shortened)


def with_home(value: Any) -> Any:
    """Undo `without_home`, for whoever reads the values now."""
    home = _home()

    def expanded(text: str) -> str:
        text = re.sub(rf"{_START}~(?=[/\\])|(?<==)~$|^~$", lambda _: str(home), text)
        return text.replace(_USER, home.name)

    return _each_text(value, expanded)


def is_withheld(stored: Any) -> bool:
    """Whether a stored value lacks a part that only its writer knew."""
    return "${" in str(stored) or _SOMEONE in str(stored)


def _home() -> Path:
    return Path(os.path.expanduser("~")).absolute()  # noqa: PTH111, as Path.home() may raise


def _tells_something(text: str) -> bool:
    """A seed of 2, or a folder `.`, is no secret, and stands in many a message by chance."""
    return len(text) > _SMALL_NUMBER or any(map(str.isalpha, text))


def _pattern_of(text: str) -> str:
    """A long text counts wherever it stands, and a short one only as a word of its own."""
    escaped = re.escape(text)
    return escaped if len(text) >= _LONG_VALUE else rf"(?<![\w.]){escaped}(?!\w|\.\d)"


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in nested values, apart from the names of classes."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            key: item if key == "_target_" else _each_text(item, change)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if isinstance(value, tuple):
        return tuple(_each_text(item, change) for item in value)
    return value
