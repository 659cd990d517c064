"""What all of ultralytics' models share: a numbered list of layers, of which the last is a head."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from mart.detectors.adapter import Blueprint, InputSize
from mart.detectors.adapters.by_parts import ByParts, Encoding
from mart.detectors.adapters.letterbox import Letterbox, in_channels, require_channels
from mart.detectors.adapters.temporary import with_attributes
from mart.detectors.fast.prepared import constant
from mart.errors import UserError, require_int
from mart.storage.unpickling import layers_of
from mart.types import Target

_NORM_EPS = 1e-3  # ultralytics gives this to every BatchNorm2d that it builds


class UltralyticsDetector(ByParts[Encoding]):
    """Holds one of its models as `.model`, and detects as its predictor does at `conf=0.001`.

    Its class i is label i + 1.

    Args:
        max_size: The longer side that a picture is scaled to: ultralytics' `imgsz`.
    """

    _sources = ("ultralytics.nn.modules.head",)

    def __init__(self, model: Any, *, max_size: int, detections_per_image: int) -> None:
        super().__init__(model)
        self.channels = require_channels(model.yaml.get("channels", 3))
        self.stride = max(int(model.stride.max()), 32)
        size = require_int("max_size", max_size, minimum=1)
        self.max_size = math.ceil(size / self.stride) * self.stride
        self.limit = require_int("detections_per_image", detections_per_image, minimum=1)
        names = [str(model.names[index]) for index in range(self.class_count)]
        are_placeholders = names == [str(index) for index in range(len(names))]
        self.class_names = None if are_placeholders else [*names]

    @property
    def class_count(self) -> int:
        return int(self._head.nc)

    @property
    def detection_limit(self) -> int:
        return self.limit

    @property
    def input_size(self) -> InputSize:
        return InputSize(
            sides=(self.max_size, self.max_size),
            changed_to=lambda sides: with_attributes(self, max_size=sides[1]),
            has_min_size=False,
        )

    @property
    def blueprint(self) -> Blueprint:
        return {"layers": self.model.yaml, **changed_norms(self.model)}

    @property
    def _head(self) -> Any:
        return self.model.model[-1]

    def _parts_called_whole(self) -> Sequence[str]:
        *layers, head = (f"model.{index}" for index in range(len(self.model.model)))
        return [*layers, *(f"{head}.{name}" for name in self._head_parts_called_whole())]

    def _head_parts_called_whole(self) -> Sequence[str]:
        raise NotImplementedError

    def _as_input(self, canvases: Sequence[Tensor]) -> Tensor:
        """Stack colour pictures of one size, in the channels and precision of the first layer."""
        pixels = in_channels(torch.stack(list(canvases)), self.channels)
        return pixels.to(next(self.model.parameters()).dtype)

    def _levels(self, pixels: Tensor) -> list[Tensor]:
        """Run the layers before the head. Each names its inputs in `f`, with -1 for the last."""
        outputs = {-1: pixels}
        for index, layer in enumerate(self.model.model[:-1]):
            sources = [layer.f] if isinstance(layer.f, int) else layer.f
            inputs = [outputs[source + index if source < -1 else source] for source in sources]
            outputs[-1] = layer(inputs[0] if isinstance(layer.f, int) else inputs)
            if index in self.model.save:
                outputs[index] = outputs[-1]
        return [outputs[source] for source in self._head.f]

    def _require_predictions(self, decoded: object) -> Tensor:
        if not isinstance(decoded, Tensor) or decoded.ndim != 3:
            raise UserError(
                f"The forward of this {type(self.model).__name__} doesn't give a YOLO's "
                "predictions. Wrap it in a function that gives a dict of boxes, scores and labels "
                "for each image."
            )
        return decoded

    def _cannot_train(self) -> UserError:
        return UserError(
            f"In training mode, the forward of this {type(self.model).__name__} doesn't give "
            "its head's outputs. Test it with fit=false."
        )


def truth_for_losses(
    frames: Sequence[Letterbox], targets: Sequence[Target], height: int, width: int
) -> dict[str, Tensor]:
    """Give a batch's objects in one list, with boxes as cxcywh in shares of the input's sides."""
    boxes = [frame.to_canvas(each["boxes"]) for frame, each in zip(frames, targets, strict=True)]
    extent = constant((width, height) * 2, boxes[0].device)
    return {
        "batch_idx": torch.cat([each.new_full((len(each),), n) for n, each in enumerate(boxes)]),
        "cls": torch.cat([target["labels"] - 1 for target in targets]),
        "bboxes": box_convert(torch.cat(boxes), "xyxy", "cxcywh") / extent,
    }


def changed_norms(model: Any) -> Blueprint:
    """Give a blueprint's entry for norms with an unusual `eps`, which no YAML shows."""
    eps_by_path = {}
    for path, layer in layers_of(model):
        eps = vars(layer).get("eps")
        if type(layer).__name__ == "BatchNorm2d" and isinstance(eps, float) and eps != _NORM_EPS:
            eps_by_path[path] = eps
    return {"eps_by_path": eps_by_path} if eps_by_path else {}


def arguments_of(model: Any) -> Mapping[str, Any]:
    """The settings that the model was trained with, which it keeps in either of two forms."""
    arguments = getattr(model, "args", {})
    return arguments if isinstance(arguments, Mapping) else vars(arguments)
