"""A page that has the patch at its physical size. Lengths are centimetres from the top left."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from mart.pixels import to_array

DEFAULT_WIDTH_CM = 15.0

_CM_PER_INCH = 2.54
_A4_WIDTH, _A4_HEIGHT = 21.0, 29.7
_WIDEST_ON_A4 = 18.0
# With these, nothing is cut off where the A4 page is printed at its true size on Letter paper.
_MARGIN, _TEXT_TOP, _RULER_TOP, _PATCH_TOP = 1.5, 2.4, 6.9, 8.6
_RULER_CM = 10
_MARK_GAP, _MARK_END = 0.2, 0.6
_LINE_CHARACTERS = 105
# Readers and printers smooth a coarse picture, so each of its pixels is stored as a block.
_LEAST_STORED_SIDE = 1024


def print_pdf(
    picture: Tensor, *, size: float, width_cm: float | None, classes: Sequence[str]
) -> bytes:
    """Give a PDF with the patch at `width_cm`, crop marks, a ruler and instructions.

    Args:
        picture: uint8 (3, h, w), or (4, h, w) with an opacity. If it is oblong, `width_cm` and
            `size` are those of its longer side.
        size: The patch's side as a share of the diagonal of an object's box.
        classes: The names of those that it was tested on. Empty stands for all.
    """
    width = DEFAULT_WIDTH_CM if width_cm is None else width_cm
    growth = max(width - _WIDEST_ON_A4, 0)
    page_width, page_height = _A4_WIDTH + growth, _A4_HEIGHT + growth
    paper = "A4 or Letter paper"
    if growth:
        paper = f"{page_width:g} x {page_height:g} cm of paper or as a poster (A4 is too small)"
    title = f"Test patch for {', '.join(classes) or 'all classes'}"
    notes = _notes(picture, size, width, paper, is_default=width_cm is None)

    file = io.BytesIO()
    # A user's own style could crop the page, and so change what a printer makes of it.
    with matplotlib.style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(page_width / _CM_PER_INCH, page_height / _CM_PER_INCH))
        page = figure.add_axes((0, 0, 1, 1))
        _draw_text(page, title, notes)
        _draw_ruler(page)
        _draw_patch(page, picture, width)
        page.set(xlim=(0, page_width), ylim=(page_height, 0))
        page.set_axis_off()
        metadata = {"Title": title, "Subject": " ".join(notes), "CreationDate": None}
        figure.savefig(file, format="pdf", metadata=metadata)
    return file.getvalue()


def _notes(
    picture: Tensor, size: float, width: float, paper: str, *, is_default: bool
) -> list[str]:
    wide = "high" if picture.shape[1] > picture.shape[2] else "wide"
    default = ", since no width_cm was given" if is_default else ""
    holes = " Cut away what is transparent." if len(picture) > 3 else ""
    return [
        f"The patch is {width:g} cm {wide}{default}. It suits an object whose box has a diagonal "
        f"of {round(width / size, 1):g} cm as the camera sees it. For another object, set width_cm "
        f"to {size:g} times its diagonal.",
        f"Print at actual size (100%) on {paper}, and check that the ruler is {_RULER_CM} cm long. "
        f"Cut along the marks, and put the patch upright on the middle of the object.{holes}",
        "The test was a simulation: the patch was pasted into pictures, and nothing was printed or "
        "photographed. A print may do more or less harm.",
    ]


def _draw_text(page: Axes, title: str, notes: Sequence[str]) -> None:
    heading = title if len(title) <= 60 else f"{title[:57]}..."
    heading = " ".join(heading.split())
    page.text(_MARGIN, _TEXT_TOP, heading, size=12, weight="bold", va="top", parse_math=False)
    body = "\n".join(textwrap.fill(note, _LINE_CHARACTERS) for note in notes)
    page.text(_MARGIN, _TEXT_TOP + 0.8, body, size=8.5, linespacing=1.4, va="top")


def _draw_ruler(page: Axes) -> None:
    page.hlines(_RULER_TOP, _MARGIN, _MARGIN + _RULER_CM, color="black", linewidth=0.5)
    for step, length in (1, 0.15), (5, 0.25), (10, 0.4):
        ticks = [_MARGIN + mm / 10 for mm in range(0, 10 * _RULER_CM + 1, step)]
        page.vlines(ticks, _RULER_TOP, _RULER_TOP + length, color="black", linewidth=0.4)
    for cm in range(_RULER_CM + 1):
        page.text(_MARGIN + cm, _RULER_TOP + 0.5, str(cm), size=7, ha="center", va="top")
    page.text(_MARGIN + _RULER_CM + 0.3, _RULER_TOP + 0.5, "cm", size=7, va="top")


def _draw_patch(page: Axes, picture: Tensor, width: float) -> None:
    _, rows, columns = picture.shape
    side = max(rows, columns)
    left, right = _MARGIN, _MARGIN + width * columns / side
    top, bottom = _PATCH_TOP, _PATCH_TOP + width * rows / side
    block = math.ceil(_LEAST_STORED_SIDE / side)
    picture = picture.repeat_interleave(block, dim=1).repeat_interleave(block, dim=2)
    # With "none", the PDF holds the very pixels.
    extent = (left, right, bottom, top)
    page.imshow(to_array(picture), extent=extent, interpolation="none", aspect="auto")
    for x, outwards_x in (left, -1), (right, 1):
        for y, outwards_y in (top, -1), (bottom, 1):
            across = [x + outwards_x * _MARK_GAP, x + outwards_x * _MARK_END]
            down = [y + outwards_y * _MARK_GAP, y + outwards_y * _MARK_END]
            page.plot(across, [y, y], [x, x], down, color="black", linewidth=0.4, snap=False)
