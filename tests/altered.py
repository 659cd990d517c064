"""Small models of each family, what they detect by themselves, and ways to alter them."""

import copy
import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import clip_boxes_to_image

from mart.detectors import as_detector, small_faster_rcnn
from mart.detectors.adapters.transformers.adapter import HuggingFaceDetector
from tests import families

TORCHVISION = ["faster_rcnn", "retinanet", "fcos", "ssd"]
BY_PARTS = [*TORCHVISION, "yolov8n", "yolo26n"]
FAMILIES = [*BY_PARTS, "detr", "rt_detr"]


def model_of(family):
    return copy.deepcopy(_built(family)[0])


def adapter_of(family, model):
    if family in BY_PARTS:
        return as_detector(model)
    return HuggingFaceDetector(model, processor=_built(family)[1], detections_per_image=None)


@functools.cache
def _built(family):
    if family in families.TRANSFORMERS:
        return families.transformers_model(family)
    if family == "ssd":
        return families.torchvision_model("ssdlite320_mobilenet_v3_large"), None
    if family.startswith("yolo"):
        model = families.yolo_model(family)
        model.end2end = family == "yolo26n"
        return model, None
    torch.manual_seed(0)
    model = small_faster_rcnn(num_classes=4, min_size=64, max_size=96).model
    model.roi_heads.detections_per_img = 10
    model.rpn._post_nms_top_n = {"training": 30, "testing": 30}
    model.rpn.fg_bg_sampler.batch_size_per_image = 10_000  # all, so that no loss is random
    if family != "faster_rcnn":
        anchors = AnchorGenerator(((8,), (16,), (32,), (64,)), ((1.0,),) * 4)
        settings = {"min_size": 64, "max_size": 96, "score_thresh": 0, "detections_per_img": 10}
        kind = RetinaNet if family == "retinanet" else FCOS
        model = kind(model.backbone, 4, anchor_generator=anchors, **settings)
    for name, weight in model.named_parameters():  # scores that don't tie
        if name.startswith("head.") and weight.ndim > 1:
            nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model.eval(), None


@torch.no_grad()
def own_detections(family, model, images):
    """Those of `model(...)` and its own library's post-processing, on `families.pictures()`."""
    if family in TORCHVISION:
        found = model([image.clone() for image in images])
        return [{key: each[key][each["labels"] > 0] for key in each} for each in found]
    if family not in BY_PARTS:
        return families.transformers_detections(model, _built(family)[1], images)
    from ultralytics.utils.nms import non_max_suppression

    outputs = model(torch.stack(images))
    rows = non_max_suppression(outputs, 0.001, 0.7, end2end=model.end2end, max_time_img=1e9)
    return [
        {
            "boxes": clip_boxes_to_image(each[:, :4], images[0].shape[1:]),
            "scores": each[:, 4],
            "labels": each[:, 5].long() + 1,
        }
        for each in rows
    ]


def on_floats(change, value):
    """Change every float tensor, wherever it lies in `value`."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.is_floating_point() else value
    if isinstance(value, Mapping):
        changed = copy.copy(value)
        for key, each in value.items():
            changed[key] = on_floats(change, each)
        return changed
    if type(value) in (list, tuple):
        return type(value)(on_floats(change, each) for each in value)
    return value


def blur(pixels):
    return F.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)


def with_hook(part, change, _undo):
    part.register_forward_hook(lambda _part, _args, output: on_floats(change, output))


def with_pre_hook(part, change, _undo):
    part.register_forward_pre_hook(lambda _part, *given: on_floats(change, given), with_kwargs=True)


def with_global_hook(part, change, undo):
    def hook(module, _args, output):
        return on_floats(change, output) if module is part else None

    undo.enter_context(nn.modules.module.register_module_forward_hook(hook))


def with_subclass(part, change, _undo):
    class Own(type(part)):
        def forward(self, *args, **kwargs):
            return super().forward(*on_floats(change, args), **on_floats(change, kwargs))

    part.__class__ = Own


def with_replaced_method(part, change, _undo, name="forward"):
    stock = getattr(part, name)
    setattr(part, name, lambda *args, **kwargs: on_floats(change, stock(*args, **kwargs)))


def with_replaced_class_method(part, change, undo):
    kind = next(each for each in type(part).__mro__ if "forward" in vars(each))
    stock = kind.forward

    @functools.wraps(stock)
    def forward(self, *args, **kwargs):
        output = stock(self, *args, **kwargs)
        return on_floats(change, output) if self is part else output

    kind.forward = forward
    undo.callback(setattr, kind, "forward", stock)


def with_parametrization(part, change, _undo):
    class Change(nn.Module):
        def forward(self, weight):
            return change(weight)

    layers = [each for each in part.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    for layer in layers[-1:]:
        register_parametrization(layer, "weight", Change())


def with_other_padding(part, _change, _undo):
    padding = [c for c in part.modules() if isinstance(c, nn.Conv2d) and c.padding != (0, 0)]
    for conv in padding[:1]:
        conv.padding_mode = "replicate"


ALTERATIONS = [with_hook, with_pre_hook, with_global_hook, with_subclass, with_replaced_method]
ALTERATIONS += [with_replaced_class_method, with_parametrization, with_other_padding]
