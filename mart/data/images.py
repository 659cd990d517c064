"""Decode pictures of any kind that Pillow reads itself to 8-bit RGB.

That takes three choices: the page of a file that has several, whether to follow its EXIF rotation,
and which stored values become black and white.
"""

import struct
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from mart.data.checks.problems import limit
from mart.errors import UserError

ValueRange = tuple[float, float]  # the stored values that become black and white

# Pillow hands these to outside programs, or only recognises them.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_SUFFIXES = Image.registered_extensions()
_FORMATS = tuple(name for name in Image.ID if name not in _NOT_DECODED)
IMAGE_SUFFIXES = tuple(suffix for suffix, name in _SUFFIXES.items() if name in (*_FORMATS, "MPO"))
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error)
_TURNED, _TURNED_SIDEWAYS = range(2, 9), range(5, 9)  # EXIF orientations
_PIXELS_AT_ONCE = 2**20
_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType
_THUMBNAIL = 2  # a value of its older SubfileType


class _Page(NamedTuple):
    position: int  # among all the file's frames
    size: tuple[int, int]


class PageError(UserError):
    """Nothing says which page of a file is meant, or the file lacks that page."""


class SizeError(UserError):
    """A picture has another size than its annotation says."""


@dataclass(frozen=True)
class Header:
    """What a picture says of itself before it is decoded."""

    size: tuple[int, int]  # width and height as a viewer shows them
    turned: bool  # by its EXIF orientation
    sideways: bool  # so that its width and height swap
    deep: bool  # over 8 bits a channel


def read_levels(
    path: Path,
    size: tuple[int, int] = (0, 0),
    value_range: ValueRange | None = None,
    frame: int | None = None,
) -> Tensor:
    """Give uint8 (3, H, W), turned upright.

    Args:
        size: The annotation's width and height, or zeros. If only the picture as it is stored
            has this size, it is not turned.
        value_range: The values that become black and white; by default all that its type holds.
            An 8-bit picture is left as it is unless the range `fits_8_bits`.
        frame: Which page, from 0, if the file has several.
    """
    with _opened(path, frame) as stored:
        header = _header(stored)
        turn = header.turned
        if all(size) and size != header.size:
            # The size decides: a PNG may keep its EXIF behind the pixels, unseen in the header.
            turn = size != stored.size
        planes = [stored]
        if value_range:
            planes += _low_bytes(stored, path, frame)
        stored_size = stored.size
        if turn:
            for plane in planes:
                ImageOps.exif_transpose(plane, in_place=True)
        if all(size) and stored.size != size:
            raise SizeError(
                f"{path} is {stored_size[0]}x{stored_size[1]}, but its annotation says "
                f"{size[0]}x{size[1]}. Correct the annotation or the picture."
            )
        levels = np.empty((3, stored.height, stored.width), np.uint8)
        # In strips, because each step of a conversion would copy the whole picture.
        rows = max(1, _PIXELS_AT_ONCE // stored.width)
        for top in range(0, stored.height, rows):
            strip = 0, top, stored.width, min(top + rows, stored.height)
            values = _values([plane.crop(strip) for plane in planes])
            levels[:, top : top + rows] = _to_levels(values, value_range, path).transpose(2, 0, 1)
        return torch.from_numpy(levels)


def read_values(path: Path, frame: int | None = None) -> NDArray[Any]:
    """Give the values as the file holds them: (H, W, 1) or (H, W, 3), of the file's own type."""
    with _opened(path, frame) as picture:
        return _values([picture, *_low_bytes(picture, path, frame)])


def read_header(path: Path, frame: int | None = None) -> Header:
    with _opened(path, frame) as picture:
        return _header(picture)


def upright_size(path: Path) -> tuple[int, int]:
    """Give the width and height as a viewer shows them, read from the header alone."""
    return read_header(path).size


def white_of(values: NDArray[Any]) -> int:
    """Give the value that is white where no range is given."""
    if values.dtype == np.uint8:
        return 255
    if values.dtype.kind == "f":
        return 1
    return 65535


def fits_8_bits(value_range: ValueRange) -> bool:
    """Whether a range applies to 8-bit pictures.

    Any other is a sensor's range, from which an 8-bit picture has been scaled already.
    """
    low, high = value_range
    return low >= 0 and 1 < high <= 255


@contextmanager
def _opened(path: Path, frame: int | None) -> Iterator[ImageFile.ImageFile]:
    most_pixels = limit("MART_MAX_PIXELS")
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours stands in for it
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,  # given a name, Pillow garbles a plain TIFF that lies sideways
            _pillows_open()(file, formats=_FORMATS) as picture,
        ):
            _seek_page(picture, frame, path)
            if picture.width * picture.height > most_pixels:
                raise UserError(
                    f"{path} is {picture.width}x{picture.height}, over the limit of {most_pixels} "
                    "pixels. Set MART_MAX_PIXELS to allow more."
                )
            yield picture
    except UserError:
        raise
    except _DAMAGE as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{path} can't be read as a picture ({cause}). Replace it.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def _header(picture: ImageFile.ImageFile) -> Header:
    # Asking a PNG for its EXIF would decode all of it.
    has_exif = picture.format != "PNG" or "exif" in picture.info
    orientation = picture.getexif().get(ExifTags.Base.Orientation) if has_exif else None
    sideways = orientation in _TURNED_SIDEWAYS and picture.width != picture.height
    swap = sideways and picture.format != "TIFF"  # Pillow gives a TIFF upright by itself
    return Header(
        size=(picture.height, picture.width) if swap else picture.size,
        turned=orientation in _TURNED,
        sideways=sideways,
        deep=picture.mode.startswith(("I", "F")) or _has_deep_colours(picture),
    )


