"""Export a torchvision detector as a state dict, with the code that builds its model again.

A state dict holds no sizes, anchors or thresholds. So the model is compared with each stock model
of its kind, and the code builds the nearest of them and sets what differs.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from mart.detectors.adapter import Adapter
from mart.detectors.adapters.alterations import alterations
from mart.detectors.adapters.state_dicts import as_state_dict
from mart.detectors.adapters.torchvision.base import TorchvisionDetector, count_outputs
from mart.detectors.adapters.torchvision.builders import small_faster_rcnn
from mart.detectors.adapters.torchvision.models import ARCHITECTURES, shaped_like
from mart.detectors.adapters.torchvision.pickled_models import (
    LayerAttributes,
    describe_layers,
    differences,
)
from mart.detectors.registry import Export
from mart.errors import UserError
from mart.storage.checkpoints import Checkpoint

_STEM = "backbone.body.conv1.weight"  # (64, channels, 7, 7)
_SIZES_AND_LIMIT = ("min_size", "max_size", "detections_per_img")
_ONLY_BOXES = (
    "mart tests and trains only boxes. If it has trained this model, its masks or keypoints may "
    "be spoiled, so test them, or train their head again, before you ship it."
)
_IMPORTS = """\
from torch import nn
from torchvision import models, ops
from torchvision.models import detection
"""
# What `small_faster_rcnn` builds by default, in torchvision's own terms.
_SMALL_FASTER_RCNN = """\
stages = {{'layer1': '0', 'layer2': '1', 'layer3': '2'}}
body = models.resnet18(norm_layer=ops.FrozenBatchNorm2d)
model = detection.FasterRCNN(
    detection.backbone_utils.BackboneWithFPN(body, stages, [64, 128, 256], 64),
    rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(
        [[16], [32], [64], [128]], [[0.5, 1, 2]] * 4
    ),
    rpn_pre_nms_top_n_train=300, rpn_post_nms_top_n_train=300,
    rpn_pre_nms_top_n_test=300, rpn_post_nms_top_n_test=300,
    box_roi_pool=ops.MultiScaleRoIAlign(['0', '1', '2'], 7, 2),
    box_head=detection.faster_rcnn.TwoMLPHead(64 * 7 * 7, 256),
    box_predictor=detection.faster_rcnn.FastRCNNPredictor(256, {outputs}),
    box_batch_size_per_image=128,
)"""


def export(detector: Adapter) -> Export | None:
    if not isinstance(detector, TorchvisionDetector):
        return None
    state_dict = as_state_dict(detector, partial(_building, detector.model))
    if detector.has_masks_or_keypoints:
        return replace(state_dict, left_out=[_ONLY_BOXES])
    return state_dict


def _building(model: nn.Module) -> list[str] | None:
    """Give the lines that build this model with torchvision alone, if it is near a stock one."""
    weights = model.state_dict()
    outputs = count_outputs(weights)
    if outputs is None or alterations(model):
        return None
    choices = []
    with torch.device("meta"), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        for stock, code in _stock_models(model, outputs):
            lines = [_IMPORTS, code]
            if _STEM in weights and weights[_STEM].shape[1] == 4 and _STEM in stock.state_dict():
                stock.backbone.body.conv1 = nn.Conv2d(4, 64, 7, 2, 3, bias=False)
                lines.append("model.backbone.body.conv1 = nn.Conv2d(4, 64, 7, 2, 3, bias=False)")
            if _shapes(stock) == _shapes(model):
                with suppress(UserError):  # they differ in more than settings
                    choices.append([*lines, *_adjustments(stock, model)])
    return min(choices, key=len, default=None)


def _stock_models(model: nn.Module, outputs: int) -> Iterator[tuple[Any, str]]:
    """Give each stock model of the same class, with the code that builds it."""
    if type(model) is FasterRCNN:
        small = small_faster_rcnn(num_classes=outputs).model
        yield small, _SMALL_FASTER_RCNN.format(outputs=outputs)
    saved = Checkpoint(state_dict=model.state_dict())
    for arch in ARCHITECTURES:
        if not arch.startswith(type(model).__name__.lower()):
            continue
        stock = shaped_like(arch, outputs, saved)
        arguments = f"weights_backbone=None, num_classes={outputs}"
        if "keypoint" in arch:
            keypoints = stock.roi_heads.keypoint_predictor.out_channels
            arguments += f", num_keypoints={keypoints}"
        if "ssdlite" in arch and stock.backbone.features[1][3].out_channels == 960:
            # torchvision builds the wider last layers only for a backbone from ImageNet.
            arguments = f"weights_backbone='DEFAULT', num_classes={outputs}"
        yield stock, f"model = models.get_model({arch!r}, {arguments})"


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    """A live norm takes the weights of a frozen one, and gives the same outputs in eval mode."""
    weights = model.state_dict().items()
    return {name: each.shape for name, each in weights if "num_batches_tracked" not in name}


def _adjustments(stock: nn.Module, model: nn.Module) -> list[str]:
    layers = dict(model.named_modules())
    described = Checkpoint(state_dict={}, blueprint=describe_layers(layers))
    changed = differences(stock, described, Path(), keep_eps=False)
    for place, layer in stock.named_modules():
        for name in _SIZES_AND_LIMIT:
            value = getattr(layers.get(place), name, None)
            if value != getattr(layer, name, None):
                changed.setdefault(place, {})[name] = value
    lines = _setting_eps(layers, changed)
    for place, values in changed.items():
        layer = layers[place]
        if values and isinstance(layer, AnchorGenerator | DefaultBoxGenerator):
            lines.append(f"{_code_for(place)} = {_new_anchors(layer)}")
        else:
            lines += [f"{_code_for(place)}.{name} = {value!r}" for name, value in values.items()]
    return lines


def _setting_eps(layers: dict[str, nn.Module], changed: LayerAttributes) -> list[str]:
    """If all norms have the same new epsilon, take it out of `changed`, and set it in a loop."""
    values = {layer.eps for layer in layers.values() if "BatchNorm2d" in type(layer).__name__}
    places = [place for place in changed if "BatchNorm2d" in type(layers[place]).__name__]
    if len(values) != 1 or not places:
        return []
    for place in places:
        del changed[place]
    return [
        "for layer in model.modules():\n"
        "    if isinstance(layer, nn.BatchNorm2d | ops.FrozenBatchNorm2d):\n"
        f"        layer.eps = {values.pop()!r}"
    ]


def _new_anchors(generator: Any) -> str:
    """A generator works out its anchors when it is made, so setting its attributes is too late."""
    if isinstance(generator, AnchorGenerator):
        kind, names = "AnchorGenerator", ["sizes", "aspect_ratios"]
    else:
        kind, names = "DefaultBoxGenerator", ["aspect_ratios", "scales", "steps", "clip"]
    arguments = ", ".join(f"{name}={getattr(generator, name)!r}" for name in names)
    return f"detection.anchor_utils.{kind}({arguments})"


def _code_for(place: str) -> str:
    if any(part.isdigit() for part in place.split(".")):
        return f"model.get_submodule({place!r})"
    return f"model.{place}".removesuffix(".")
