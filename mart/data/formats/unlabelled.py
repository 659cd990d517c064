"""Pictures without annotations, listed as a data set with no boxes and no classes."""

from pathlib import Path

from mart.data.annotations import Annotations, assemble
from mart.data.checks.problems import Problems, unreadable
from mart.data.formats.folders import list_files
from mart.data.formats.listing import Listing
from mart.data.images import IMAGE_SUFFIXES, upright_size
from mart.errors import UserError

_OTHER_PICTURES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw")


def list_pictures(path: Path) -> Annotations:
    """`path` is a folder of pictures, or one picture."""
    listing, problems = Listing(), Problems()
    folder = path if path.is_dir() else path.parent
    names = list_files(path, IMAGE_SUFFIXES, listing.oddities) if path.is_dir() else [path.name]
    if not names:
        raise UserError(f"root={path} holds no pictures that Pillow reads, such as JPEG or PNG.")
    for name in names:
        try:
            listing.add_image(name, upright_size(folder / name))
        except UserError as error:
            problems.add(unreadable("image"), str(error))
    for name in list_files(path, _OTHER_PICTURES):
        listing.oddities.add("Pictures that Pillow can't decode; they are left out", name)
    return assemble(listing.table({}, root=folder, states_sizes=False), path, problems)
