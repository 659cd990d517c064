"""`print.pdf`, measured by the numbers in the file."""

import re
import struct
import warnings
import zlib
from io import BytesIO

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from mart.attacks.methods.standard_patch.printing import print_pdf

CM = 72 / 2.54
PICTURE = torch.randint(256, (3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


def printed(picture=PICTURE, width_cm=12.5, classes=("vehicle",)):
    return print_pdf(picture, size=0.2, width_cm=width_cm, classes=classes)


def centimetres(numbers):
    return [float(each) / CM for each in numbers.split()]


def page_size(pdf):
    return centimetres(re.search(rb"/MediaBox \[ 0 0 ([^\]]+)\]", pdf)[1])


def drawing(pdf):
    return zlib.decompress(re.search(rb"stream\n(.*?)\nendstream", pdf, re.S)[1])


def patch_box(pdf):
    """Its left, bottom, width and height, from the two matrices that place a square of side 1."""
    moved, scaled = re.search(rb"q([-\d.\s]+)cm([-\d.\s]+)cm\s+/I1\s+Do", drawing(pdf)).groups()
    left, bottom = centimetres(moved)[4:]
    width, _, _, height, _, _ = centimetres(scaled)
    return left, bottom, width, abs(height)


def lines(pdf):
    found = re.findall(rb"([\d.]+ [\d.]+) m\n([\d.]+ [\d.]+) l\n\nS", drawing(pdf))
    return np.array([centimetres(start) + centimetres(end) for start, end in found])


def words(pdf):
    """The page's text, without the spaces, brackets and kerning between its letters."""
    strings = re.findall(rb"\(((?:\\.|[^\\)])*)\)", drawing(pdf))
    return re.sub(r"[\\ ]", "", b"".join(strings).decode("latin-1"))


def says(pdf, text):
    return text.replace(" ", "") in words(pdf)


@pytest.mark.parametrize(
    ("asked", "width", "page"),
    [(0.5, 0.5, [21, 29.7]), (None, 15, [21, 29.7]), (18, 18, [21, 29.7]), (60, 60, [63, 71.7])],
)
def test_the_patch_and_the_ruler_have_their_true_size(asked, width, page):
    pdf = printed(width_cm=asked)
    left, bottom, *size = patch_box(pdf)
    assert size == pytest.approx([width, width], abs=1e-4)
    assert page_size(pdf) == pytest.approx(page)
    assert says(pdf, f"is {width:g} cm wide") and says(pdf, f"diagonal of {5 * width:g} cm")
    assert says(pdf, "A4 is too small") == (width > 18)
    assert says(pdf, "The test was a simulation")

    ruler, *ticks = lines(pdf)[:102]
    assert ruler[2] - ruler[0] == pytest.approx(10)
    assert np.diff([tick[0] for tick in ticks]) == pytest.approx(0.1, abs=1e-4)
    marks = lines(pdf)[-8:]
    assert sorted(marks[::2, 1]) == pytest.approx([bottom] * 2 + [bottom + width] * 2)
    assert sorted(marks[1::2, 0]) == pytest.approx([left] * 2 + [left + width] * 2)
    # Letter paper is 1.8 cm shorter than A4, and printers leave a margin.
    assert marks[:, ::2].min() > 0.65 and marks[:, ::2].max() < page[0] - 0.65
    assert marks[:, 1::2].min() > 1.8 + 0.65


def test_the_file_holds_the_very_pixels():
    """A PDF's compressed image has the form of a PNG's data."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    data = re.search(rb"/Subtype /Image.*?stream\n(.*?)\nendstream", printed(), re.S)[1]
    header = b"IHDR" + struct.pack(">IIBBBBB", 1024, 1024, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + data) + chunk(b"IEND")
    blocks = PICTURE.permute(1, 2, 0).numpy().repeat(32, axis=0).repeat(32, axis=1)
    assert np.array_equal(np.array(Image.open(BytesIO(png))), blocks[::-1])  # drawn upside down


def test_an_oblong_picture_keeps_its_proportions_and_its_holes():
    pdf = printed(torch.cat([PICTURE, PICTURE[:1]])[:, :, :8], width_cm=10)
    assert patch_box(pdf)[2:] == pytest.approx((2.5, 10))
    assert b"/SMask" in pdf and says(pdf, "is 10 cm high") and says(pdf, "what is transparent")


def test_class_names_stay_text():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        pdf = printed(classes=["$a^$", "車両", "वाहन", "two\nlines", *["long"] * 80])
    assert says(pdf, "Test patch for $a^$,")


def test_neither_the_date_nor_the_users_style_changes_the_file():
    with matplotlib.rc_context({"savefig.bbox": "tight", "image.origin": "lower"}):
        styled = printed()
    assert styled == printed() and b"Date" not in styled
