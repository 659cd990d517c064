"""An ultralytics YOLO as a `Detector`.

A YOLO predicts one box and K scores for each of the N cells of its feature levels. YOLOv10 and
YOLO26 have two heads: `one2many`, whose boxes go through NMS, and `one2one`, which needs none.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

from mart.detectors.adapter import Blueprint, Settings
from mart.detectors.adapters.alterations import Alteration
from mart.detectors.adapters.by_parts import Drawing, shared_draws
from mart.detectors.adapters.candidates import (
    as_candidates,
    as_logits,
    best_pairs,
    likeliest,
    not_finite,
)
from mart.detectors.adapters.letterbox import (
    GREY,
    MOST_DETECTIONS,
    YOLO_VAL_NOTE,
    Letterbox,
    suppressed,
)
from mart.detectors.adapters.temporary import with_attributes
from mart.detectors.adapters.true_gradients import true_gradients
from mart.detectors.adapters.ultralytics.base import (
    UltralyticsDetector,
    arguments_of,
    truth_for_losses,
)
from mart.detectors.fast.prepared import kept, widened
from mart.errors import UserError
from mart.storage.fingerprints import layer_settings
from mart.types import Candidates, Detections, DetectorOutput, Losses, Target

LOSS_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}  # ultralytics' defaults
# The box and class layers of the head with NMS, and of the one without.
_BRANCHES = {True: ("cv2", "cv3"), False: ("one2one_cv2", "one2one_cv3")}


class Raw(TypedDict):
    """A head's outputs before decoding, under the names that ultralytics' losses read."""

    boxes: Tensor  # (B, 4 * bins, N): how far each edge lies from the cell's centre, in strides
    scores: Tensor  # (B, K, N) logits
    feats: list[Tensor]  # the feature levels that the head read


@dataclass
class Predicted:
    """A batch after the head's layers, before decoding."""

    frames: list[Letterbox]
    raw: Raw
    targets: Sequence[Target] | None = None


