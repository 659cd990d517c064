"""The runs that a sweep's `resume=` names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from mart.cli.arguments import Arguments, key_of
from mart.errors import UserError

_PLAIN_PATH = re.compile(r"[\w.-]*/[\w./-]*", re.ASCII)  # Hydra reads it as the text that it is


def resumed_runs(arguments: Arguments) -> list[str]:
    """Give each value of `resume=`. A sweep's folder stands for its jobs."""
    if not arguments.resumes_a_run:
        return []
    values = [str(arguments.value_of("resume"))]
    if not Path(values[0]).expanduser().exists():  # a folder's name may hold a comma
        values = _values_of([word for word in arguments.overrides if key_of(word) == "resume"][-1])
    runs = []
    for value in values:
        jobs = [str(job) for job in _jobs_in(Path(value).expanduser())] if is_sweep(value) else None
        if jobs == []:
            raise UserError(f"resume={value} is a sweep in which no job has begun. Start it again.")
        runs += jobs or [value]
    return runs


def is_sweep(folder: str) -> bool:
    return Path(folder, "multirun.yaml").expanduser().is_file()


def as_resume(runs: Sequence[str]) -> str:
    return "resume=" + ",".join(map(_quoted, runs))


def _quoted(run: str) -> str:
    return run if _PLAIN_PATH.fullmatch(run) else QuotedString(run, Quote.double).with_quotes()


def _values_of(override: str) -> list[str]:
    (parsed,) = OverridesParser.create().parse_overrides([override])
    values = parsed.sweep_iterator() if parsed.is_discrete_sweep() else [parsed.value()]
    return [each.text if isinstance(each, QuotedString) else str(each) for each in values]


def _jobs_in(folder: Path) -> Iterator[Path]:
    """Give the run folders in a sweep, 2 before 10. `hydra.sweep.subdir` may have nested them."""
    for child in sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)):
        if (child / ".hydra").is_dir() or (child / "checkpoints").is_dir():
            yield child
        elif child.is_dir() and not child.is_symlink():
            yield from _jobs_in(child)
