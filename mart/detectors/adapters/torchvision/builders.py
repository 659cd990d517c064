"""The ready detectors. Each `.model` is a stock torchvision module with stock weight names."""

from dataclasses import dataclass
from typing import Any, Required, TypedDict, Unpack

import torch
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock, LastLevelP6P7

from mart.detectors.adapters.torchvision.backbones import resnet, set_frozen_eps
from mart.detectors.adapters.torchvision.one_stage import OneStageDetector
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.errors import UserError, require_int

# ImageNet's colours, then depth as a share of 1000 m: 50 m, give or take 50.
_MEAN = (0.485, 0.456, 0.406, 0.05)
_STD = (0.229, 0.224, 0.225, 0.05)


@dataclass(kw_only=True)
class _Settings:
    num_classes: int
    channels: int = 3
    backbone_weights: str | None = None
    trainable_backbone_layers: int = 3
    min_size: int = 800
    max_size: int = 1333
    detections_per_image: int = 100
    norm_eps: float | None = None
    fast_paths: bool = True

    def __post_init__(self) -> None:
        for key in ("min_size", "max_size", "detections_per_image"):
            require_int(key, getattr(self, key), minimum=1)
        if self.channels not in (3, 4):
            raise UserError(f"channels={self.channels} must be 3, or 4 with depth.")

    @property
    def candidates(self) -> int:
        """The boxes that NMS chooses from: torchvision's 1000, and more for a higher limit."""
        return max(1000, 3 * self.detections_per_image)

    def pyramid(
        self,
        name: str,
        stages: dict[int, int],
        *,
        width: int = 256,
        top: ExtraFPNBlock | None = None,
    ) -> BackboneWithFPN:
        """An FPN on the given stages (number: channels) of a ResNet."""
        body = resnet(
            name,
            weights=self.backbone_weights,
            trainable_layers=self.trainable_backbone_layers,
            channels=self.channels,
        )
        set_frozen_eps(body, self.norm_eps)
        names = {f"layer{stage}": str(level) for level, stage in enumerate(stages)}
        return BackboneWithFPN(body, names, list(stages.values()), width, extra_blocks=top)

    def laid_out(self, model: Any) -> Any:
        """A model of our own is kept channels-last, which saves training a copy in each step."""
        return model.to(memory_format=torch.channels_last) if self.fast_paths else model

    def input_arguments(self) -> dict[str, object]:
        return {
            "min_size": self.min_size,
            "max_size": self.max_size,
            "image_mean": list(_MEAN[: self.channels]),
            "image_std": list(_STD[: self.channels]),
        }


class DetectorSettings(TypedDict, total=False):
    """What every builder takes. The defaults are torchvision's, with random weights."""

    num_classes: Required[int]  # with the background
    channels: int  # 4 with depth
    backbone_weights: str | None  # `torchvision`, `hf:<repo>`, a file, or None
    trainable_backbone_layers: int
    min_size: int
    max_size: int
    detections_per_image: int
    norm_eps: float | None  # of the frozen norms
    fast_paths: bool


def faster_rcnn(**given: Unpack[DetectorSettings]) -> FasterRCNNDetector:
    """torchvision's `fasterrcnn_resnet50_fpn`."""
    settings = _Settings(**given)
    model = FasterRCNN(
        settings.pyramid("resnet50", {1: 256, 2: 512, 3: 1024, 4: 2048}),
        settings.num_classes,
        box_detections_per_img=settings.detections_per_image,
        rpn_pre_nms_top_n_test=settings.candidates,
        rpn_post_nms_top_n_test=settings.candidates,
        **settings.input_arguments(),
    )
    return FasterRCNNDetector(settings.laid_out(model), fast_paths=settings.fast_paths)


def small_faster_rcnn(**given: Unpack[DetectorSettings]) -> FasterRCNNDetector:
    """A Faster R-CNN for CPUs: three stages of ResNet-18, a 64-channel FPN, anchors from 16 px."""
    settings = _Settings(**given)
    width, hidden = 64, 256
    proposals = 3 * max(settings.detections_per_image, 100)
    model = FasterRCNN(
        settings.pyramid("resnet18", {1: 64, 2: 128, 3: 256}, width=width),
        rpn_anchor_generator=AnchorGenerator(((16,), (32,), (64,), (128,)), ((0.5, 1, 2),) * 4),
        rpn_pre_nms_top_n_train=proposals,
        rpn_pre_nms_top_n_test=proposals,
        rpn_post_nms_top_n_train=proposals,
        rpn_post_nms_top_n_test=proposals,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], output_size=7, sampling_ratio=2),
        box_head=TwoMLPHead(width * 7 * 7, hidden),
        box_predictor=FastRCNNPredictor(hidden, settings.num_classes),
        box_batch_size_per_image=128,
        box_detections_per_img=settings.detections_per_image,
        **settings.input_arguments(),
    )
    return FasterRCNNDetector(settings.laid_out(model), fast_paths=settings.fast_paths)


def retinanet(**given: Unpack[DetectorSettings]) -> OneStageDetector:
    """torchvision's `retinanet_resnet50_fpn`."""
    return _one_stage(RetinaNet, _Settings(**given))


def fcos(**given: Unpack[DetectorSettings]) -> OneStageDetector:
    """torchvision's `fcos_resnet50_fpn`."""
    return _one_stage(FCOS, _Settings(**given))


def _one_stage(kind: type[RetinaNet | FCOS], settings: _Settings) -> OneStageDetector:
    model = kind(
        settings.pyramid("resnet50", {2: 512, 3: 1024, 4: 2048}, top=LastLevelP6P7(256, 256)),
        settings.num_classes,
        detections_per_img=settings.detections_per_image,
        topk_candidates=settings.candidates,
        **settings.input_arguments(),
    )
    return OneStageDetector(settings.laid_out(model), fast_paths=settings.fast_paths)
