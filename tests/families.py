"""A small model of each family, with random weights, and its own library's detections."""

import copy
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

from mart.pixels import to_levels

NAMES = ["pedestrian", "vehicle", "kite"]
YOLOS = [f"yolo{name}" for name in ("v5n", "v6n", "v8n", "v9t", "v10n", "11n", "12n", "26n")]
YOLOS += [f"yolo{name}-{task}" for name in ("v8n", "26n") for task in ("seg", "pose")]
RT_DETRS = ["yolov8n-rtdetr", "rtdetr-l"]
TRANSFORMERS = ["detr", "conditional_detr", "deformable_detr", "yolos"]
TRANSFORMERS += ["rt_detr", "rt_detr_v2", "d_fine"]


def pictures(count=2, size=(64, 96)):
    """8-bit noise, on which no two places tie."""
    return list(torch.randint(256, (count, 3, *size), generator=torch.manual_seed(1)) / 255)


def enliven(model, run):
    """Give the norms the statistics of a pass, or random layers would fade the picture away."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    model.eval()
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        run()
    for norm in norms:
        norm.momentum = 0.1
        norm.running_var += 0.2 * norm.running_var.mean()
    return model.eval()


def torchvision_model(arch, outputs=4):
    torch.manual_seed(0)
    few = {"box_batch_size_per_image": 16, "box_detections_per_img": 10, "box_score_thresh": 0}
    few |= {f"rpn_post_nms_top_n_{mode}": 12 for mode in ("train", "test")}
    settings = few if "rcnn" in arch else {"detections_per_img": 10, "score_thresh": 0}
    sizes = {} if "ssd" in arch else {"min_size": 64, "max_size": 96}
    model = models.get_model(arch, weights_backbone=None, num_classes=outputs, **settings, **sizes)
    if "ssd300" in arch:  # it has no norms that would tame its inputs, which reach 128
        model.transform.image_std = [1.0] * 3
    for name, weight in model.named_parameters():
        if name.endswith("cls_logits.weight"):
            nn.init.normal_(weight, std=0.02)
    if "ssdlite" in arch:
        model.transform.fixed_size = (128, 128)
    return enliven(model, lambda: model(pictures(4)))


def yolo_model(name, classes=3, channels=3, **layers):
    """Any of ultralytics' models by its YAML's name, with `layers` changed in that."""
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    torch.manual_seed(0)
    kinds = {"seg": "Segmentation", "pose": "Pose", "obb": "OBB", "rtdetr": "RTDETRDetection"}
    kind = next((kinds[part] for part in name.split("-") if part in kinds), "Detection")
    layers = tasks.yaml_model_load(f"{name}.yaml") | layers
    model = getattr(tasks, f"{kind}Model")(layers, ch=channels, nc=classes, verbose=False)
    model.names, model.args = dict(enumerate(NAMES[:classes])), {"imgsz": 96}
    for key, weight in model.named_parameters():
        if "cv3" in key and key.endswith(".2.bias"):
            nn.init.constant_(weight, -3)
        elif kind == "RTDETRDetection" and weight.ndim == 2 and not weight.any():
            nn.init.normal_(weight, std=0.02)  # its boxes would not depend on the picture
    return enliven(model, lambda: model(torch.stack(pictures(4))[:, :channels]))


def save_as_its_trainer(model, path, **content):
    from ultralytics.nn.tasks import guess_model_task

    arguments = {"imgsz": 96, "task": guess_model_task(model.yaml) or "detect"}
    saved = {"model": copy.deepcopy(model).half(), "ema": None, "train_args": arguments}
    torch.save(saved | content, path)
    return path


def yolo_predictor(path, images, **settings):
    from ultralytics import YOLO

    arrays = [to_levels(image).permute(1, 2, 0).flip(2).numpy() for image in images]
    results = YOLO(path).predict(arrays, conf=0.001, verbose=False, **settings)
    return as_labelled(results)


def rt_detr_predictor(path, images):
    """It gets them stretched already, since it would round them to 8 bits afterwards."""
    from ultralytics import RTDETR

    squares = F.interpolate(torch.stack(images), (96, 96), mode="bilinear")
    found = as_labelled(RTDETR(path).predict(squares, conf=0.001, verbose=False))
    gain = torch.tensor([images[0].shape[2], images[0].shape[1]] * 2) / 96
    return [each | {"boxes": each["boxes"] * gain} for each in found]


def as_labelled(results):
    return [
        {"boxes": each.boxes.xyxy, "scores": each.boxes.conf, "labels": each.boxes.cls.long() + 1}
        for each in results
    ]


class Brightest(nn.Module):
    """Has torchvision's outputs, and exports in no time."""

    def forward(self, images):
        score = images[0].max()[None]
        return [
            {
                "boxes": score * torch.tensor([[0, 0, 9, 9]]),
                "labels": score.ceil().long(),
                "scores": score,
            }
        ]


