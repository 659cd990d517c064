"""What is stored of single images: the lines of a journal, and the examples of the gallery.

The first journals, of commit 55b2a18, have no keys. They name an image by its `index` in the
annotation file and the `digest` of its pixels. Such an entry gets a provisional key, which no image
has, until `migrations.journals` finds its image.
"""

import re
from collections.abc import Mapping
from typing import Any

from mart.storage.examples import Example


def migrate_entry(line: Any) -> Any:
    if isinstance(line, dict) and "key" not in line and "digest" in line:
        return {**line, "key": f"{line.get('index')}/{line['digest']}"}
    return line


def is_provisional(key: str) -> bool:
    return "/" in key


def index_and_digest(key: str) -> tuple[int, str] | None:
    """Take a provisional key apart, unless its entry was damaged."""
    parts = re.fullmatch(r"(\d{1,18})/(\w+)", key)
    if parts is None:
        return None
    return int(parts[1]), parts[2]


def stored_example(by_key: Mapping[str, Example], key: str, file_name: str) -> Example | None:
    """Find an image's example. One of 55b2a18 was given its file name for a key on reading."""
    return by_key.get(key) or by_key.get(file_name)
