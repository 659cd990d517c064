"""torchvision's RetinaNet and FCOS as a `Detector`.

RetinaNet is from Lin et al., 2017, "Focal Loss for Dense Object Detection", and FCOS from Tian et
al., 2019, "FCOS: Fully Convolutional One-Stage Object Detection".
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection import FCOS

from mart.detectors.adapter import Settings
from mart.detectors.adapters.candidates import likeliest, log_odds, not_finite
from mart.detectors.adapters.torchvision.base import Encoded, TorchvisionDetector
from mart.detectors.fast.prepared import widened
from mart.runtime.randomness import own_draws
from mart.types import Candidates, Detections, DetectorOutput, Losses, Target


class OneStageDetector(TorchvisionDetector):
    """Losses, detections or both from one pass, in either mode. Boxes are decoded in float32.

    These heads have an output for label 0 too. It is no class, unless the detector is given a name
    for every output; then output i is label i + 1.
    """

    may_lack_background = True

    @property
    def class_count(self) -> int | None:
        count = super().class_count
        return None if count is None else count + self._shift

    @property
    def label_shift(self) -> int:
        return self._shift

    def settings(self) -> Settings:
        return {**super().settings(), "shift": self._shift}

    def name_classes(self, names: Sequence[str | None]) -> None:
        self._shift = int(len(names) - 1 == super().class_count)
        super().name_classes(names)

    def _output(self, encoded: Encoded, *, detect: bool) -> DetectorOutput:
        outputs, anchors, per_level = self._head(encoded)
        output = DetectorOutput()
        if encoded.targets:
            output.losses = self._losses(encoded.targets, outputs, anchors, per_level)
        if detect:
            output.detections = self._detections(encoded, outputs, anchors, per_level)
            output.overflowed = not_finite(*outputs.values())
        return output

    def _losses_per_image(
        self, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> list[Losses]:
        encoded = self.encode(images, targets, own_draws)
        outputs, anchors, per_level = self._head(encoded)
        by_image = {name: values.split(1) for name, values in outputs.items()}
        losses = []
        for index, target in enumerate(encoded.targets):
            own = {name: rows[index] for name, rows in by_image.items()}
            losses.append(self._losses([target], own, [anchors[index]], per_level))
        return losses

    def _candidates(self, encoded: Encoded) -> list[Candidates]:
        outputs, anchors, _ = self._head(encoded)
        is_fcos = isinstance(self.model, FCOS)
        coder = self.model.box_coder
        found = []
        for index, image_anchors in enumerate(anchors):
            logits = outputs["cls_logits"][index, :, 1 - self._shift :]
            if is_fcos:  # its score is a geometric mean with the centre-ness
                centred = F.logsigmoid(outputs["bbox_ctrness"][index])
                logits = log_odds((F.logsigmoid(logits) + centred) / 2)
            best = likeliest(logits)
            decode = coder.decode if is_fcos else coder.decode_single
            boxes = decode(outputs["bbox_regression"][index, best], image_anchors[best])
            boxes = encoded.to_original(boxes, index)[:, None].expand(-1, logits.shape[1], -1)
            found.append(Candidates(boxes=boxes, logits=logits[best]))
        return found

    def _head(self, encoded: Encoded) -> tuple[dict[str, Tensor], list[Tensor], list[int]]:
        """Give the head's outputs (B, N, ...), each image's anchors (N, 4), and N by level."""
        features = list(encoded.features.values())
        outputs = {name: widened(values) for name, values in self.model.head(features).items()}
        generator = self.model.anchor_generator
        shapes = zip(features, generator.num_anchors_per_location(), strict=True)
        per_level = [level[0, 0].numel() * per_cell for level, per_cell in shapes]
        return outputs, encoded.anchors(generator), per_level

    def _losses(
        self,
        targets: list[Target],
        outputs: dict[str, Tensor],
        anchors: list[Tensor],
        per_level: list[int],
    ) -> Losses:
        levels = [per_level] if isinstance(self.model, FCOS) else []
        shifted = [{**target, "labels": target["labels"] - self._shift} for target in targets]
        return dict(self.model.compute_loss(shifted, outputs, anchors, *levels))

    @torch.no_grad()
    def _detections(
        self,
        encoded: Encoded,
        outputs: dict[str, Tensor],
        anchors: list[Tensor],
        per_level: list[int],
    ) -> list[Detections]:
        found = self.model.postprocess_detections(
            {name: list(values.split(per_level, dim=1)) for name, values in outputs.items()},
            [list(image_anchors.split(per_level)) for image_anchors in anchors],
            encoded.images.image_sizes,
        )
        for index, detections in enumerate(found):
            detections["boxes"] = encoded.to_original(detections["boxes"], index)
            detections["labels"] += self._shift
        return [{key: each[key][each["labels"] > 0] for key in each} for each in found]
