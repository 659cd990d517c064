"""Hugging Face's DETR as a `Detector`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import normalize, resize

from mart.detectors.adapter import Adapter, not_finite
from mart.detectors.backbones import resnet
from mart.detectors.folding import folded_stages
from mart.detectors.log_odds import softmax_log_odds
from mart.errors import UserError, require_int
from mart.types import Candidates, Detections, DetectorOutput, Target

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class HuggingFaceDetector(Adapter):
    """Holds a transformers `DetrForObjectDetection` as `.model`. Its class i is label i + 1.

    Resizing and normalising are done here in torch, so that gradients reach the stored pixels.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        min_size: int = 800,
        max_size: int = 1333,
        detections_per_image: int = 100,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.min_size = require_int("min_size", min_size, minimum=1)
        self.max_size = require_int("max_size", max_size, minimum=1)
        self.limit = require_int("detections_per_image", detections_per_image, minimum=1)
        self.training = model.training
        config = self.model.config
        names = [config.id2label.get(index) for index in range(config.num_labels)]
        self.class_names = [None if name == "N/A" else name for name in names]

    @property
    def class_count(self) -> int:
        return int(self.model.config.num_labels)

    @property
    def detection_limit(self) -> int:
        return self.limit

    def settings(self) -> dict[str, Any]:
        return {"min_size": self.min_size, "max_size": self.max_size, "limit": self.limit}

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        logits, boxes = self._predict(images)
        output = DetectorOutput()
        if targets is not None:
            output.losses = self._losses(logits, boxes, images, targets)
        if detect:
            found = _as_candidates(logits.detach(), boxes.detach(), images)
            output.detections = [self._best_classes(candidates) for candidates in found]
            output.overflowed = not_finite(logits, boxes)
        return output

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        return _as_candidates(*self._predict(images), images)

    def _predict(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        resized = [normalize(self._resize(image), _MEAN, _STD) for image in images]
        height, width = (max(image.shape[axis] for image in resized) for axis in (1, 2))
        paddings = [(0, width - image.shape[2], 0, height - image.shape[1]) for image in resized]
        pairs = list(zip(resized, paddings, strict=True))
        outputs = self.model(
            pixel_values=torch.stack([F.pad(image, pad) for image, pad in pairs]),
            pixel_mask=torch.stack([F.pad(torch.ones_like(image[0]), pad) for image, pad in pairs]),
        )
        return outputs.logits.float(), outputs.pred_boxes.float()

    def _resize(self, image: Tensor) -> Tensor:
        if self.min_size >= self.max_size:
            return torch.as_tensor(resize(image, None, max_size=self.max_size))
        return torch.as_tensor(resize(image, [self.min_size], max_size=self.max_size))

    def _losses(
        self, logits: Tensor, boxes: Tensor, images: Sequence[Tensor], targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        labels = [
            {
                "class_labels": target["labels"] - 1,
                "boxes": box_convert(target["boxes"] / _extent(image), "xyxy", "cxcywh"),
            }
            for image, target in zip(images, targets, strict=True)
        ]
        config = self.model.config
        _, terms, _ = self.model.loss_function(logits, labels, logits.device, boxes, config)
        return {
            "loss_ce": terms["loss_ce"],
            "loss_bbox": terms["loss_bbox"] * config.bbox_loss_coefficient,
            "loss_giou": terms["loss_giou"] * config.giou_loss_coefficient,
        }

    def _best_classes(self, candidates: Candidates) -> Detections:
        logits, columns = candidates.logits.max(dim=1)
        order = logits.argsort(descending=True, stable=True)[: self.limit]
        return {
            "boxes": candidates.boxes[order, 0],
            "scores": logits[order].sigmoid(),
            "labels": columns[order] + 1,
        }


def _extent(image: Tensor) -> Tensor:
    return image.new_tensor([image.shape[-1], image.shape[-2]] * 2, dtype=torch.float32)


def _as_candidates(logits: Tensor, boxes: Tensor, images: Sequence[Tensor]) -> list[Candidates]:
    found = []
    for image_logits, image_boxes, image in zip(logits, boxes, images, strict=True):
        odds = softmax_log_odds(image_logits)[:, :-1]  # the last output is "no object"
        pixels = box_convert(image_boxes, "cxcywh", "xyxy") * _extent(image)
        found.append(Candidates(boxes=pixels[:, None].expand(-1, odds.shape[1], -1), logits=odds))
    return found


class _FoldedResNet50(nn.Module):
    """Stands in for timm's ResNet-50, whose weights have the same names."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        for name, child in resnet("resnet50", weights=None, trainable_layers=3).named_children():
            self.add_module(name, child)
        self.load_state_dict(original.state_dict())
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return list(folded_stages(self, pixels).values())


def hugging_face(
    *,
    repo: str = "facebook/detr-resnet-50",
    num_classes: int | None = None,
    pretrained: bool = True,
    channels: int = 3,
    min_size: int = 800,
    max_size: int = 1333,
    detections_per_image: int = 100,
    fast_paths: bool = True,
) -> HuggingFaceDetector:
    """Load a DETR from the hub or a folder. Another `num_classes` gives it a new class head."""
    try:
        import transformers
    except ImportError as error:
        raise UserError('model=hf_detr needs an extra: pip install ".[hf]"') from error
    if channels != 3:
        raise UserError("model=hf_detr takes colours only. Set modalities=[rgb].")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(repo, trust_remote_code=False)
        if config.model_type != "detr":
            raise ValueError(f"it is a {config.model_type}, not a DETR")
        config.auxiliary_loss = False
        if num_classes is not None and num_classes - 1 != config.num_labels:
            config.num_labels = num_classes - 1
        kind: Any = transformers.DetrForObjectDetection
        if pretrained:
            model = kind.from_pretrained(repo, config=config, ignore_mismatched_sizes=True)
        else:
            model = kind(config)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"repo={repo} can't be loaded ({cause}). Give a DETR's repo or folder."
        ) from error
    encoder = model.model.backbone
    if (
        fast_paths
        and getattr(config.backbone_config, "backbone", None) == "resnet50"
        and not config.dilation
    ):
        encoder.model = _FoldedResNet50(encoder.model)
    return HuggingFaceDetector(
        model.train(),
        min_size=min_size,
        max_size=max_size,
        detections_per_image=detections_per_image,
    )