def _has_deep_colours(picture: ImageFile.ImageFile) -> bool:
    return bool(picture.tile) and _raw_mode(picture.tile[0].args)[:-1] in ("RGB;16", "RGBA;16")


def _raw_mode(decoder_arguments: object) -> str:
    """Give Pillow's name for the layout of the file's pixels, such as `RGB;16B`."""
    if isinstance(decoder_arguments, tuple) and decoder_arguments:
        return str(decoder_arguments[0])
    return str(decoder_arguments)


def _low_bytes(
    picture: ImageFile.ImageFile, path: Path, frame: int | None
) -> list[ImageFile.ImageFile]:
    """Give the low bytes of a picture with 16-bit colours as a second picture, or else nothing.

    Pillow keeps only the high bytes. Told the other byte order, it keeps the low ones.
    """
    if not _has_deep_colours(picture):
        return []
    with _opened(path, frame) as low:
        for position, tile in enumerate(low.tile):
            mode = _raw_mode(tile.args)
            other = mode[:-1] + ("L" if mode.endswith("B") else "B")
            arguments = (other, *tile.args[1:]) if isinstance(tile.args, tuple) else other
            low.tile[position] = tile._replace(args=arguments)
        low.load()
        return [low]


def _values(planes: list[Image.Image]) -> NDArray[Any]:
    """Give (H, W, 1 or 3) values, from a picture and perhaps its `_low_bytes`."""
    if planes[0].mode.startswith(("I", "F")):
        return np.asarray(planes[0])[..., None]
    high, *low = (
        np.asarray(each if each.mode == "RGB" else each.convert("RGB")) for each in planes
    )
    return high.astype(np.uint16) * 256 + low[0] if low else high


def _to_levels(values: NDArray[Any], value_range: ValueRange | None, path: Path) -> NDArray[Any]:
    if values.dtype == np.uint8 and not (value_range and fits_8_bits(value_range)):
        return values
    if np.isnan(values).any():
        raise UserError(f"{path} has values that are NaN. Replace them.")
    black, white = value_range or (0, white_of(values))
    if value_range is None and not (values.min() >= black and values.max() <= white):
        raise UserError(
            f"{path} has values outside 0 to {white}, such as {values.min():g} to "
            f"{values.max():g}. Set value_range=[low,high] to those that become black and white."
        )
    return ((values - float(black)) * (255 / (white - black))).round().clip(0, 255)


def _pillows_open() -> Callable[..., ImageFile.ImageFile]:
    """Give Pillow's own `Image.open`.

    Importing ultralytics replaces it with one that installs a package when it meets a bad picture.
    """
    return getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)


def _seek_page(picture: Image.Image, frame: int | None, path: Path) -> None:
    """Seek the page that `frame` counts from 0. A file of one page needs none, and ignores it."""
    # A camera's previews and an editor's layers are no pages.
    if picture.format in ("MPO", "PSD") or not getattr(picture, "is_animated", False):
        return
    pages = list(islice(_pages(picture), None if frame is None else max(frame + 1, 2)))
    if frame is None:
        # Not every writer marks its thumbnails, or the levels of a pyramid.
        pages = pages[:1] + [page for page in pages[1:] if not _is_far_smaller(page, pages[0])]
    if len(pages) < 2:
        picture.seek(pages[0].position if pages else 0)
    elif frame is None:
        raise PageError(
            f"{path} has {len(pages)} pages or frames, and nothing says which one is meant. Save "
            "each as a picture of its own, or give its COCO record a frame_index, from 0."
        )
    elif frame >= len(pages):
        raise PageError(
            f"{path} has {len(pages)} pages, but its record has frame_index {frame}. Pages "
            "count from 0."
        )
    else:
        picture.seek(pages[frame].position)


def _pages(picture: Image.Image) -> Iterator[_Page]:
    """Give each frame that is not marked as a thumbnail or mask."""
    if picture.format != "TIFF":  # seeking would decode each frame
        yield from (_Page(at, picture.size) for at in range(getattr(picture, "n_frames", 1)))
        return
    for position, frame in enumerate(ImageSequence.Iterator(picture)):
        tags = getattr(frame, "tag_v2", {})
        is_marked = int(tags.get(ExifTags.Base.NewSubfileType, 0)) & _THUMBNAIL_OR_MASK
        if not is_marked and tags.get(ExifTags.Base.SubfileType) != _THUMBNAIL:
            yield _Page(position, frame.size)


def _is_far_smaller(page: _Page, first: _Page) -> bool:
    return all(side <= (full + 1) // 2 for side, full in zip(page.size, first.size, strict=True))
