"""Find the git commit of some source files, without running anything that a repository names.

`git status` and `git diff` would run its filters and its file monitor. So this only reads objects.
"""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

_SECONDS = 10


def commit_of(files: Iterable[Path]) -> tuple[str | None, bool]:
    """Give the commit that the first file in a repository is at, and whether any file differs."""
    commits = {file: _git(file.parent, "rev-parse", "--verify", "HEAD") for file in files}
    commit = next(filter(None, commits.values()), None)
    if commit is None:
        return None, False
    is_changed = any(own != commit or _is_changed(file) for file, own in commits.items())
    return commit.decode().strip(), is_changed


def _is_changed(file: Path) -> bool:
    committed = _git(file.parent, "cat-file", "blob", f"HEAD:./{file.name}")
    try:  # by lines, since a checkout may have other line endings
        return committed is None or committed.splitlines() != file.read_bytes().splitlines()
    except OSError:
        return True


def _git(folder: Path, *arguments: str) -> bytes | None:
    """Give the output, or None if there is no git, no repository or no answer."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_ALLOW_PROTOCOL"] = "none"  # a partial clone would fetch what it lacks
    try:
        return subprocess.run(
            ["git", "-c", "core.fsmonitor=", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
