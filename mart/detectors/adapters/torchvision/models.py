"""Every detection model of torchvision: adapt one, or build it by name."""

from functools import partial
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet, ssdlite
from torchvision.models.detection.ssd import SSD
from torchvision.ops import FrozenBatchNorm2d

from mart.detectors.adapter import Adapter, checked_names, require_colours
from mart.detectors.adapters.torchvision.backbones import set_frozen_eps
from mart.detectors.adapters.torchvision.base import TorchvisionDetector
from mart.detectors.adapters.torchvision.one_stage import OneStageDetector
from mart.detectors.adapters.torchvision.ssd import SSDDetector
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.errors import UserError, require_choice, require_int
from mart.storage.checkpoints import Checkpoint, find_weight

ARCHITECTURES: list[str] = models.list_models(detection)
# How many boxes NMS chooses from: for each detection that it keeps, and by torchvision's default.
_BOXES_PER_DETECTION = 3
_USUAL_BOXES = 1000


def adapt(model: object, *, fast_paths: bool = True) -> TorchvisionDetector | None:
    if isinstance(model, FasterRCNN):
        return FasterRCNNDetector(model, fast_paths=fast_paths)
    if isinstance(model, SSD):
        return SSDDetector(model, fast_paths=fast_paths)
    if isinstance(model, RetinaNet | FCOS):
        return OneStageDetector(model, fast_paths=fast_paths)
    return None


def torchvision_model(
    *,
    arch: str,
    pretrained: bool = False,
    num_classes: int | None = None,
    channels: int = 3,
    min_size: int | None = None,
    max_size: int | None = None,
    detections_per_image: int | None = None,
    norm_eps: float | None = None,
    fast_paths: bool = True,
    saved: Checkpoint | None = None,
) -> Adapter:
    """Build a detection model of `torchvision.models.get_model`. None keeps its own setting.

    Args:
        pretrained: Download its COCO weights.
        num_classes: With the background.
        norm_eps: The epsilon of its frozen norms.
        saved: Weights that it will get. One name stands for several variants, and they tell which.
    """
    require_choice("arch", arch, ARCHITECTURES)
    require_colours("torchvision", channels)
    model = _pretrained(arch) if pretrained else shaped_like(arch, num_classes, saved)
    model.requires_grad_(True)  # torchvision would choose by where the weights come from
    if norm_eps is None and saved is not None and saved.blueprint:
        norm_eps = saved.blueprint.get("norm_eps")
    set_frozen_eps(model, norm_eps)
    if isinstance(model, SSD) and (min_size, max_size) != (None, None):
        raise UserError(f"arch={arch} has a fixed size. Leave min_size and max_size at null.")
    if min_size is not None:
        model.transform.min_size = (require_int("min_size", min_size, minimum=1),)
    if max_size is not None:
        model.transform.max_size = require_int("max_size", max_size, minimum=1)
    if detections_per_image is not None:
        _set_limit(model, require_int("detections_per_image", detections_per_image, minimum=1))
    detector = adapt(model, fast_paths=fast_paths)
    assert detector is not None
    if pretrained:
        names = models.get_model_weights(arch)["DEFAULT"].meta["categories"]
        detector.class_names = checked_names(names[1:])
    return detector


def _set_limit(model: Any, limit: int) -> None:
    """A high limit also needs more boxes before NMS than torchvision keeps."""
    getattr(model, "roi_heads", model).detections_per_img = limit
    before_nms = _BOXES_PER_DETECTION * limit
    if before_nms <= _USUAL_BOXES:
        return
    if isinstance(model, FasterRCNN):
        for quota in model.rpn._pre_nms_top_n, model.rpn._post_nms_top_n:
            quota["testing"] = max(quota["testing"], before_nms)
    else:
        model.topk_candidates = max(model.topk_candidates, before_nms)


def _pretrained(arch: str) -> Any:
    try:
        return models.get_model(arch, weights="DEFAULT", progress=False)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"arch={arch}: its COCO weights could not be downloaded ({error}). Give weights=FILE, "
            "or model.pretrained=false for random ones."
        ) from error


def shaped_like(arch: str, num_classes: int | None, saved: Checkpoint | None) -> Any:
    """Build `arch` with random weights, in the variant whose layers `saved` fits."""
    weights = {} if saved is None else saved.state_dict
    keypoints = find_weight(weights, "kps_score_lowres.bias") if "keypoint" in arch else None
    extra = {} if keypoints is None else {"num_keypoints": len(keypoints)}
    model = models.get_model(arch, weights_backbone=None, num_classes=num_classes, **extra)
    tail = find_weight(weights, "backbone.features.1.3.0.weight") if "ssdlite" in arch else None
    if tail is not None and len(tail) != model.backbone.features[1][3].out_channels:
        _give_full_tail(model, num_classes or 91)
    has_live_norms = any(key.endswith("num_batches_tracked") for key in weights)
    if weights and not has_live_norms:
        _freeze_norms(model)
    return model


def _give_full_tail(model: Any, num_classes: int) -> None:
    """SSDlite has wider last layers if it was trained from an ImageNet backbone."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    features = models.mobilenet_v3_large(norm_layer=norm).features
    model.backbone = ssdlite.SSDLiteFeatureExtractorMobileNet(features, 13, norm)
    anchors = model.anchor_generator.num_anchors_per_location()
    model.head = ssdlite.SSDLiteHead([672, 960, 512, 256, 256, 128], anchors, num_classes, norm)


def _freeze_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, FrozenBatchNorm2d(norm.num_features, norm.eps))
