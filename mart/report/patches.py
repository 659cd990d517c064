"""What the page shows of each `standard_patch`: its picture, and where the file to print is."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from mart.report.examples import is_inside
from mart.report.headline import patch_sentence
from mart.report.rows import AttackRow, patch_rows
from mart.storage.results import RunResults

_LONGEST_SIDE = 256  # pixels, so that the page can be mailed


@dataclass
class PatchSection:
    """One patch. `png` and `pdf` are None where the run's folder lacks the file.

    Attributes:
        png: The picture, in base64.
        pdf: The path of `print.pdf` from the run's folder.
    """

    row: AttackRow
    sentence: str
    png: str | None
    pdf: str | None


def patch_sections(run_folder: Path, results: RunResults) -> list[PatchSection]:
    sections = []
    for row in patch_rows(results):
        folder, pdf = run_folder / "attacks" / row.name, f"attacks/{row.name}/print.pdf"
        sections.append(
            PatchSection(
                row,
                patch_sentence(results, row),
                png=_embedded(folder / "picture.png", run_folder),
                pdf=pdf if is_inside(run_folder / pdf, run_folder) else None,
            )
        )
    return sections


def _embedded(path: Path, run_folder: Path) -> str | None:
    if not is_inside(path, run_folder) or not path.is_file():
        return None
    try:
        with Image.open(path, formats=["PNG"]) as file:
            picture = file.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