def export_yolo(path, **settings):
    """Needs the `onnx` package, which only the current stack can have."""
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from ultralytics import YOLO

    return Path(YOLO(path).export(format="onnx", simplify=False, **settings))


def export_torchvision(model, path, example=None, **settings):
    pytest.importorskip("onnxruntime")
    # The one step that needs the `onnx` package adds custom functions, and these have none.
    step = "torch.onnx._internal.torchscript_exporter.onnx_proto_utils._add_onnxscript_fn"
    with patch(step, lambda graph, _: graph), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tracing
        inputs = (pictures(1) if example is None else example,)
        torch.onnx.export(model, inputs, path, input_names=["image"], dynamo=False, **settings)
    return path


def transformers_model(kind):
    """Give the model and its processor."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    settings = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 8}
    settings |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_attention_heads": 2}
    if kind == "yolos":
        settings = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        settings |= {"intermediate_size": 16, "num_detection_tokens": 8, "image_size": [64, 96]}
    elif kind in ("rt_detr", "rt_detr_v2", "d_fine"):
        settings["backbone_config"] = transformers.RTDetrResNetConfig(
            **stages, out_indices=[2, 3, 4]
        )
        settings |= {"encoder_hidden_dim": 32, "num_denoising": 4}
        settings |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
    else:
        settings["backbone_config"] = transformers.ResNetConfig(**stages, out_indices=[2, 3, 4])
    if kind == "deformable_detr":
        settings |= {"with_box_refine": True, "two_stage": True, "two_stage_num_proposals": 8}
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(NAMES)), **settings)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for weight in model.parameters():  # many start at zero, or so small that nothing gets through
        if weight.ndim > 1 and weight.numel():
            nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    if "encoder_hidden_dim" in settings:
        processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 96})
    else:
        kind = type(model).__name__.replace("ForObjectDetection", "ImageProcessor")
        processor = getattr(transformers, kind)(size={"shortest_edge": 64, "longest_edge": 96})
    return enliven(model, lambda: model(torch.stack(pictures(4)))), processor


@torch.no_grad()
def transformers_detections(model, processor, images):
    outputs = model(**processor([to_levels(image) for image in images], return_tensors="pt"))
    sizes = [tuple(image.shape[1:]) for image in images]
    found = processor.post_process_object_detection(outputs, threshold=0, target_sizes=sizes)
    return [each | {"labels": each["labels"] + 1} for each in found]


def assert_same_detections(found, expected, *, score=1e-4, pixels=0.05, best=None):
    """Scores that nearly tie may swap places, so each detection looks for its partner."""
    for ours, theirs in zip(found, expected, strict=True):
        assert best or len(ours["scores"]) == len(theirs["scores"])
        order = theirs["scores"].argsort(descending=True)[:best]
        assert len(order)
        assert torch.equal(ours["scores"], ours["scores"].sort(descending=True).values)
        partners = (
            (torch.cdist(theirs["boxes"][order], ours["boxes"], p=torch.inf) < pixels)
            & ((theirs["scores"][order, None] - ours["scores"]).abs() < score)
            & (theirs["labels"][order, None] == ours["labels"])
        )
        assert partners.any(dim=1).all()
