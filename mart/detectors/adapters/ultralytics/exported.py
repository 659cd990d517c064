"""Read a model that ultralytics exported, by the notes in its file. It needs no ultralytics."""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import box_convert

from mart.detectors.adapters.candidates import best_pairs
from mart.detectors.adapters.letterbox import (
    MOST_DETECTIONS,
    Letterbox,
    in_channels,
    require_channels,
    suppressed,
)
from mart.detectors.adapters.ultralytics.masks import with_a_mask
from mart.detectors.adapters.ultralytics.refusals import NO_BOXES, ORIENTED
from mart.errors import UserError
from mart.storage.checkpoints import MOST_SIDE
from mart.types import Detections

_CELLS_PER_PIXEL = 1 / 8**2 + 1 / 16**2 + 1 / 32**2  # of the usual three feature levels


class UnknownLayoutError(Exception):
    """The outputs are in no form that ultralytics exports."""


class ExportedModel:
    """Prepares pictures and reads outputs as ultralytics' predictor does.

    For K classes, the first output has one of these forms. The X further values are a mask's
    coefficients or keypoints.

        a YOLO before NMS           (4 + K + X, N)   cxcywh on the canvas, and all scores
        with NMS, or needing none   (N, 6 + X)       xyxy on the canvas, score and class
        RT-DETR                     (N, 6)           cxcywh from 0 to 1, score and class
        RT-DETR of older releases   (N, 4 + K)       cxcywh from 0 to 1, and all scores

    Args:
        shape: The input's channels, height and width, with None for a dynamic side.
        run: Gives the outputs, as batches, for one picture (C, H, W).
    """

    def __init__(
        self,
        notes: Mapping[str, str],
        shape: Sequence[int | None],
        run: Callable[[Tensor], list[Tensor]],
    ) -> None:
        self._task, self._run = notes["task"], run
        if self._task not in ("detect", "segment", "pose"):
            cause = ORIENTED if self._task == "obb" else NO_BOXES
            raise UserError(f"The ONNX model's task is {self._task}. {cause}")
        self._channels = require_channels(shape[0] or 3)
        self._read_notes(notes, shape)
        self._find_layout(notes)

    def detect(self, image: Tensor) -> Detections:
        frame = self._frame_for(image)
        rows, *others = self._outputs(frame.show(image))
        if self.is_rt_detr and self._is_final:
            return frame.unclipped_detections(rows[:, :4], rows[:, 4], rows[:, 5])
        if self.is_rt_detr:
            pairs = best_pairs(rows[:, :4], rows[:, 4:], MOST_DETECTIONS)
            return frame.unclipped_detections(*pairs)
        if self._is_final:
            chosen = torch.cat([rows[:, :4], rows[:, 6:]], dim=1), rows[:, 4], rows[:, 5]
        else:
            end = 4 + len(self.class_names)
            boxes = torch.cat([box_convert(rows[:4].T, "cxcywh", "xyxy"), rows[end:].T], dim=1)
            chosen = suppressed(boxes, rows[4:end].T, MOST_DETECTIONS)
        if self._task == "segment":
            chosen = with_a_mask(*chosen, others[0], frame.canvas[0] // others[0].shape[1])
        return frame.detections(*chosen)

    def _read_notes(self, notes: Mapping[str, str], shape: Sequence[int | None]) -> None:
        try:
            names = ast.literal_eval(notes["names"])
            self.class_names = [str(names[index]) for index in range(len(names))]
            height, width = map(int, ast.literal_eval(notes["imgsz"]))
            self._size = shape[1] or height, shape[2] or width
            self._stride = None if shape[2] else min(int(notes["stride"]), MOST_SIDE)
            points, values = map(int, ast.literal_eval(notes.get("kpt_shape", "0, 0")))
            self._keypoint_values = points * values
            if min(height, width, self._stride or 1) < 1:
                raise ValueError("a size is not positive")
        except (LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
            raise UserError(
                f"The ONNX model's names, imgsz or stride is damaged ({error})."
            ) from error
        if max(height, width, *self._size) > MOST_SIDE:
            raise UserError(
                f"The ONNX model asks for an imgsz of {max((height, width), self._size)}, and the "
                f"limit is {MOST_SIDE:,}."
            )

    def _find_layout(self, notes: Mapping[str, str]) -> None:
        """Tell the form from one pass, since the notes of older releases don't name it."""
        rows, *others = self._outputs(torch.zeros(3, *self._size))
        further = self._keypoint_values
        if self._task == "segment":
            if not others or others[0].ndim != 3:
                raise UnknownLayoutError
            further = len(others[0])
        if rows.ndim != 2:
            raise UnknownLayoutError
        all_scores = 4 + len(self.class_names) + further
        self._is_final = rows.shape[1] == 6 + further and bool((rows[:, 5] % 1 == 0).all())
        if "head" in notes:
            self.is_rt_detr = notes["head"] == "RTDETRDecoder"
        else:
            boxes = rows[:, :4]
            self.is_rt_detr = bool(boxes.any() and ((boxes >= 0) & (boxes <= 1)).all())
        if not self._is_final and rows.shape[1 if self.is_rt_detr else 0] != all_scores:
            raise UnknownLayoutError
        # A head without NMS takes this many of its cells, and fails where it has fewer.
        has_no_nms = self._is_final and "'nms': True" not in notes.get("args", "")
        self._fewest_cells = len(rows) if has_no_nms else 0

    def _frame_for(self, image: Tensor) -> Letterbox:
        if self.is_rt_detr:
            return Letterbox.stretching(image, self._size)
        frame = Letterbox.fitting(image, self._size, self._stride)
        while self._stride and math.prod(frame.canvas) * _CELLS_PER_PIXEL < self._fewest_cells:
            height, width = (
                max(side, min(side + self._stride, most))
                for side, most in zip(frame.canvas, self._size, strict=True)
            )
            if (height, width) == frame.canvas:
                break
            frame = replace(frame, canvas=(height, width))
        return frame

    def _outputs(self, canvas: Tensor) -> list[Tensor]:
        return [each[0].float() for each in self._run(in_channels(canvas, self._channels))]