class YoloDetector(UltralyticsDetector[Predicted]):
    """Holds a `DetectionModel`.

    Args:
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
        super().__init__(model, max_size=max_size, detections_per_image=detections_per_image)
        if not isinstance(nms, bool) or not self._branches(nms):
            raise UserError(f"nms={nms} needs a head that this model lacks. Set it to {not nms}.")
        self.nms = nms
        trained_with = arguments_of(model)
        self.gains = {name: trained_with.get(name, gain) for name, gain in LOSS_GAINS.items()}

    @property
    def preprocessing_note(self) -> str:
        return YOLO_VAL_NOTE

    @property
    def blueprint(self) -> Blueprint:
        return {**super().blueprint, "gains": self.gains}

    def settings(self) -> Settings:
        own = {"max_size": self.max_size, "limit": self.limit, "nms": self.nms, **self.gains}
        return {**own, "layers": layer_settings(self.model.model[:-1]), **super().settings()}

    def alterations(self) -> list[Alteration]:
        found = super().alterations()
        if not self.nms and self._head.agnostic_nms:
            return [*found, Alteration("", "a head that keeps one class for each box")]
        return found

    def encode(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        drawing: Drawing = shared_draws,
    ) -> Predicted:
        frames, pixels = self._letterboxed(images)
        with true_gradients(self.model, pixels, "ultralytics"):
            return Predicted(frames, self._raw(self._levels(pixels), self.nms), targets)

    def _output(self, encoded: Predicted, *, detect: bool) -> DetectorOutput:
        frames, raw = encoded.frames, encoded.raw
        output = DetectorOutput()
        if encoded.targets is not None:
            output.losses = self._losses(raw, frames, encoded.targets)
        if detect:
            with torch.no_grad():
                boxes, logits = self._decode(raw)
                output.detections = self._detections(encoded, boxes, logits.sigmoid())
            output.overflowed = not_finite(raw["boxes"], logits)
        return output

    def _detections(self, encoded: Predicted, boxes: Tensor, scores: Tensor) -> list[Detections]:
        """Choose from the boxes (B, N, 4) on the canvas and their scores (B, N, K)."""
        return [
            frame.detections(*self._chosen(boxes[index], scores[index]))
            for index, frame in enumerate(encoded.frames)
        ]

    def _chosen(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the boxes, scores and classes of one image's detections."""
        choose = suppressed if self.nms else best_pairs
        return choose(boxes, scores, min(self.limit, len(boxes)))

    def _losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[Losses]:
        encoded = self.encode(images)
        losses = []
        for index, (frame, target) in enumerate(zip(encoded.frames, targets, strict=True)):
            own = encoded.raw.copy()
            own["boxes"] = own["boxes"][index : index + 1]
            own["scores"] = own["scores"][index : index + 1]
            losses.append(self._losses(own, [frame], [target]))
        return losses

    def _candidates(self, encoded: Predicted) -> list[Candidates]:
        return list(map(_likeliest_of, encoded.frames, *self._decode(encoded.raw)))

    def _head_parts_called_whole(self) -> Sequence[str]:
        return [name for names in _BRANCHES.values() for name in names]

    def _own_pass(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> tuple[list[Detections], Predicted | None]:
        frames, decoded, raw = self._own_outputs(images)
        found = self._own_detections(frames, decoded)
        return found, None if raw is None else Predicted(frames, raw, targets)

    def _own_detections(self, frames: Sequence[Letterbox], decoded: Any) -> list[Detections]:
        return [
            frame.detections(*self._own_chosen(rows))
            for frame, rows in zip(frames, decoded, strict=True)
        ]

    def _own_chosen(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_chosen`, from what `forward` decoded for one image."""
        if self.nms:
            return self._chosen(*self._boxes_and_scores(rows))
        rows = rows[: self.limit]
        return torch.cat([rows[:, :4], rows[:, 6:]], dim=1), rows[:, 4], rows[:, 5]

    def _own_candidates(self, image: Tensor) -> Candidates:
        (frame,), decoded, _ = self._own_outputs([image])
        (rows,) = _predictions_among(decoded)
        if self.nms:
            boxes, scores = self._boxes_and_scores(rows)
            return _likeliest_of(frame, boxes[:, :4], as_logits(scores))
        boxes, labels = frame.to_original(rows[:, :4]), rows[:, 5].long() + 1
        found = {"boxes": boxes, "scores": rows[:, 4], "labels": labels}
        return as_candidates(found, self.class_count)

    def _own_training_losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        frames, pixels = self._letterboxed(images)
        outputs = self.model(pixels)
        raw = _raw_among(outputs, self.nms)
        if raw is None:
            raise self._cannot_train()
        return self._losses(raw, frames, targets, other_head=_raw_among(outputs, not self.nms))

    def _own_outputs(self, images: Sequence[Tensor]) -> tuple[list[Letterbox], Any, Raw | None]:
        """Give what `forward` decoded, and the head's outputs if it returned them too."""
        frames, pixels = self._letterboxed(images)
        head = self._head
        # As its predictor sets the head. The anchors that it keeps may be unfit for a gradient.
        settings = {"max_det": self.limit, "shape": None, "anchors": None, "strides": None}
        if head.end2end == self.nms:
            settings["end2end"] = not self.nms
        with with_attributes(head, **settings), true_gradients(self.model, pixels, "ultralytics"):
            outputs = self.model(pixels)
        decoded, *others = outputs if isinstance(outputs, list | tuple) else [outputs]
        self._require_predictions(_predictions_among(decoded))
        return frames, decoded, _raw_among(others[0], self.nms) if others else None

    def _boxes_and_scores(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Split one image's decoded (4 + K + X, N) into boxes (N, 4 + X) and scores (N, K).

        The boxes are xyxy. Their X further values are a mask's coefficients or keypoints.
        """
        layout, end = "xyxy" if self._head.xyxy else "cxcywh", 4 + self.class_count
        rows = widened(rows)
        boxes = box_convert(rows[:4].T, layout, "xyxy")
        return torch.cat([boxes, rows[end:].T], dim=1), rows[4:end].T

    def _branches(self, nms: bool) -> list[nn.Module]:
        """The box and class layers of the head with NMS or without; none if it is missing."""
        layers = (getattr(self._head, name, None) for name in _BRANCHES[nms])
        return [each for each in layers if each is not None]

    def _letterboxed(self, images: Sequence[Tensor]) -> tuple[list[Letterbox], Tensor]:
        """Give each image's letterbox, and all as one batch, padded at the right and the bottom."""
        size = self.max_size, self.max_size
        frames = [Letterbox.fitting(image, size, self.stride) for image in images]
        height, width = map(max, zip(*(frame.canvas for frame in frames), strict=True))
        padded = []
        for frame, image in zip(frames, images, strict=True):
            padding = 0, width - frame.canvas[1], 0, height - frame.canvas[0]
            padded.append(F.pad(frame.show(image), padding, value=GREY))
        return frames, self._as_input(padded)

    def _raw(self, levels: list[Tensor], nms: bool) -> Raw:
        """Run the box and class layers of the head with NMS, or of the one without."""
        from ultralytics.nn.modules.head import Detect

        # In training, the head without NMS follows the backbone and doesn't steer it.
        follows = self.training and not nms and self._branches(True)
        inputs = [level.detach() for level in levels] if follows else levels
        raw = Detect.forward_head(self._head, inputs, *self._branches(nms))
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
        self,
        raw: Raw,
        frames: Sequence[Letterbox],
        targets: Sequence[Target],
        other_head: Raw | None = None,
    ) -> Losses:
        """Give ultralytics' own loss terms, as means over the batch.

        Args:
            other_head: In training, the outputs of the head that doesn't detect, if they are known.
        """
        device, first_stride = raw["boxes"].device, int(self._head.stride[0])
        height, width = (side * first_stride for side in raw["feats"][0].shape[-2:])
        batch = truth_for_losses(frames, targets, height, width)
        criterion = kept(("criterion", self.model, device), self._criterion)
        predictions: object = raw
        if self.model.training and self._branches(not self.nms):  # both heads learn
            other_head = other_head or self._raw(raw["feats"], not self.nms)
            both = {self.nms: raw, not self.nms: other_head}
            predictions = {"one2many": both[True], "one2one": both[False]}
        elif self._branches(False):  # an attack aims at the head that detects
            criterion = criterion.one2many if self.nms else criterion.one2one
        with torch.autocast(device.type, enabled=False):
            terms = criterion(predictions, batch)[0] / len(frames)
        return dict(zip(("loss_box", "loss_cls", "loss_dfl"), terms, strict=True))

    def _criterion(self) -> Any:
        with_gains = copy.copy(self.model)
        with_gains.args = SimpleNamespace(**self.gains)
        return self._init_criterion(with_gains)

    def _init_criterion(self, model: Any) -> Any:
        return model.init_criterion()


def _predictions_among(decoded: Any) -> Any:
    """A segmentation model gives them in a pair with the prototypes of its masks."""
    return decoded[0] if isinstance(decoded, list | tuple) and decoded else decoded


def _likeliest_of(frame: Letterbox, boxes: Tensor, logits: Tensor) -> Candidates:
    best = likeliest(logits)
    boxes = frame.to_original(boxes[best])[:, None].expand(-1, logits.shape[1], -1)
    return Candidates(boxes=boxes, logits=logits[best])


def _raw_among(outputs: object, nms: bool) -> Raw | None:
    """Find the outputs of the head with NMS or without in what `forward` returned."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("one2many" if nms else "one2one", outputs)
    if not isinstance(outputs, Mapping) or not outputs.keys() >= {"boxes", "scores", "feats"}:
        return None
    boxes, scores = widened(outputs["boxes"]), widened(outputs["scores"])
    raw: Raw = {"boxes": boxes, "scores": scores, "feats": outputs["feats"]}
    return {**outputs, **raw}  # a user's own loss may read further outputs of their head
