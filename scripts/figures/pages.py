"""Write the stored rows into the pages, between `<!-- figures: NAME -->` and `<!-- end -->`."""

import re

from mart.storage.files import write_bytes
from scripts.figures.headlines import headlines
from scripts.figures.rows import CHECKOUT, PUBLISHED, Row, locked, read_rows
from scripts.figures.tables import TABLES

PAGES = [CHECKOUT / name for name in ("README.md", "docs/results.md", "docs/performance.md")]
_BLOCK = re.compile(r"<!-- figures: ([\w ]+) -->.*?<!-- end -->", re.DOTALL)


def with_figures(text: str, rows: dict[str, Row]) -> str:
    def block(found: re.Match[str]) -> str:
        name = found[1]
        content = headlines(rows) if name == "headlines" else TABLES[name].markdown(rows)
        return f"<!-- figures: {name} -->\n\n{content}\n\n<!-- end -->"

    return _BLOCK.sub(block, text)


def write_pages() -> None:
    with locked(PUBLISHED):
        rows = read_rows(PUBLISHED)
        for page in PAGES:
            write_bytes(page, with_figures(page.read_text(encoding="utf-8"), rows).encode())
