"""The files that make up one image: colours, and CARLA's depth, mask and corners."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from mart.data.checks.problems import Problems
from mart.data.images import ValueRange, read_levels
from mart.errors import UserError
from mart.pixels import decode_depth

_MASKS, _CORNERS, _DEPTH = "foreground_mask", "patch_metadata", "depth"
_CARLA_TEST_SPLITS = ("dev", "hallucination", "disappearance")


class PatchArea(TypedDict, total=False):
    """The keys of a `Target` that come from CARLA's folders, as far as `root` has those."""

    perturbable_mask: Tensor
    patch_corners: Tensor


class ImageFolders:
    """Finds and reads an image's files under `root`.

    `modalities` are sub-folders of `root`: one of colour pictures, then optionally `depth`.
    """

    def __init__(
        self, root: Path, modalities: Sequence[str] | None, value_range: ValueRange | None = None
    ) -> None:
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
        self.value_range = value_range
        self._has_masks = (root / _MASKS).is_dir()
        self._has_corners = (root / _CORNERS).is_dir()

    def stored(
        self, name: str, stated_size: tuple[int, int], frame: int | None = None
    ) -> tuple[Tensor, PatchArea]:
        """Read one image: uint8 (3, H, W), or with depth float32 (4, H, W)."""
        image = read_levels(self.colours / name, stated_size, self.value_range, frame)
        area: PatchArea = {}
        size = image.shape[2], image.shape[1]
        if len(self.modalities) > 1:
            depth = decode_depth(read_levels(self.root / _DEPTH / name, size, frame=frame))
            image = torch.cat([as_float(image), depth])
        if self._has_masks:
            # With this range, a 16-bit mask's ones aren't rounded to black.
            mask = read_levels(self.root / _MASKS / name, size, (0, 1), frame)
            area["perturbable_mask"] = mask.any(0).bool()
        if self._has_corners:
            area["patch_corners"] = _read_corners(self._corners_path(name))
        return image, area

    def depth_eps_m(self, name: str) -> float | None:
        """Give the metres by which Armory lets this patch's depth move, or None for other data."""
        split = self.root.resolve().name
        if not (len(self.modalities) > 1 and self._has_corners and split in _CARLA_TEST_SPLITS):
            return None
        is_far = split == "hallucination" or (split == "dev" and name.startswith("1"))
        return 3.0 if is_far else 0.03

    def note_missing(self, name: str, problems: Problems) -> bool:
        """Add this image's missing files to `problems`, and say whether there were any."""
        paths = [self.root / folder / name for folder in self.modalities]
        if self._has_masks:
            paths.append(self.root / _MASKS / name)
        if self._has_corners:
            paths.append(self._corners_path(name))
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


def carla_modalities(root: Path) -> list[str] | None:
    """Give the `modalities` of a folder in CARLA's layout, and None for any other."""
    return ["rgb"] if (root / "rgb").is_dir() and (root / _DEPTH).is_dir() else None


def as_float(image: Tensor) -> Tensor:
    # Dividing the integers would take a second float copy.
    return image if image.is_floating_point() else image.float().div_(255)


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
