"""An ultralytics YOLO as a `Detector`."""

import copy
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import rgb_to_grayscale

from mart.detectors.adapter import Adapter, best_pairs, likeliest, not_finite, plain_attributes
from mart.detectors.letterbox import GREY, MOST_DETECTIONS, Letterbox, suppressed
from mart.detectors.prepared import constant, kept, widened
from mart.detectors.true_gradients import true_gradients
from mart.errors import UserError, require_int
from mart.types import Candidates, DetectorOutput, Target

LOSS_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}  # ultralytics' defaults
# A head's `boxes` (B, 4 * bins, N) and `scores` (B, K, N), with the levels that it read as `feats`.
Raw = dict[str, Any]


class YoloDetector(Adapter):
    """Holds a `DetectionModel` as `.model`, and detects as its predictor does at `conf=0.001`.

    Its class i is label i + 1. The head's own decoding is never called, because that keeps anchors
    on the model.

    Args:
        max_size: The longer side that a picture is scaled to: ultralytics' `imgsz`.
        nms: False takes the head of YOLOv10 and YOLO26 that needs no NMS.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_size: int = 640,
        detections_per_image: int = MOST_DETECTIONS,
        nms: bool = True,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.training = model.training
        self.stride = max(int(model.stride.max()), 32)
        size = require_int("max_size", max_size, minimum=1)
        self.max_size = math.ceil(size / self.stride) * self.stride
        self.limit = require_int("detections_per_image", detections_per_image, minimum=1)
        if not isinstance(nms, bool) or not self._branches(nms):
            raise UserError(f"nms={nms} needs a head that this model lacks. Set it to {not nms}.")
        self.nms = nms
        trained_with = arguments_of(model)
        self.gains = {name: trained_with.get(name, gain) for name, gain in LOSS_GAINS.items()}
        names = [str(model.names[index]) for index in range(self.class_count)]
        self.class_names = None if names == list(map(str, range(len(names)))) else [*names]

    @property
    def class_count(self) -> int:
        return int(self._head.nc)

    @property
    def detection_limit(self) -> int:
        return self.limit

    @property
    def blueprint(self) -> dict[str, Any]:
        return {"layers": self.model.yaml, "gains": self.gains}

    def settings(self) -> dict[str, Any]:
        own = {"max_size": self.max_size, "limit": self.limit, "nms": self.nms, **self.gains}
        return {**own, "layers": plain_attributes(self.model.model[:-1])}

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        frames, raw = self._predict(images)
        output = DetectorOutput()
        if targets is not None:
            output.losses = self._losses(raw, frames, targets)
        if detect:
            with torch.no_grad():
                boxes, logits = self._decode(raw)
            choose, limit = suppressed if self.nms else best_pairs, min(self.limit, boxes.shape[1])
            output.detections = [
                frame.detections(*choose(boxes[index], logits[index].sigmoid(), limit))
                for index, frame in enumerate(frames)
            ]
            output.overflowed = not_finite(raw["boxes"], logits)
        return output

    def losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[dict[str, Tensor]]:
        frames, raw = self._predict(images)
        losses = []
        for index, (frame, target) in enumerate(zip(frames, targets, strict=True)):
            own = {key: raw[key][index : index + 1] for key in ("boxes", "scores")}
            losses.append(self._losses(raw | own, [frame], [target]))
        return losses

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        frames, raw = self._predict(images)
        found = []
        for frame, boxes, logits in zip(frames, *self._decode(raw), strict=True):
            best = likeliest(logits)
            boxes = frame.to_original(boxes[best])[:, None].expand(-1, logits.shape[1], -1)
            found.append(Candidates(boxes=boxes, logits=logits[best]))
        return found

    @property
    def _head(self) -> Any:
        return self.model.model[-1]

    def _branches(self, nms: bool) -> list[nn.Module]:
        """The box and class layers of the head with NMS or without; none if it is missing."""
        names = ("cv2", "cv3") if nms else ("one2one_cv2", "one2one_cv3")
        return [each for name in names if (each := getattr(self._head, name, None)) is not None]

    def _predict(self, images: Sequence[Tensor]) -> tuple[list[Letterbox], Raw]:
        size = self.max_size, self.max_size
        frames = [Letterbox.fitting(image, size, self.stride) for image in images]
        height, width = map(max, zip(*(frame.canvas for frame in frames), strict=True))
        pixels = torch.stack(
            [
                F.pad(f.show(image), (0, width - f.canvas[1], 0, height - f.canvas[0]), value=GREY)
                for f, image in zip(frames, images, strict=True)
            ]
        )
        if self.model.yaml.get("channels") == 1:
            pixels = rgb_to_grayscale(pixels)
        with true_gradients(self.model, pixels, "ultralytics"):
            return frames, self._raw(self._levels(pixels), self.nms)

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

    def _raw(self, levels: list[Tensor], nms: bool) -> Raw:
        # In training, the head without NMS follows the backbone and doesn't steer it.
        follows = self.training and not nms and self._branches(True)
        inputs = [level.detach() for level in levels] if follows else levels
        raw = self._head.forward_head(inputs, *self._branches(nms))
        return {"boxes": widened(raw["boxes"]), "scores": widened(raw["scores"]), "feats": levels}

    def _decode(self, raw: Raw) -> tuple[Tensor, Tensor]:
        """Give xyxy boxes (B, N, 4) on the canvas, and logits (B, N, K)."""
        from ultralytics.utils.tal import make_anchors

        distances, bins = raw["boxes"].transpose(1, 2), self._head.reg_max
        if bins > 1:  # a distribution over whole strides
            steps = torch.arange(bins, device=distances.device)
            distances = (distances.unflatten(2, (4, bins)).softmax(dim=3) * steps).sum(dim=3)
        grids = tuple(tuple(level.shape[-2:]) for level in raw["feats"])
        centres, strides = kept(
            ("anchors", self.model, grids, distances.device),
            lambda: make_anchors([distances.new_empty(0, 0, *g) for g in grids], self._head.stride),
        )
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=2)
        return boxes * strides, raw["scores"].transpose(1, 2)

    def _losses(
        self, raw: Raw, frames: Sequence[Letterbox], targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        device, first_stride = raw["boxes"].device, int(self._head.stride[0])
        height, width = (side * first_stride for side in raw["feats"][0].shape[-2:])
        boxes = [frame.to_canvas(t["boxes"]) for frame, t in zip(frames, targets, strict=True)]
        extent = constant((width, height) * 2, device)
        batch = {
            "batch_idx": torch.cat(
                [each.new_full((len(each),), n) for n, each in enumerate(boxes)]
            ),
            "cls": torch.cat([target["labels"] - 1 for target in targets]),
            "bboxes": box_convert(torch.cat(boxes), "xyxy", "cxcywh") / extent,
        }
        criterion = kept(("criterion", self.model, device), self._criterion)
        predictions: Any = raw
        if self.training and self._branches(not self.nms):  # both heads learn
            both = {self.nms: raw, not self.nms: self._raw(raw["feats"], not self.nms)}
            predictions = {"one2many": both[True], "one2one": both[False]}
        elif self._branches(False):  # an attack aims at the head that detects
            criterion = criterion.one2many if self.nms else criterion.one2one
        with torch.autocast(device.type, enabled=False):
            terms = criterion(predictions, batch)[0] / len(frames)
        return dict(zip(("loss_box", "loss_cls", "loss_dfl"), terms, strict=True))

    def _criterion(self) -> Any:
        with_gains = copy.copy(self.model)
        with_gains.args = SimpleNamespace(**self.gains)
        return with_gains.init_criterion()


def arguments_of(model: Any) -> Mapping[str, Any]:
    """The settings that the model was trained with, which it keeps in either of two forms."""
    arguments = getattr(model, "args", {})
    return arguments if isinstance(arguments, Mapping) else vars(arguments)
