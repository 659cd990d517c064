"""`python -m mart.data`: check, synthesize or download a data set."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mart.data.checks.summary import Summary, SummaryBySplit, check_data, check_splits
from mart.data.dataset import checked_range
from mart.data.formats.splits import WHOLE, find_splits
from mart.data.image_folders import carla_modalities
from mart.data.sources.download import CARLA_SOURCE, carla_archives, download
from mart.data.sources.synthetic import CARLA_FOLDER, synthesize
from mart.errors import UserError
from mart.runtime.streams import forgiving_output


@forgiving_output()
def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except UserError as error:
        print(f"mart.data: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mart.data", description="Data tools.")
    commands = parser.add_subparsers(required=True)

    check = commands.add_parser("check", help="report what a run would read, and every problem")
    check.add_argument("annotations", type=Path, help="a data set's top folder, or an annFile")
    check.add_argument("--root", type=Path, help="the image folder; every picture is decoded")
    check.add_argument("--modalities", nargs="+", help="its sub-folders, such as: rgb depth")
    check.add_argument("--split", help="only this split of a top folder or a data.yaml")
    check.add_argument("--value-range", nargs=2, type=float, metavar=("LOW", "HIGH"))
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.set_defaults(run=_check)

    draw = commands.add_parser("synthesize", help="draw street scenes in CARLA's layout")
    draw.add_argument("directory", type=Path)
    draw.add_argument("--size", default="192x144", metavar="WxH", help="default: %(default)s")
    draw.add_argument("--images", type=int, default=300, help="in train/ (default: %(default)s)")
    draw.add_argument("--val-images", type=int, help="default: a third of --images")
    draw.add_argument("--dev-images", type=int, help="default: --images, up to 20")
    draw.add_argument("--seed", type=int, default=0)
    draw.set_defaults(run=_synthesize)

    fetch = commands.add_parser("download", help="fetch Armory's CARLA overhead data")
    fetch.add_argument("name", choices=[CARLA_FOLDER])
    fetch.add_argument("directory", type=Path)
    splits = ["train", "val", "dev", "test"]
    fetch.add_argument("--splits", nargs="+", choices=splits, default=splits[:3])
    fetch.add_argument("--dev-version", choices=["1.0.0", "2.0.1"], default="2.0.1")
    fetch.add_argument("--source", default=CARLA_SOURCE, metavar="URL", help="a mirror")
    fetch.set_defaults(run=_download)
    return parser


def _check(options: argparse.Namespace) -> int:
    summary = _summarize(options)
    if options.json:
        print(json.dumps(asdict(summary), indent=2))
    else:
        for line in _lines(summary):
            print(line.encode(errors="backslashreplace").decode())
        for error in summary.errors:
            print(f"Error: {options.annotations}: {error}", file=sys.stderr)
    return 2 if summary.errors else 0


def _summarize(options: argparse.Namespace) -> Summary:
    path, root = options.annotations, options.root
    value_range = checked_range(options.value_range) if options.value_range else None
    splits = {}
    if not (root or options.split):
        with suppress(UserError):  # checking it as one split reports that
            splits = find_splits(path)
    if splits:
        return check_splits(path, splits, value_range)
    modalities = options.modalities
    if root and not modalities:
        modalities = carla_modalities(root)
    return check_data(path, root, modalities, split=options.split, value_range=value_range)


def _lines(summary: Summary) -> list[str]:
    lines = _counts(summary)
    lines += [f"{count:9}  {name}" for name, count in summary.per_class.items()]
    if isinstance(summary, SummaryBySplit) and WHOLE not in summary.splits:
        for name, split in summary.splits.items():
            lines += [f"{name}: {line}" for line in _counts(split)]
    lines += [f"Warning: {warning}" for warning in summary.warnings]
    if isinstance(summary, SummaryBySplit) and summary.keys:
        lines += ["The keys for a run:", " \\\n".join(f"  {key}" for key in summary.keys)]
    return lines


def _counts(summary: Summary) -> list[str]:
    if summary.images is None:
        return []
    return [f"{summary.images} images, {summary.boxes} boxes, {summary.categories} categories"]


def _synthesize(options: argparse.Namespace) -> int:
    size = re.fullmatch(r"(\d+)x(\d+)", options.size.lower())
    if not size:
        raise UserError(f"--size {options.size} must be WIDTHxHEIGHT, such as 1280x960.")
    folder = synthesize(
        options.directory,
        width=int(size[1]),
        height=int(size[2]),
        images=options.images,
        val_images=options.val_images,
        dev_images=options.dev_images,
        seed=options.seed,
    )
    print(f"Synthetic scenes are in {folder}. Use them with paths.data_dir={options.directory}")
    return 0


def _download(options: argparse.Namespace) -> int:
    archives = carla_archives(options.splits, options.dev_version)
    download(archives, options.directory / CARLA_FOLDER, source=options.source)
    print(f"The data is in place. Use it with paths.data_dir={options.directory}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
