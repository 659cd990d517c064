"""torchvision's family, and what can be told from its files of weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from torch import nn
from torchvision import models
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.ops import FrozenBatchNorm2d

from mart.detectors.adapter import Blueprint
from mart.detectors.adapters.torchvision.base import count_outputs
from mart.detectors.adapters.torchvision.models import ARCHITECTURES, adapt
from mart.detectors.adapters.torchvision.pickled_models import (
    apply_settings,
    differences,
    read_settings,
)
from mart.detectors.adapters.torchvision.saving import export
from mart.detectors.registry import Family, ModelChoice, StateDict
from mart.errors import UserError
from mart.storage.checkpoints import Checkpoint, find_weight

# mart's own models, each with the stock architecture that has the same weights.
_OWN_MODELS = {
    "small_faster_rcnn": None,
    "torchvision_faster_rcnn": "fasterrcnn_resnet50_fpn",
    "torchvision_retinanet": "retinanet_resnet50_fpn",
    "torchvision_fcos": "fcos_resnet50_fpn",
}
_STOCK_MODELS = {arch: ModelChoice("torchvision", arch) for arch in ARCHITECTURES}
# These files were trained with no epsilon in their norms. Their names end in their hash.
_HASHES_WITHOUT_EPS = tuple(
    Path(models.get_model_weights(f"{name}_resnet50_fpn")["COCO_V1"].url).stem.rpartition("-")[2]
    for name in ("fasterrcnn", "keypointrcnn", "maskrcnn", "retinanet")
)
_COCO_OUTPUTS = 91
_COCO_KEYPOINTS = 17
# Below this variance, an epsilon of 1e-5 changes a channel by over 0.5%.
_SMALL_VARIANCE = 1e-3


def _describe_weights(checkpoint: Checkpoint, content: object, path: Path) -> Checkpoint:
    """Add the settings of a model that was pickled whole, or of a file that torchvision ships."""
    checkpoint = read_settings(content, checkpoint, path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest.startswith(_HASHES_WITHOUT_EPS):
        checkpoint.model_settings |= {"norm_eps": 0.0}
    return checkpoint


def _count_channels(weights: StateDict) -> int | None:
    stem = find_weight(weights, "backbone.body.conv1.weight")  # (64, channels, 7, 7)
    return None if stem is None else stem.shape[1]


def _restore(
    network: nn.Module, checkpoint: Checkpoint, path: Path, config: Mapping[str, object]
) -> Blueprint:
    """Give the network the thresholds, anchors and other attributes of a pickled model."""
    is_bare = checkpoint.architecture is None and checkpoint.blueprint is None
    chose_eps = config.get("norm_eps") is not None
    if is_bare and "norm_eps" in config and not chose_eps:
        _require_known_eps(network, path)
    attributes = differences(network, checkpoint, path, keep_eps=chose_eps)
    apply_settings(network, attributes)
    return {"attributes": attributes} if attributes else {}


def _require_known_eps(network: nn.Module, path: Path) -> None:
    """Refuse what may be a copy of torchvision's COCO weights, where their epsilon would matter."""
    if not isinstance(network, FasterRCNN | RetinaNet):
        return
    weights = network.state_dict()
    keypoints = find_weight(weights, "kps_score_lowres.bias")
    has_coco_keypoints = keypoints is not None and len(keypoints) == _COCO_KEYPOINTS
    has_coco_head = has_coco_keypoints or count_outputs(weights) == _COCO_OUTPUTS
    is_resnet50 = "backbone.body.layer4.2.conv3.weight" in weights
    if not (is_resnet50 and has_coco_head):
        return
    norms = [layer for layer in network.modules() if isinstance(layer, FrozenBatchNorm2d)]
    least_variance = min((float(norm.running_var.min()) for norm in norms), default=0)
    # Weights with a variance of 0 can't have run without an epsilon.
    if 0 < least_variance < _SMALL_VARIANCE:
        raise UserError(
            f"{path} has COCO's head, and no state dict holds the epsilon of the frozen norms. Add "
            "model.norm_eps=0 for a copy of torchvision's COCO weights or a model that was tuned "
            "from them, and model.norm_eps=1e-5 for any other."
        )


TORCHVISION = Family(
    library="torchvision",
    adapt=adapt,
    describe_weights=_describe_weights,
    count_outputs=count_outputs,
    count_channels=_count_channels,
    restore=_restore,
    models_to_try=[
        *map(ModelChoice, _OWN_MODELS),
        *(model for arch, model in _STOCK_MODELS.items() if arch not in _OWN_MODELS.values()),
    ],
    pretrained_models=_STOCK_MODELS,
    export=export,
)
