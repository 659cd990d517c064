"""`python -m mart.export`: save a run's detector as its own library does."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from mart.cli.messages import user_message
from mart.errors import UserError
from mart.runtime.streams import forgiving_output


@forgiving_output()
def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        _export(Path(os.path.expanduser(options.run)), options.path, options.trust)  # noqa: PTH111
    except Exception as error:
        message = str(error) if isinstance(error, OSError) else user_message(error)
        if message is None:
            raise
        print(f"mart.export: {message}", file=sys.stderr)
        return 2
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mart.export",
        description="Save a detector as its own library does, so that it runs without mart.",
    )
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run folder, for its final weights, or a file such as RUN/checkpoints/best.ckpt",
    )
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a new name: a .pt for ultralytics, a folder for transformers, and else a .pth, .pt "
        "or .safetensors for a state dict",
    )
    parser.add_argument(
        "trust",
        nargs="?",
        choices=["trust_code=true", "trust_code=false"],
        type=str.lower,
        metavar="trust_code=true",
        help="let the run's config name code that isn't mart's",
    )
    return parser


def _export(run: Path, destination: str, trust: str | None) -> None:
    # These import torch, which the help doesn't wait for.
    from mart.assembly.loading import open_detector
    from mart.assembly.start import weights_file
    from mart.assembly.trust import Trust
    from mart.detectors.exporting import plan_export, unused_path, write_export
    from mart.runtime.console import collected_warnings

    weights, path = weights_file(run), unused_path(destination)
    checkpoints = weights.parent.resolve()
    if checkpoints.name == "checkpoints" and path.resolve().is_relative_to(checkpoints):
        raise UserError(f"{path} lies among the run's own checkpoints. Choose another folder.")
    with collected_warnings():
        detector = open_detector(
            run, Trust(everything=trust == "trust_code=true"), as_in_its_run=True
        )
        export = plan_export(detector)
        write_export(export, path)
        print(f"Saved {weights} to {path}, as {export.kind}. This opens it:\n")
        print(textwrap.indent(export.usage(path), "    "))
    if run.is_dir() and not (run / "results.json").is_file():
        print(f"\nWarning: {run} is unfinished, so these are the weights that it last saved.")
    for sentence in export.left_out:
        print(f"\nWarning: {sentence}")


if __name__ == "__main__":
    sys.exit(main())
