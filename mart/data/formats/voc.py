"""Read Pascal VOC: a folder with one XML file for each image."""

import re
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from mart.data.annotations import Table
from mart.data.checks.problems import DataError, Problems, unreadable
from mart.data.formats.folders import images_by_stem, list_files, picture_folder, stem_of
from mart.data.formats.listing import Listing
from mart.data.formats.split_lists import listed_stems
from mart.data.formats.text import (
    as_text,
    enclosing_box,
    is_set,
    read_bytes,
    tidy_name,
    to_number,
    to_size,
)

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LISTED_WITHOUT_XML = (
    "Listed pictures without an XML file; give each one, with no <object> if it shows none, or "
    "take it off the list"
)


def read_voc(
    folder: Path,
    names: list[str],
    root: Path | None,
    problems: Problems,
    listed: Path | None = None,
) -> Table:
    """Read XML files. A box has x = xmin and width = xmax - xmin. Classes count from 1, by name.

    Args:
        names: The XML files in `folder`.
        listed: A split's list, which chooses among them.
    """
    root = picture_folder(folder, root)
    listing = Listing()
    images = {} if root is None else images_by_stem(root, listing.warnings)
    if listed is None:  # a list names each file that it misses
        list_files(folder, [".xml"], problems)
    stems = {*images, *map(stem_of, names)}
    if listed is not None:
        stems = listed_stems(listed, root or folder, stems, problems, listing.warnings)
        names = [name for name in names if stem_of(name) in stems]
    unlabelled = stems - set(map(stem_of, names))
    for name in names:
        try:
            document = _parse(folder / name)
            size = _size(document)
            image = _image_name(name, _text(document, "filename"), images)
        except ValueError as error:
            problems.add(unreadable("image"), f"{name} ({error})")
            continue
        listing.add_image(image, size)
        unlabelled.discard(stem_of(image))
        objects = _children(document, "object")
        inside = {id(part) for element in objects for part in element.iter()}
        outside = {_tag(each) for each in document.iter() if id(each) not in inside}
        if "bndbox" in outside:
            problems.add("Files with a <bndbox> outside an <object> of the <annotation>", name)
        elif "object" in outside:
            problems.add("Files with an <object> that is no child of the <annotation>", name)
        for number, element in enumerate(objects, start=1):
            try:
                difficult = is_set(_text(element, "difficult"))
                place = f"{name} object", number
                listing.add_box(*_read_object(element), place, difficult=difficult)
            except ValueError as error:
                problems.add(unreadable("annotation"), f"{name} object {number} ({error})")
    for stem in sorted(unlabelled):
        picture = images[stem][0] if stem in images else stem
        if listed is None:
            listing.warnings.add("Pictures without an XML file; they are left out", picture)
        else:
            problems.add(_LISTED_WITHOUT_XML, picture)
    classes = sorted({str(kind) for kind in listing.classes})
    return listing.table(dict(enumerate(classes, start=1)), root=root)


def _parse(path: Path) -> Element:
    content = read_bytes(path)
    source: str | bytes
    try:
        # Editors change the encoding and leave the declaration.
        source = re.sub(r"\A\s*<\?xml[^>]*\?>", "", as_text(content, path))
    except DataError:
        source = content
    try:
        document: Element = ElementTree.fromstring(source)
    except DefusedXmlException as error:
        raise ValueError("it declares XML entities, which are not read") from error
    except (ParseError, LookupError) as error:
        raise ValueError(f"it is not valid XML: {error}") from error
    if _tag(document) != "annotation":
        raise ValueError(f"it holds <{_tag(document)}>, not VOC's <annotation>")
    return document


def _size(document: Element) -> tuple[int, int]:
    size = _child(document, "size")
    if size is None:
        return 0, 0
    return to_size(_text(size, "width")), to_size(_text(size, "height"))


def _image_name(xml_name: str, stated: str, images: dict[str, list[str]]) -> str:
    """The picture named like the XML file wins, since `<filename>` goes stale on renaming."""
    stated = stated.replace("\\", "/")
    namesakes = images.get(stem_of(xml_name), [])
    beside = str(PurePosixPath(xml_name).parent / PurePosixPath(stated).name)
    if beside in namesakes:
        return beside
    if len(namesakes) > 1:
        raise ValueError(f"it may belong to {' or '.join(namesakes)}; correct its <filename>")
    return namesakes[0] if namesakes else stated or f"{stem_of(xml_name)}.jpg"


def _read_object(element: Element) -> tuple[str, list[float]]:
    name, box = tidy_name(_text(element, "name")), _child(element, "bndbox")
    if not name or box is None:
        raise ValueError("it has no <bndbox>" if name else "it has no <name>")
    missing = [corner for corner in _CORNERS if not _text(box, corner)]
    if missing:
        raise ValueError(f"it has no <{missing[0]}>")
    left, top, right, bottom = (to_number(_text(box, corner)) for corner in _CORNERS)
    return name, enclosing_box([left, top, right - left, bottom - top], _rotation(element))


def _rotation(element: Element) -> str:
    """Give the degrees that CVAT writes among an object's attributes, if any."""
    attributes = (each for each in element.iter() if _tag(each) == "attribute")
    values = (_text(a, "value") for a in attributes if _text(a, "name").lower() == "rotation")
    return next(values, "")


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _children(parent: Element, tag: str) -> list[Element]:
    return [child for child in parent if _tag(child) == tag]


def _child(parent: Element, tag: str) -> Element | None:
    found = _children(parent, tag)
    if len(found) > 1:
        raise ValueError(f"it has <{tag}> twice")
    return found[0] if found else None


def _text(parent: Element, tag: str) -> str:
    child = _child(parent, tag)
    text = "" if child is None else (child.text or "").strip()
    # VOC's word for a pose that is not known, which tools put into other fields too.
    return "" if text.lower() == "unspecified" and tag != "name" else text
