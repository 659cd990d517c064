"""Pictures as cameras and sensors save them. Upright, each has one bright box."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from mart.data import CocoDetection
from mart.data.images import read_levels
from mart.errors import MartWarning, UserError
from tests.datasets import WRITERS, assert_boxes_are_on_the_bright_area, bright_picture, one_box

pytestmark = pytest.mark.filterwarnings("error::mart.errors.MartWarning")
# How a camera stores the pixels that each EXIF orientation turns upright.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def saved(folder, picture, name, kind="yolo", size=None, **options):
    (folder / "images").mkdir()
    picture.save(folder / "images" / name, **options)
    return folder / "images", WRITERS[kind](one_box([name], size or picture.size), folder)


def turned(folder, name, kind, orientation, upright=(80, 60), stated=None):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture = bright_picture(upright).transpose(STORED[orientation])
    return saved(folder, picture, name, kind, stated or upright, exif=exif)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("kind", "name", "upright", "stated"),
    [
        *(("yolo", f"a.{suffix}", (80, 60), None) for suffix in ("jpg", "png", "tif", "webp")),
        ("voc", "a.jpg", (80, 60), (0, 0)),
        ("coco", "a.jpg", (80, 60), (0, 0)),
        ("coco", "a.jpg", (60, 60), None),
    ],
)
def test_rotation_that_no_size_reveals(kind, name, upright, stated, orientation, tmp_path):
    with pytest.warns(MartWarning, match=rf"EXIF rotation.*\(1\): {name}") as caught:
        dataset = CocoDetection(*turned(tmp_path, name, kind, orientation, upright, stated))
    assert len(caught) == 1
    assert_boxes_are_on_the_bright_area(dataset, images=1)


def test_rotation_that_the_size_confirms_is_no_guess(tmp_path):
    dataset = CocoDetection(*turned(tmp_path, "a.jpg", "voc", 6))
    assert_boxes_are_on_the_bright_area(dataset, images=1)


@pytest.mark.parametrize(
    "suffix", ["jp2", "j2k", "jfif", "JPE", "avif", "tga", "pcx", "pnm", "qoi", "sgi", "dib", "dds"]
)
def test_formats_that_pillow_decodes(suffix, tmp_path):
    dataset = CocoDetection(*saved(tmp_path, bright_picture().convert("RGB"), f"a.{suffix}"))
    assert_boxes_are_on_the_bright_area(dataset, images=1)


def test_formats_that_need_another_program_are_not_opened(tmp_path):
    bright_picture().save(tmp_path / "a.png", format="EPS")
    with pytest.raises(UserError, match="format is unknown"):
        read_levels(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_several_pages(name, tmp_path):
    more = {"save_all": True, "append_images": [Image.new("L", (80, 60), 99)]}
    with pytest.raises(UserError, match=f"{name} has 2 pages.*frame_index"):
        CocoDetection(*saved(tmp_path, bright_picture(), name, **more))


def save_16_bit_colours(values, path):
    """Pillow can't write these."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    parts = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


@pytest.mark.parametrize(
    ("name", "dtype", "ends"),
    [
        ("a.png", np.uint16, [7400, 8100]),
        ("a.tif", np.uint16, [0, 4095]),
        ("a.tif", np.int32, [-300, 900]),
        ("a.tif", np.float32, [-10.5, 36.5]),
        ("a.tif", np.float32, [0.25, 0.375]),
        ("colours.png", np.uint16, [7400, 8100]),
    ],
)
def test_sensor_values(name, dtype, ends, tmp_path):
    picture = bright_picture(levels=ends, dtype=dtype)
    root, labels = saved(tmp_path, picture, name)
    if name == "colours.png":
        save_16_bit_colours(np.dstack([np.asarray(picture)] * 3), root / name)
    dataset = CocoDetection(root, labels, value_range=ends)
    assert dataset.stored(0)[0].unique().tolist() == [0, 255]
    assert_boxes_are_on_the_bright_area(dataset, images=1)
    if ends[0] < 0:
        with pytest.raises(UserError, match=r"Set value_range=\[low,high\]"):
            read_levels(root / name)
    with pytest.raises(UserError, match=rf"value_range=\[{ends[0]},{ends[1]}\]"):
        CocoDetection(root, labels)


def test_a_value_range_is_linear_and_clips(tmp_path):
    Image.fromarray(np.array([[0, 1000, 1102, 1510, 9999]], np.uint16)).save(tmp_path / "a.png")
    levels = read_levels(tmp_path / "a.png", value_range=(1000, 1510))
    assert levels[0, 0].tolist() == [0, 0, 51, 255, 255]


def test_a_value_range_that_misses_the_values(tmp_path):
    with pytest.raises(UserError, match=r"have 8 bits.*value_range=\[20,235\]"):
        CocoDetection(*saved(tmp_path, bright_picture(), "a.png"), value_range=[7400, 8100])


def test_a_large_picture_is_not_copied(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (4000, 3000, 3), np.uint8)
    dataset = CocoDetection(*saved(tmp_path, Image.fromarray(values), "a.bmp"))
    tracemalloc.start()
    image = dataset.stored(0)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values.nbytes < peak < 1.5 * values.nbytes
    assert image.is_contiguous()
    assert torch.equal(image, torch.from_numpy(values).permute(2, 0, 1))
    assert torch.equal(dataset[0][0], image / 255)
