"""The file of rows. A row has a job's figures, its command, the versions and the machine."""

import json
import platform
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from mart.storage.files import write_json

CHECKOUT = Path(__file__).resolve().parents[2]
PUBLISHED = CHECKOUT / "docs" / "figures.json"
Row = dict[str, Any]


def read_rows(file: Path) -> dict[str, Row]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def locked(file: Path) -> FileLock:
    """Keeps other processes from changing the file between a reading and a writing."""
    return FileLock(file.with_name(f"{file.name}.lock"))


def store_row(file: Path, name: str, row: Row) -> None:
    with locked(file):
        rows = read_rows(file) | {name: row}
        write_json(file, dict(sorted(rows.items())), indent=1)


def this_machine() -> Row:
    return {"cpu": cpu_name(), "threads": torch.get_num_threads(), "torch": torch.__version__}


def cpu_name() -> str:
    """A virtual machine names only the brand, so the numbers of the family and model follow."""
    described = Path("/proc/cpuinfo")
    lines = described.read_text().splitlines() if described.exists() else []
    facts = {key.strip(): fact.strip() for key, _, fact in (line.partition(":") for line in lines)}
    if "cpu family" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
