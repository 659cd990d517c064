"""Draw a kept example: its boxes, and labels that hide no other label."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from PIL import Image, ImageDraw

from mart.errors import UserError
from mart.report.text import one_line
from mart.storage.examples import Example, ExampleBox, ExamplePanel

_COLOURS = {"found": "#1fd160", "missed": "#ffd60a", "mislabelled": "#38bdf8"}
_INVENTED = "#ff4d6d"
_GAP, _TITLE_HEIGHT, _SHORTEST_WIDTH = 8, 20, 480  # pixels
_LABEL_HEIGHTS_IN_A_WIDTH = 30
_LETTER_WIDTH = 0.62  # as a share of the label's height
_LONGEST_NAME, _MOST_LABELS = 18, 20


@dataclass
class Label:
    """A box's caption and its place, in pixels of the full image."""

    text: str
    verdict: str
    left: float
    top: float
    width: float
    height: float

    def overlaps(self, other: "Label") -> bool:
        sideways = other.left - self.width < self.left < other.left + other.width
        return sideways and abs(self.top - other.top) < self.height


def caption_of(box: ExampleBox) -> str:
    if box.score is None:
        return box.class_name
    return f"{box.class_name} {box.score:.2f}"


def place_labels(boxes: Sequence[ExampleBox], size: tuple[int, int]) -> list[Label]:
    """Label the boxes in their order, above or else below, for as long as there is room."""
    labels: list[Label] = []
    for box in boxes:
        if len(labels) == _MOST_LABELS:
            break
        for label in _possible_labels(box, size):
            if not any(map(label.overlaps, labels)):
                labels.append(label)
                break
    return labels


def _possible_labels(box: ExampleBox, size: tuple[int, int]) -> Iterator[Label]:
    """Give the label above the box, and then below it. Both lie inside the image."""
    if len(box.class_name) > _LONGEST_NAME:
        box = replace(box, class_name=f"{box.class_name[: _LONGEST_NAME - 3]}...")
    image_width, image_height = size
    box_left, box_top, _, box_bottom = box.box
    text, height = caption_of(box), image_width / _LABEL_HEIGHTS_IN_A_WIDTH
    width = _LETTER_WIDTH * height * len(text)
    left = max(min(box_left, image_width - width), 0)
    for wanted_top in (box_top - height, box_bottom):
        top = max(min(wanted_top, image_height - height), 0)
        yield Label(text, box.verdict, left, top, width, height)


def side_by_side(example: Example) -> Image.Image:
    """The clean image on the left and the attacked one on the right, with their boxes."""
    clean, attacked = _draw(example, example.clean), _draw(example, example.attacked)
    width, height = attacked.size
    picture = Image.new("RGB", (2 * width + _GAP, height + _TITLE_HEIGHT), "white")
    for left, title, panel in (0, "clean", clean), (width + _GAP, example.attack, attacked):
        picture.paste(panel, (left, _TITLE_HEIGHT))
        ImageDraw.Draw(picture).text((left + 2, 2), one_line(title), fill="black", font_size=14)
    return picture


def _draw(example: Example, panel: ExamplePanel) -> Image.Image:
    try:
        stored = io.BytesIO(base64.b64decode(panel.jpeg))
        picture = Image.open(stored, formats=["JPEG"]).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(
            f"The picture of {example.file_name} in the attack's examples/ is damaged ({error})."
        ) from error
    if picture.width < _SHORTEST_WIDTH:  # room for the names
        height = _SHORTEST_WIDTH * picture.height // picture.width
        picture = picture.resize((_SHORTEST_WIDTH, height))

    scale, pen = picture.width / example.size[0], ImageDraw.Draw(picture)
    for box in panel.boxes:
        x1, y1, x2, y2 = (scale * side for side in box.box)
        corners = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)  # Pillow needs them in order
        pen.rectangle(corners, outline=_COLOURS.get(box.verdict, _INVENTED), width=2)
    for label in place_labels(panel.boxes, example.size):
        pen.text(
            (scale * label.left, scale * label.top),
            one_line(label.text),
            fill=_COLOURS.get(label.verdict, _INVENTED),
            font_size=0.9 * scale * label.height,
            stroke_width=1,
            stroke_fill="black",
        )
    return picture
