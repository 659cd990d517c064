"""`python -m mart.data`: check, synthesize or download a data set."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from mart.data.check import check_data
from mart.data.download import CARLA_SOURCE, carla_archives, download
from mart.data.synthetic import CARLA_FOLDER, synthesize
from mart.errors import UserError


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
    check.add_argument("annotations", type=Path, help="COCO JSON, a VOC or YOLO folder, data.yaml")
    check.add_argument("--root", type=Path, help="the image folder; every picture is decoded")
    check.add_argument("--modalities", nargs="+", help="its sub-folders, such as: rgb depth")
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
    root, modalities = options.root, options.modalities
    if root and not modalities and (root / "rgb").is_dir() and (root / "depth").is_dir():
        modalities = ["rgb"]  # CARLA's layout
    findings = check_data(options.annotations, root, modalities)
    if options.json:
        print(json.dumps(asdict(findings), indent=2))
        return 2 if findings.errors else 0
    lines = []
    if findings.images is not None:
        lines = [
            f"{findings.images} images, {findings.boxes} boxes, {findings.categories} categories"
        ]
    lines += [f"{count:9}  {name}" for name, count in findings.per_class.items()]
    lines += [f"Warning: {warning}" for warning in findings.warnings]
    for line in lines:
        print(line.encode(errors="backslashreplace").decode())
    for error in findings.errors:
        print(f"Error: {options.annotations}: {error}", file=sys.stderr)
    return 2 if findings.errors else 0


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
