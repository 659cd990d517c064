"""The files that make up one image: colours, and CARLA's depth, mask and corners."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from mart.data.images import read_levels
from mart.data.problems import Problems
from mart.errors import UserError
from mart.pixels import decode_depth, from_levels

_MASKS, _CORNERS, _DEPTH = "foreground_mask", "patch_metadata", "depth"


class ImageFolders:
    """`modalities` are sub-folders of `root`: one of colour pictures, then optionally `depth`."""

    def __init__(self, root: Path, modalities: Sequence[str] | None) -> None:
        if not root.is_dir():
            raise UserError(f"root={root} is no folder. Point it at the images.")
        given = [modalities] if isinstance(modalities, str) else modalities or [""]
        self.modalities = [str(folder) for folder in given]
        if self.modalities[1:] not in ([], [_DEPTH]):
            raise UserError(
                f"modalities={self.modalities} must name one folder of colour pictures, and "
                "optionally depth after it: [rgb] or [rgb,depth]."
            )
        self.root, self.colours = root, root / self.modalities[0]
        self._has_masks = (root / _MASKS).is_dir()
        self._has_corners = (root / _CORNERS).is_dir()

    def read(self, name: str, stated_size: tuple[int, int]) -> tuple[Tensor, dict[str, Tensor]]:
        """Give the float image, and its `perturbable_mask` and `patch_corners` if it has them."""
        colours = read_levels(self.colours / name, stated_size)
        size = colours.shape[2], colours.shape[1]
        image, extras = from_levels(colours.contiguous()), {}
        if len(self.modalities) > 1:
            image = torch.cat([image, decode_depth(read_levels(self.root / _DEPTH / name, size))])
        if self._has_masks:
            extras["perturbable_mask"] = read_levels(self.root / _MASKS / name, size).any(0).bool()
        if self._has_corners:
            extras["patch_corners"] = _read_corners(self._corners_path(name))
        return image, extras

    def note_missing(self, name: str, problems: Problems) -> bool:
        """Add this image's missing files to `problems`, and say whether there were any."""
        folders = [*self.modalities, *([_MASKS] if self._has_masks else [])]
        paths = [self.root / folder / name for folder in folders]
        paths += [self._corners_path(name)] if self._has_corners else []
        missing = [path for path in paths if not _is_file(path)]
        for path in missing:
            problems.add(
                "Missing files; check root and modalities", os.path.relpath(path, self.root)
            )
        return bool(missing)

    def _corners_path(self, name: str) -> Path:
        path = PurePosixPath(name)
        stems = path.name.partition(".")[0], path.stem
        options = [self.root / _CORNERS / path.parent / f"{stem}_coords.npy" for stem in stems]
        return options[0] if _is_file(options[0]) else options[1]


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on a name that is too long


def _read_corners(path: Path) -> Tensor:
    try:
        corners = np.asarray(np.load(path, allow_pickle=False), dtype=np.float32)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise UserError(f"{path} can't be read as a plain array of numbers ({error}).") from error
    if corners.shape != (4, 2) or not np.isfinite(corners).all():
        raise UserError(f"{path} must hold four finite (x, y) corners, not shape {corners.shape}.")
    return torch.from_numpy(corners)
