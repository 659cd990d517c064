"""How ultralytics' models see a picture, and how predictions become detections, in any format."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image
from torchvision.transforms.v2.functional import rgb_to_grayscale

from mart.detectors.fast.box_coding import Size
from mart.detectors.fast.prepared import constant
from mart.errors import UserError
from mart.types import Detections

GREY = 114 / 255
# As ultralytics validates a model.
MOST_DETECTIONS = 300
_LOWEST_SCORE = 0.001
_NMS_OVERLAP = 0.7
_MOST_BEFORE_NMS = 30_000
YOLO_VAL_NOTE = (
    "The figures are those of ultralytics' predictor. `yolo val` prints another mAP, mainly "
    "because it pads pictures otherwise and doesn't clip boxes: see docs/detectors.md."
)


@dataclass(frozen=True)
class Letterbox:
    """A picture of `original` height and width, `scaled` and centred on a grey `canvas`."""

    original: Size
    scaled: Size
    canvas: Size

    @classmethod
    def fitting(cls, image: Tensor, frame: Size, stride: int | None) -> "Letterbox":
        """Scale `image` to fit a `frame` of that height and width, and keep its shape.

        With a `stride`, the canvas is only the smallest multiple of it that holds the picture.
        """
        height, width = image.shape[-2:]
        gain = min(frame[0] / height, frame[1] / width)
        scaled = max(round(height * gain), 1), max(round(width * gain), 1)
        if stride:
            frame = math.ceil(scaled[0] / stride) * stride, math.ceil(scaled[1] / stride) * stride
        return cls((height, width), scaled, frame)

    @classmethod
    def stretching(cls, image: Tensor, frame: Size) -> "Letterbox":
        """Let `image` fill the `frame`, as RT-DETR sees it."""
        return cls((image.shape[-2], image.shape[-1]), frame, frame)

    def show(self, image: Tensor) -> Tensor:
        """Give the image (C, H, W) on its canvas, differentiably."""
        if self.scaled != self.original:
            image = F.interpolate(image[None], self.scaled, mode="bilinear")[0]
        left, top = self._corner
        right = self.canvas[1] - self.scaled[1] - left
        bottom = self.canvas[0] - self.scaled[0] - top
        return F.pad(image, (left, right, top, bottom), value=GREY)

    def to_canvas(self, boxes: Tensor) -> Tensor:
        gain, shift = self._gain_and_shift(boxes.device)
        return boxes * gain + shift

    def to_original(self, boxes: Tensor) -> Tensor:
        gain, shift = self._gain_and_shift(boxes.device)
        return (boxes - shift) / gain

    def from_shares(self, boxes: Tensor) -> Tensor:
        """Give xyxy in the picture's pixels, from cxcywh in shares of a stretched picture."""
        extent = constant(self.original[::-1] * 2, boxes.device)
        return box_convert(boxes, "cxcywh", "xyxy") * extent

    def detections(self, rows: Tensor, scores: Tensor, classes: Tensor) -> Detections:
        """Make a YOLO's detections from rows that start with xyxy on the canvas."""
        boxes = clip_boxes_to_image(self.to_original(rows[:, :4]), self.original)
        return _above_lowest_score(boxes, scores, classes)

    def unclipped_detections(self, boxes: Tensor, scores: Tensor, classes: Tensor) -> Detections:
        """Make RT-DETR's detections from boxes as `from_shares` takes them."""
        return _above_lowest_score(self.from_shares(boxes), scores, classes)

    @property
    def _corner(self) -> tuple[int, int]:
        return (self.canvas[1] - self.scaled[1]) // 2, (self.canvas[0] - self.scaled[0]) // 2

    def _gain_and_shift(self, device: torch.device) -> tuple[Tensor, Tensor]:
        gain = self.scaled[1] / self.original[1], self.scaled[0] / self.original[0]
        return constant(gain * 2, device), constant(self._corner * 2, device)


def suppressed(boxes: Tensor, scores: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give the boxes, scores and classes that NMS leaves of (N, 4) boxes with (N, K) scores.

    Further columns of `boxes` are kept with them.
    """
    best, classes = scores.max(dim=1)
    kept = torch.where(best > _LOWEST_SCORE)[0]
    if len(kept) > _MOST_BEFORE_NMS:
        kept = best.topk(_MOST_BEFORE_NMS).indices
    kept = kept[batched_nms(boxes[kept, :4], best[kept], classes[kept], _NMS_OVERLAP)[:limit]]
    return boxes[kept], best[kept], classes[kept]


def require_channels(count: int) -> int:
    if count not in (1, 3):
        raise UserError(
            f"The model takes pictures with {count} channels, and mart runs ultralytics' models on "
            "grey or colour pictures only. Give a function that prepares its input and runs it."
        )
    return count


def in_channels(colours: Tensor, count: int) -> Tensor:
    """Give pictures (..., 3, H, W) as a model with this many channels takes them."""
    return rgb_to_grayscale(colours) if count == 1 else colours


def _above_lowest_score(boxes: Tensor, scores: Tensor, classes: Tensor) -> Detections:
    kept = torch.where(scores > _LOWEST_SCORE)[0]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": classes[kept].long() + 1}
