"""ultralytics' RT-DETR as a `Detector`.

It sees the picture stretched to a square. Each of its Q queries gives one box and K scores, and the
detections are the Q best pairs of a box and a class, with no NMS and no clipping.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mart.detectors.adapter import Blueprint, Settings
from mart.detectors.adapters.by_parts import Drawing, shared_draws
from mart.detectors.adapters.candidates import as_candidates, best_pairs, not_finite
from mart.detectors.adapters.letterbox import Letterbox
from mart.detectors.adapters.temporary import with_attributes
from mart.detectors.adapters.true_gradients import true_gradients
from mart.detectors.adapters.ultralytics.base import UltralyticsDetector, truth_for_losses
from mart.detectors.fast.prepared import widened
from mart.storage.fingerprints import layer_settings
from mart.types import Candidates, Detections, DetectorOutput, Losses, Target


class _Raw(NamedTuple):
    """The head's outputs, in its own order. Boxes are cxcywh from 0 to 1."""

    boxes: Tensor  # (L, B, Q, 4): of each decoder layer in training, and else of the last
    logits: Tensor  # (L, B, Q, K)
    proposed_boxes: Tensor  # (B, Q, 4), from the encoder
    proposed_logits: Tensor  # (B, Q, K)
    denoising: dict[str, Any] | None  # in training, further queries come ahead of the Q

    def parted(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Give the boxes and logits of the denoising queries, and those of the others."""
        count = self.boxes.shape[2] - self.proposed_boxes.shape[1]
        boxes, logits = widened(self.boxes), widened(self.logits)
        denoising = boxes[:, :, :count], logits[:, :, :count]
        return denoising, (boxes[:, :, count:], logits[:, :, count:])


@dataclass
class Decoded:
    """A batch after the head."""

    frames: list[Letterbox]
    raw: _Raw
    targets: Sequence[Target] | None = None

    def last_layer(self) -> tuple[Tensor, Tensor]:
        """Give the boxes (B, Q, 4) and logits (B, Q, K) from which the detections are chosen."""
        _, (boxes, logits) = self.raw.parted()
        return boxes[-1], logits[-1]


class RtDetrDetector(UltralyticsDetector[Decoded]):
    """Holds an `RTDETRDetectionModel`."""

    @property
    def detection_limit(self) -> int:
        return min(self.limit, int(self._head.num_queries))

    @property
    def blueprint(self) -> Blueprint:
        return {**super().blueprint, "decoder": self._decoder_settings()}

    def settings(self) -> Settings:
        own: Settings = {"max_size": self.max_size, "limit": self.limit, "nms": False}
        own |= self._decoder_settings()
        return {**own, "layers": layer_settings(self.model.model[:-1]), **super().settings()}

    def encode(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        drawing: Drawing = shared_draws,
    ) -> Decoded:
        frames, pixels = self._stretched(images)
        with true_gradients(self.model, pixels, "ultralytics"):
            levels = [level.to(pixels.dtype) for level in self._levels(pixels)]
            # Half precision would round its boxes by whole pixels, in each of its layers.
            with (
                self._head_prepared(frames, targets),
                torch.autocast(pixels.device.type, enabled=False),
            ):
                outputs = self._head(levels)
        return Decoded(frames, _Raw(*(outputs if self._head.training else outputs[1])), targets)

    def _output(self, encoded: Decoded, *, detect: bool) -> DetectorOutput:
        output = DetectorOutput()
        if encoded.targets is not None:
            output.losses = self._losses(encoded.raw, encoded.frames, encoded.targets)
        if detect:
            with torch.no_grad():
                boxes, logits = encoded.last_layer()
                limit = self.detection_limit
                output.detections = [
                    frame.unclipped_detections(*best_pairs(own, each.sigmoid(), limit))
                    for frame, own, each in zip(encoded.frames, boxes, logits, strict=True)
                ]
            output.overflowed = not_finite(boxes, logits)
        return output

    def _candidates(self, encoded: Decoded) -> list[Candidates]:
        found = []
        for frame, boxes, logits in zip(encoded.frames, *encoded.last_layer(), strict=True):
            by_class = frame.from_shares(boxes)[:, None].expand(-1, logits.shape[1], -1)
            found.append(Candidates(boxes=by_class, logits=logits))
        return found

    def _losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[Losses]:
        if self.model.training:  # the denoising queries depend on the whole batch
            return super()._losses_per_image(images, targets)
        encoded = self.encode(images)
        raw, losses = encoded.raw, []
        for index, (frame, target) in enumerate(zip(encoded.frames, targets, strict=True)):
            own = slice(index, index + 1)
            proposed = raw.proposed_boxes[own], raw.proposed_logits[own]
            alone = _Raw(raw.boxes[:, own], raw.logits[:, own], *proposed, None)
            losses.append(self._losses(alone, [frame], [target]))
        return losses

    def _head_parts_called_whole(self) -> Sequence[str]:
        return [name for name, _ in self._head.named_children()]

    def _own_pass(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> tuple[list[Detections], Decoded | None]:
        frames, decoded, raw = self._own_outputs(images)
        found = [
            frame.unclipped_detections(rows[:, :4], rows[:, 4], rows[:, 5])
            for frame, rows in zip(frames, decoded[:, : self.limit], strict=True)
        ]
        return found, None if raw is None else Decoded(frames, raw, targets)

    def _own_candidates(self, image: Tensor) -> Candidates:
        (frame,), (rows,), _ = self._own_outputs([image])
        boxes, labels = frame.from_shares(rows[:, :4]), rows[:, 5].long() + 1
        found = {"boxes": boxes, "scores": rows[:, 4], "labels": labels}
        return as_candidates(found, self.class_count)

    def _own_training_losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> Losses:
        frames, pixels = self._stretched(images)
        with self._head_prepared(frames, targets):
            raw = _as_raw(self.model(pixels))
        if raw is None:
            raise self._cannot_train()
        return self._losses(raw, frames, targets)

    def _own_outputs(self, images: Sequence[Tensor]) -> tuple[list[Letterbox], Tensor, _Raw | None]:
        """Give the rows (B, Q, 6) that `forward` chose, and the head's outputs if it gave them."""
        frames, pixels = self._stretched(images)
        with self._head_prepared(frames, None), true_gradients(self.model, pixels, "ultralytics"):
            outputs = self.model(pixels)
        decoded, *others = outputs if isinstance(outputs, list | tuple) else [outputs]
        rows = widened(self._require_predictions(decoded))
        return frames, rows, _as_raw(others[0]) if others else None

    def _decoder_settings(self) -> Settings:
        """Users lower these two for speed, and no list of layers shows it."""
        return {"num_queries": self._head.num_queries, "eval_idx": self._head.decoder.eval_idx}

    def _stretched(self, images: Sequence[Tensor]) -> tuple[list[Letterbox], Tensor]:
        frames = [Letterbox.stretching(image, (self.max_size, self.max_size)) for image in images]
        shown = [frame.show(image) for frame, image in zip(frames, images, strict=True)]
        return frames, self._as_input(shown)

    @contextmanager
    def _head_prepared(
        self, frames: Sequence[Letterbox], targets: Sequence[Target] | None
    ) -> Iterator[None]:
        """Renew the head's anchors, and in training show it the objects, which it denoises."""
        head = self._head
        # The anchors that it keeps may be unfit for a gradient.
        settings: Settings = {"export": False, "shapes": [], "anchors": None, "valid_mask": None}
        if head.training and targets is not None:
            forward, truth = head.forward, self._truth(frames, targets)
            settings["forward"] = lambda levels, _truth=None: forward(levels, truth)
        with with_attributes(head, **settings):
            yield

    def _truth(self, frames: Sequence[Letterbox], targets: Sequence[Target]) -> dict[str, Any]:
        truth = truth_for_losses(frames, targets, self.max_size, self.max_size)
        counts = [len(target["labels"]) for target in targets]
        return {**truth, "batch_idx": truth["batch_idx"].long(), "gt_groups": counts}

    def _losses(self, raw: _Raw, frames: Sequence[Letterbox], targets: Sequence[Target]) -> Losses:
        """Give ultralytics' own terms, each summed over the layers and the denoising queries."""
        from ultralytics.models.utils.loss import RTDETRDetectionLoss

        denoised, (boxes, logits) = raw.parted()
        boxes = torch.cat([widened(raw.proposed_boxes)[None], boxes])
        logits = torch.cat([widened(raw.proposed_logits)[None], logits])
        criterion = RTDETRDetectionLoss(nc=self.class_count, use_vfl=True)
        with torch.autocast(boxes.device.type, enabled=False):
            truth = self._truth(frames, targets)
            terms = criterion((boxes, logits), truth, *denoised, raw.denoising)
        return {
            kind: torch.stack([terms[name] for name in terms if name.startswith(kind)]).sum()
            for kind in ("loss_class", "loss_bbox", "loss_giou")
        }


def _as_raw(outputs: object) -> _Raw | None:
    if isinstance(outputs, list | tuple) and len(outputs) == len(_Raw._fields):
        return _Raw(*outputs)
    return None
