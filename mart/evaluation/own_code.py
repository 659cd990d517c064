"""The user's own code in a run's detector, defences and attacks, as `results.json` records it."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from mart.attacks.declared import journal_settings
from mart.detectors import Defended
from mart.detectors.adapter import Adapter
from mart.detectors.registry import family_libraries
from mart.evaluation.chosen import ChosenAttack
from mart.storage.code_hashes import users_code
from mart.storage.git import commit_of
from mart.storage.results import OwnCode


def describe_own_code(
    detector: Adapter,
    attacks: Mapping[str, ChosenAttack],
    others: Mapping[str, Sequence[object]] | None = None,
) -> dict[str, OwnCode]:
    """Describe those of `detector`, `defense` and `attack/<family>` that have code of the user's.

    Args:
        detector: Behind its defences.
        others: More objects, under these keys or further ones, such as their builders.
    """
    objects: dict[str, list[object]] = defaultdict(list)
    while isinstance(detector, Defended):
        objects["defense"].append(detector.transform)
        detector = detector.inner
    objects["detector"].append(detector)
    for chosen in attacks.values():
        whole = chosen.part.whole if chosen.part else chosen.attack
        objects[f"attack/{chosen.family}"].append(journal_settings(whole))
    for key, more in (others or {}).items():
        objects[key] += more

    described = {}
    for key in sorted(objects):
        code = users_code(objects[key], family_libraries())
        if code is not None:
            commit, is_changed = commit_of(_source_files(code.modules))
            described[key] = OwnCode(
                sha256=code.sha256, names=code.names, git_commit=commit, git_changed=is_changed
            )
    return described


def _source_files(modules: Sequence[str]) -> list[Path]:
    files = [getattr(sys.modules.get(name), "__file__", None) for name in modules]
    return [Path(file).resolve() for file in files if file]  # a notebook has none
