"""A finished evaluation, for scripts and notebooks."""

from pathlib import Path
from typing import Any, Self

from PIL import Image

from mart.errors import UserError, first_few
from mart.report.examples import load_examples
from mart.report.page import render_scores
from mart.report.pictures import side_by_side
from mart.report.results import parse_results, read_content
from mart.report.terminal import closing_table
from mart.storage.examples import Example


class Results:
    """The figures of a run. It prints as the closing table, and renders in a notebook.

    Attributes:
        metrics: Flat keys such as `test_metrics/pgd/map`, with None for an undefined figure.
        intervals: The 95% intervals, as `[low, high]`, under the same keys.
        warnings: What may change how a figure should be read.
        content: The whole of `results.json`.
    """

    def __init__(self, content: dict[str, Any], examples: dict[str, list[Example]]) -> None:
        self.content, self._examples = content, examples
        self.metrics: dict[str, float | None] = content["metrics"]
        self.intervals: dict[str, list[float | None]] = content["intervals"]
        self.warnings: list[str] = content["warnings"]

    @classmethod
    def load(cls, run_folder: str | Path) -> Self:
        """Open the folder of a finished run."""
        folder = Path(run_folder).expanduser()
        content = read_content(folder)
        attacks = parse_results(content, folder).attacks
        return cls(content, {name: load_examples(folder, name, attacks) for name in attacks})

    def show(self, attack: str, index: int = 0) -> Image.Image:
        """Draw a kept example with its boxes, clean beside attacked. 0 is the most damaged one."""
        if attack not in self._examples:
            known = first_few(self._examples, 10) or "none"
            raise UserError(f"These results have no attack named {attack}. They have: {known}.")
        examples = self._examples[attack]
        if not -len(examples) <= index < len(examples):
            raise UserError(f"index={index} is too high: {attack} has {len(examples)} examples.")
        return side_by_side(examples[index])

    def __repr__(self) -> str:
        return closing_table(parse_results(self.content))

    def _repr_html_(self) -> str:
        return render_scores(parse_results(self.content))
