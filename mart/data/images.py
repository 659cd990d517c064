"""Decode pictures of any common kind to 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from mart.data.limits import limit
from mart.errors import UserError

# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".gif")
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def read_levels(path: Path, size: tuple[int, int] = (0, 0)) -> Tensor:
    """Give uint8 (3, H, W).

    Args:
        size: The annotation's width and height, or zeros. EXIF rotation is applied only if that
            makes the picture agree with it.
    """
    with _opened(path) as stored:
        picture = stored
        if all(size) and picture.size != size:
            picture = ImageOps.exif_transpose(picture)
            if picture.size != size:
                raise UserError(
                    f"{path} is {stored.width}x{stored.height}, but its annotation says "
                    f"{size[0]}x{size[1]}. Correct the annotation or the picture."
                )
        return torch.from_numpy(np.array(_to_rgb(picture, path))).permute(2, 0, 1)


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height as a viewer shows them, read from the header alone."""
    with _opened(path) as picture:
        # Asking a PNG for its EXIF would decode all of it.
        has_exif = picture.format != "PNG" or "exif" in picture.info
        sideways = has_exif and picture.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return (picture.height, picture.width) if sideways else picture.size


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    most_pixels = limit("MART_MAX_PIXELS")
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours stands in for it
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=_FORMATS) as picture,
        ):
            if picture.width * picture.height > most_pixels:
                raise UserError(
                    f"{path} is {picture.width}x{picture.height}, over the limit of {most_pixels} "
                    "pixels. Set MART_MAX_PIXELS to allow more."
                )
            yield picture
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"{path} can't be read as a picture ({error}). Replace it.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def _to_rgb(picture: Image.Image, path: Path) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)
        top = 1.0 if picture.mode == "F" else 65535.0
        if not (values.min() >= 0 and values.max() <= top):
            raise UserError(f"{path} has values outside 0 to {top:g}. Save it with 8 or 16 bits.")
        picture = Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    return picture.convert("RGB")
