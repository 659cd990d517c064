"""Write synthetic scenes in the layout of Armory's CARLA overhead data."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mart.data.sources.street_drawing import PEDESTRIAN, VEHICLE, StreetScene, draw_scene
from mart.errors import UserError, first_few, require_int
from mart.pixels import DEPTH_RANGE_M, encode_depth, to_array
from mart.storage.files import file_sha256, write_json

CARLA_FOLDER = "carla_over_obj_det"
_MARKER = "SYNTHETIC.txt"
_SMALLEST_SIDE = 48


def synthesize(
    directory: str | Path,
    *,
    width: int = 192,
    height: int = 144,
    images: int = 300,
    val_images: int | None = None,
    dev_images: int | None = None,
    seed: int = 0,
) -> Path:
    """Draw `train/`, `val/` and `dev/` into `directory/carla_over_obj_det/`, and give that folder.

    It appears whole or not at all. Scenes there are replaced, unless a file was added or changed.

    Args:
        images: In `train/`. By default `val/` has a third as many, and `dev/` as many, up to 20.
    """
    require_int("width", width, minimum=_SMALLEST_SIDE)
    require_int("height", height, minimum=_SMALLEST_SIDE)
    require_int("seed", seed, minimum=0)
    counts = {"train": require_int("images", images, minimum=1)}
    counts["val"] = max(images // 3, 1) if val_images is None else val_images
    counts["dev"] = min(images, 20) if dev_images is None else dev_images
    destination = Path(directory) / CARLA_FOLDER
    try:
        _require_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".drawing-", dir=destination.parent) as scratch:
            staged = Path(scratch) / CARLA_FOLDER
            for number, (split, count) in enumerate(counts.items()):
                require_int(f"{split}_images", count, minimum=1)
                _write_split(staged / split, count, (width, height), [seed, number])
            note = "Drawn by mart.data.synthesize. This is not CARLA."
            (staged / _MARKER).write_text("\n".join([note, *_checksums(staged), ""]), "utf-8")
            shutil.rmtree(destination, ignore_errors=True)
            staged.rename(destination)
    except OSError as error:
        raise UserError(f"{destination} can't be written: {error.strerror}.") from error
    return destination


def _require_replaceable(folder: Path) -> None:
    """Refuse a folder with any file that its marker doesn't list under the same checksum."""
    marker = folder / _MARKER
    if marker.is_file():
        drawn = set(marker.read_text("utf-8", errors="replace").splitlines())
        others = [line.partition("  ")[2] for line in _checksums(folder) if line not in drawn]
    else:
        others = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if others:
        raise UserError(
            f"{folder} holds data that is not synthetic, or that its {_MARKER} doesn't list: "
            f"{first_few(others)}. Choose another folder, or move this one away."
        )


def _checksums(folder: Path) -> list[str]:
    lines = []
    for path in sorted(folder.rglob("*")):
        if path != folder / _MARKER and (path.is_symlink() or not path.is_dir()):
            is_plain = path.is_file() and not path.is_symlink()
            name = path.relative_to(folder).as_posix()
            lines.append(f"{file_sha256(path) if is_plain else 'link'}  {name}")
    return lines


def _write_split(folder: Path, count: int, size: tuple[int, int], seed: list[int]) -> None:
    has_patch = folder.name == "dev"
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for index in range(count):
        rng = np.random.default_rng([*seed, index])
        scene = draw_scene(rng, *size, patch=has_patch)
        image_id = 10_000_000 * (seed[1] + 1) + 1000 * index + int(rng.integers(1000))  # scattered
        _write_pictures(folder, str(image_id), scene, has_patch=has_patch)
        images.append(
            {"id": image_id, "file_name": f"{image_id}.png", "width": size[0], "height": size[1]}
        )
        for drawn in scene.objects:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": drawn.category,
                    "bbox": drawn.box,
                    "area": drawn.area,
                    "iscrowd": 0,
                    "segmentation": [drawn.outline.ravel().round(1).tolist()],
                }
            )
    content = {
        "info": {"description": "Synthetic overhead street scenes", "synthetic": True},
        "categories": [
            {"id": PEDESTRIAN, "name": "pedestrian"},
            {"id": VEHICLE, "name": "vehicle"},
        ],
        "videos": [],
        "images": images,
        "annotations": annotations,
    }
    write_json(folder / "kwcoco_annotations.json", content)


def _write_pictures(folder: Path, stem: str, scene: StreetScene, *, has_patch: bool) -> None:
    depth = encode_depth(torch.from_numpy(scene.depth_m / DEPTH_RANGE_M)[None])
    pictures = {"rgb": scene.colours, "depth": to_array(depth)}
    if has_patch:
        pictures["foreground_mask"] = np.repeat(scene.patch_mask[..., None] * np.uint8(255), 3, 2)
        (folder / "patch_metadata").mkdir(parents=True, exist_ok=True)
        np.save(folder / "patch_metadata" / f"{stem}_coords.npy", scene.patch_corners)
    for name, pixels in pictures.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name / f"{stem}.png", compress_level=1)
