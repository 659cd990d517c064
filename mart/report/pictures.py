"""A kept example as one picture."""

import base64
import io
from typing import Any

from PIL import Image, ImageDraw

from mart.errors import UserError
from mart.report.labels import place_labels
from mart.report.text import one_line

_COLOURS = {"found": "#1fd160", "missed": "#ffd60a", "mislabelled": "#38bdf8"}
_INVENTED = "#ff4d6d"
_GAP, _TITLE_HEIGHT, _SHORTEST_WIDTH = 8, 20, 480


def side_by_side(example: dict[str, Any], attack: str) -> Image.Image:
    """The clean image on the left and the attacked one on the right, with their boxes."""
    panels = {"clean": _panel(example, "clean"), attack: _panel(example, "attacked")}
    width, height = panels[attack].size
    picture = Image.new("RGB", (2 * width + _GAP, height + _TITLE_HEIGHT), "white")
    for place, (title, panel) in enumerate(panels.items()):
        left = place * (width + _GAP)
        picture.paste(panel, (left, _TITLE_HEIGHT))
        ImageDraw.Draw(picture).text((left + 2, 2), one_line(title), fill="black", font_size=14)
    return picture


def _panel(example: dict[str, Any], key: str) -> Image.Image:
    try:
        stored = io.BytesIO(base64.b64decode(example[key]["jpeg"]))
        panel = Image.open(stored, formats=["JPEG"]).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(
            f"The picture of {example['file_name']} in the attack's examples/ is damaged ({error})."
        ) from error
    if panel.width < _SHORTEST_WIDTH:  # room for the names
        panel = panel.resize((_SHORTEST_WIDTH, _SHORTEST_WIDTH * panel.height // panel.width))
    scale, pen = panel.width / example["size"][0], ImageDraw.Draw(panel)
    for each in example[key]["boxes"]:
        xs, ys = (sorted(scale * side for side in each["box"][first::2]) for first in (0, 1))
        colour = _COLOURS.get(each["verdict"], _INVENTED)
        pen.rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour, width=2)
    for label in place_labels(example[key]["boxes"], example["size"]):
        pen.text(
            (scale * label.left, scale * label.top),
            one_line(label.text),
            fill=_COLOURS.get(label.verdict, _INVENTED),
            font_size=0.9 * scale * label.height,
            stroke_width=1,
            stroke_fill="black",
        )
    return panel
