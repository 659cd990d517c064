"""Import ultralytics without the side effects that its import has."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from mart.detectors.adapters.temporary import with_attributes
from mart.errors import UserError


def import_tasks() -> Any:
    """Give the module `ultralytics.nn.tasks`.

    A plain import would look for the network, write a settings file and patch other libraries.
    """
    if "ultralytics.nn.tasks" not in sys.modules:
        quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
        with (
            tempfile.TemporaryDirectory() as folder,
            _environment(quiet | {"YOLO_CONFIG_DIR": folder}),
            with_attributes(torch, save=torch.save),
            with_attributes(Image, open=Image.open),  # its own installs a package on a bad picture
            np.printoptions(),
            warnings.catch_warnings(),
        ):
            try:
                import ultralytics.nn.tasks  # noqa: F401
            except ImportError as error:
                raise UserError(
                    f'model=yolo needs an extra: pip install ".[yolo]" ({error}).'
                ) from error
    return sys.modules["ultralytics.nn.tasks"]


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these inside the block, and afterwards undo all changes, also those of the block."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
