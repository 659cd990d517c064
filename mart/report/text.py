"""Users' text, as a page, a plot, a table or a terminal can show it."""

import re

# Control characters but the tab and the line feed, those that turn the direction of writing, and
# those that XML and UTF-8 can't hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
