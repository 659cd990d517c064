"""Choose the page of a file that holds several pictures, as a TIFF or a GIF may."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageSequence

from mart.errors import UserError

_THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF's NewSubfileType
_THUMBNAIL = 2  # a value of its older SubfileType


class _Page(NamedTuple):
    position: int  # among all the file's frames
    size: tuple[int, int]


class PageError(UserError):
    """Nothing says which page of a file is meant, or the file lacks that page."""


def turn_to_page(picture: Image.Image, frame: int | None, path: Path) -> None:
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
