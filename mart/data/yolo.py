"""Read YOLO labels: for each picture a text file, with a box on each line."""

from pathlib import Path, PurePosixPath

from mart.data.annotations import Table
from mart.data.folders import images_by_stem, list_files, stem_of
from mart.data.images import upright_size
from mart.data.listing import Listing
from mart.data.problems import DataError, Problems, unreadable
from mart.data.text import read_text, to_number
from mart.data.yolo_layout import NAME_LISTS, YoloLayout
from mart.errors import UserError

# Boxes may reach a little outside their picture; numbers beyond this are pixels.
_LARGEST_SHARE = 2


def read_yolo(layout: YoloLayout, problems: Problems) -> Table:
    """A picture without a label file has no objects. A class's id is its number in the files."""
    listing = Listing()
    for images, labels in layout.folders:
        pictures = images_by_stem(images)
        files = {stem_of(name): name for name in label_files(labels)}
        if not pictures:
            advice = "YOLO boxes are shares of a picture's size, so give the image folder as root."
            raise DataError(images, [f"It holds no pictures. {advice}"])
        if not files.keys() & pictures.keys():
            raise DataError(labels, [f"No label file here is named like a picture in {images}."])
        for stem in sorted(files.keys() - pictures.keys()):
            problems.add("Label files without a picture", files[stem])
        for stem, names in pictures.items():
            if len(names) > 1:
                problems.add("Pictures that would share a label file", " and ".join(names))
            try:
                size = upright_size(images / names[0])
                text = read_text(labels / files[stem]) if stem in files else ""
            except UserError as error:
                problems.add(unreadable("image"), str(error))
                continue
            listing.add_image(names[0], size)
            if stem in files:
                _add_boxes(text, files[stem], size, layout, listing, problems)
            else:
                listing.oddities.add(
                    "Pictures without a label file; they have no objects", names[0]
                )
    if layout.names is None:
        listing.oddities.add(
            "Classes named by their numbers", "there is no data.yaml or classes.txt"
        )
    names_by_id = layout.names or {int(n): str(n) for n in sorted(set(listing.classes))}
    return listing.table(names_by_id, states_sizes=False)


def label_files(folder: Path) -> list[str]:
    names = list_files(folder, [".txt"])
    return [name for name in names if PurePosixPath(name).name not in NAME_LISTS]


def _add_boxes(
    text: str,
    name: str,
    size: tuple[int, int],
    layout: YoloLayout,
    listing: Listing,
    problems: Problems,
) -> None:
    for number, line in enumerate(text.splitlines(), start=1):
        words = line.split()[:5] if layout.has_keypoints else line.split()
        if not words or words[0].startswith("#"):
            continue
        try:
            kind, shares = _read_line(words)
        except ValueError as error:
            problems.add(unreadable("annotation"), f"{name} line {number} ({error})")
            continue
        if len(words) > 5:
            listing.oddities.add("Lines read as polygons; their bounding boxes are used", name)
        box = [share * side for share, side in zip(shares, size * 2, strict=True)]
        listing.add_box(kind, box, place=(f"{name} line", number))


def _read_line(words: list[str]) -> tuple[int, list[float]]:
    """Give the class, and xywh as shares of the picture."""
    if len(words) < 5 or len(words) % 2 == 0:
        raise ValueError(f"it has {len(words)} fields, not: class x_centre y_centre width height")
    kind, *values = map(to_number, words)
    if not (0 <= kind < 2**31 and kind.is_integer()):
        raise ValueError(f"its class is {words[0]}")
    if not all(abs(value) <= _LARGEST_SHARE for value in values):
        raise ValueError("its numbers must be shares of the picture, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        return int(kind), [x - width / 2, y - height / 2, width, height]
    xs, ys = values[::2], values[1::2]
    return int(kind), [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
