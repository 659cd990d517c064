"""`python -m mart.data`: check, synthesize or download a data set."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mart.data.checks.dry_read import Findings, FindingsBySplit, check_data, check_splits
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
    path, root, splits = options.annotations, options.root, {}
    value_range = options.value_range and checked_range(options.value_range)
    if not (root or options.split):
        with suppress(UserError):  # checking it as one split reports that
            splits = find_splits(path)
    findings: Findings
    if splits:
        findings = check_splits(path, splits, value_range)
    else:
        modalities = options.modalities or (carla_modalities(root) if root else None)
        findings = check_data(path, root, modalities, split=options.split, value_range=value_range)
    if options.json:
        print(json.dumps(asdict(findings), indent=2))
        return 2 if findings.errors else 0
    lines = _counts(findings)
    lines += [f"{count:9}  {name}" for name, count in findings.per_class.items()]
    if isinstance(findings, FindingsBySplit) and WHOLE not in findings.splits:
        lines += [f"{name}: {n}" for name, each in findings.splits.items() for n in _counts(each)]
    lines += [f"Warning: {warning}" for warning in findings.warnings]
    if isinstance(findings, FindingsBySplit) and findings.keys:
        lines += ["The keys for a run:", " \\\n".join(f"  {key}" for key in findings.keys)]
    for line in lines:
        print(line.encode(errors="backslashreplace").decode())
    for error in findings.errors:
        print(f"Error: {options.annotations}: {error}", file=sys.stderr)
    return 2 if findings.errors else 0


def _counts(findings: Findings) -> list[str]:
    if findings.images is None:
        return []
    return [f"{findings.images} images, {findings.boxes} boxes, {findings.categories} categories"]


def _synthesize(options: argparse.Namespace) -> int:
    if not (size := re.fullmatch(r"(\d+)x(\d+)", options.size.lower())):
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
