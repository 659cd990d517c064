"""Tell mart's files in a run folder from the user's, and set earlier results aside.

mart touches only files that it wrote, and deletes no finished result: those move to
`earlier/<number>/`. A file is known to be mart's by its name and place, together with a journal or
a `results.json` that speaks for it. A name is an attack's, a part's, or `clean`.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mart.errors import UserError, first_few
from mart.runtime.console import say
from mart.storage.files import copy_file, file_sha256, json_object
from mart.storage.journals import (
    is_artifact,
    journal_files,
    journal_folders,
    journaled_names,
    read_entries,
)
from mart.storage.migrations.journals import needs_its_config

# `results.json` comes first, so that it is the first to go when a folder is used again.
_SUMMARIES = ("results.json", "report.html", "images.csv", "resamples.json", "test_prediction.json")
_ATTACK_SUMMARIES = ("prediction.json", "annotations.json")
_PICTURE_FOLDERS = ("images", "depth")
_EXAMPLES = f"examples/{'[0-9]' * 8}.json"
_FIRST_VIEW = "view1"  # of a patch, whose own folder has no predictions
_EARLIER = "earlier"
_MOVING = ".moving"  # gets its number once everything has arrived


def require_no_clash(run: Path, outputs: dict[str, list[Path]]) -> None:
    """Refuse a folder in which this run would replace a file of the user's.

    Args:
        outputs: By the name of each attack, the attacked images and artifacts that it will save.
    """
    names = own_names(run)
    was_used = bool(names) or holds_results(run) or holds_a_command(run) or _is_moving(run)
    clashes = [] if was_used else [run / name for name in _SUMMARIES]
    results = json_object(run / "results.json")
    if was_used and results and "format" not in results:
        clashes.append(run / "results.json")
    for name, paths in outputs.items():
        if name not in names:
            clashes += {*_fixed_files(run, name), *paths}
        elif holds_results(run):  # otherwise a kill may have come between an image and its entry
            clashes += {*paths} - {*_fixed_files(run, name), *own_pictures(run, name)}
    clashes += [run / name for name in ("attacks", "journal", _EARLIER) if (run / name).is_file()]
    refuse_to_replace(sorted(path for path in clashes if path.exists()))


def refuse_to_replace(paths: list[Path]) -> None:
    if paths:
        raise UserError(
            f"This run would replace {first_few(paths)}, which mart did not write. Move that away, "
            "or choose another folder with output_dir or hydra.run.dir."
        )


def holds_results(run: Path) -> bool:
    """Whether the folder has a `results.json` of mart's."""
    results = json_object(run / "results.json")
    versions = results.get("versions")
    return "format" in results and isinstance(versions, dict) and "mart" in versions


def holds_a_command(run: Path) -> bool:
    """Whether the command line has started a run here."""
    return (run / "checkpoints/last.ckpt").is_file() and (run / ".hydra/config.yaml").is_file()


def own_names(run: Path) -> set[str]:
    """The attacks, their parts and `clean`, as far as mart has worked on them in this folder."""
    names, attacks = journaled_names(run), json_object(run / "results.json").get("attacks")
    if holds_results(run) and isinstance(attacks, dict):  # the journal may have been deleted
        for file in (run / "attacks").rglob("prediction.json"):
            name = file.parent.relative_to(run / "attacks")
            if name.parts and name.parts[0] in attacks:
                names.add(name.as_posix())
        for file in (run / "attacks").glob("*/picture.png"):
            if f"{file.parent.name}/{_FIRST_VIEW}" in names:
                names.add(file.parent.name)
    return names


def own_files(run: Path, name: str) -> list[Path]:
    """All that mart keeps for a name. The journal comes last, since it shows whose the rest is."""
    files = [*_fixed_files(run, name), *own_pictures(run, name), *journal_files(run, name)]
    empty = [folder for folder in journal_folders(run, name) if not any(folder.iterdir())]
    return [*filter(Path.is_file, files), *empty]


