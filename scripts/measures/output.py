"""How a measurement hands over its figures."""

import argparse
import json
from pathlib import Path
from typing import Any

from mart.storage.files import write_json

Figures = dict[str, Any]


def parser_with_output(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="gets figures.json")
    return parser


def write_figures(folder: Path | None, figures: Figures) -> None:
    print(json.dumps(figures), flush=True)
    if folder:
        write_json(folder / "figures.json", figures, indent=1)


def read_figures(folder: Path) -> Figures:
    return json.loads((folder / "figures.json").read_bytes())