def reusable_files(run: Path, name: str) -> list[Path]:
    """The images and examples that go with an attack's journal."""
    files = [path for path in _fixed_files(run, name) if path.name not in _ATTACK_SUMMARIES]
    return [path for path in (*files, *own_pictures(run, name)) if path.is_file()]


def own_pictures(run: Path, name: str) -> list[Path]:
    """The saved images that the attack's annotations list, or whose hash its journal has."""
    folder, listed = run / "attacks" / name, set()
    with suppress(TypeError, KeyError):  # damaged annotations list nothing
        listed = {each["file_name"] for each in json_object(folder / "annotations.json")["images"]}
    own: list[Path] = []
    unlisted: list[Path] = []
    for pictures in (folder / each for each in _PICTURE_FOLDERS):
        for path in filter(Path.is_file, pictures.rglob("*.png")):
            if path.relative_to(pictures).as_posix() in listed:
                own.append(path)
            else:
                unlisted.append(path)
    if unlisted:
        entries = (entry for each in journal_folders(run, name) for entry in read_entries(each))
        hashes = {digest for entry in entries for digest in entry.files}
        own += [path for path in unlisted if file_sha256(path) in hashes]
    return own


def earlier_folders(run: Path) -> list[Path]:
    """What was set aside, the newest first."""
    numbered = [path for path in (run / _EARLIER).glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def set_results_aside(
    run: Path, *, with_checkpoints: bool = False, along: Iterable[Path] = ()
) -> None:
    """Move a finished evaluation away, whole, so that none of its figures passes for a new one.

    Args:
        with_checkpoints: Keep a copy of them too, since training is about to replace them.
        along: Further files or folders that belong to these results, and move with them.
    """
    names = sorted(own_names(run))
    summaries = [run / name for name in _SUMMARIES if (run / name).is_file()]
    summaries += filter(Path.exists, along)
    # The config in this folder is about to be replaced.
    if not (summaries or with_checkpoints or _is_moving(run) or needs_its_config(run, names)):
        return
    kept = [run / ".hydra" / f"{name}.yaml" for name in ("config", "overrides", "hydra")]
    if with_checkpoints:
        kept += [run / "checkpoints" / f"{name}.ckpt" for name in ("last", "best")]
    files = [path for name in names for path in own_files(run, name)]
    set_aside(run, [*summaries, *files], copied=kept)


def set_aside(run: Path, moved: Iterable[Path], *, copied: Iterable[Path] = ()) -> None:
    """Put files into a new folder `earlier/<number>/`, under their present names."""
    moving = run / _EARLIER / _MOVING
    moving.mkdir(parents=True, exist_ok=True)
    for path in moved:
        target = moving / path.relative_to(run)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
        with suppress(OSError):  # at the first folder that isn't empty
            for folder in path.relative_to(run).parents[:-1]:
                (run / folder).rmdir()
    for path in filter(Path.is_file, copied):
        copy_file(path, moving / path.relative_to(run))
    number = max((int(each.name) for each in earlier_folders(run)), default=0) + 1
    folder = moving.rename(run / _EARLIER / str(number))
    say(f"What this folder held before is kept in {folder}")


def _is_moving(run: Path) -> bool:
    return (run / _EARLIER / _MOVING).is_dir()


def _fixed_files(run: Path, name: str) -> list[Path]:
    """The files of an attack whose names don't depend on the data. Some may not exist."""
    folder = run / "attacks" / name
    fixed = [folder / each for each in (*_ATTACK_SUMMARIES, "picture.png")]
    if (folder / _FIRST_VIEW).is_dir():
        fixed.append(folder / "print.pdf")
    for journal in journal_folders(run, name):
        others = (path for path in folder.glob("*") if path not in fixed)
        fixed += [path for path in others if is_artifact(journal, path.name)]
    return [*fixed, *folder.glob(_EXAMPLES)]
