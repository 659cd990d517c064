"""An exported detector opens in its own library without mart, and gives mart's detections."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torchvision.io import write_png
from torchvision.models.detection.anchor_utils import AnchorGenerator

import mart
from mart import detectors
from mart.assembly.models import shipped_model
from mart.assembly.networks import with_new_head
from mart.detectors.exporting import plan_export
from mart.pixels import to_levels
from tests import families, test_transformers_kinds
from tests.families import NAMES, assert_same_detections, pictures

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mart.errors.MartWarning")]
ultralytics = pytest.importorskip("ultralytics")
transformers = pytest.importorskip("transformers")

OTHER_NAMES = ["boat", "buoy"]
VALIDATING_AND_TRAINING = """
import os
from ultralytics import YOLO

settings = {"data": "data.yaml", "project": os.getcwd(), "plots": False, "device": "cpu"}
assert YOLO("hardened.pt").val(**settings).box.map >= 0
model = YOLO("hardened.pt")
model.train(epochs=1, amp=False, workers=0, **settings)
assert model.trainer.args.imgsz == 96
"""


def yolo_file(name, folder):
    path = families.save_as_its_trainer(families.yolo_model(name), folder / "best.pt")
    return mart.load_detector(path)


def yolo_without_nms(folder):
    detector = mart.as_detector(families.yolo_model("yolo26n"))
    detector.nms, detector.limit = False, 20
    return detector


def yolo_object(name, folder, fuse=False):
    """It has predicted, and so holds what a predictor leaves."""
    path = families.save_as_its_trainer(families.yolo_model(name), folder / "best.pt")
    model = ultralytics.YOLO(path)
    model(torch.rand(1, 3, 32, 32), verbose=False)
    return model.fuse() if fuse else model


def yolo_of_arch(folder):
    detector = detectors.yolo(arch="yolo11n.yaml", num_classes=4, max_size=96)
    detector.model.load_state_dict(families.yolo_model("yolo11n").state_dict())
    return mart.as_detector(detector, class_names=NAMES)


def yolo_with_a_new_head(folder):
    model = shipped_model("yolo") | {"max_size": 96}
    return with_new_head(model, yolo_file("yolov8n", folder), OTHER_NAMES, channels=3)


def sizes_for(kind):
    """Wider than its saved processor's, where the model allows that."""
    return {} if kind in test_transformers_kinds.GROUPED else {"min_size": 64, "max_size": 96}


def hf_folder(kind, folder):
    test_transformers_kinds.saved(kind, folder)
    return detectors.transformers_model(repo=str(folder), **sizes_for(kind))


def hf_with_a_new_head(kind, folder):
    model = shipped_model("hf") | {"repo": str(folder), **sizes_for(kind)}
    return with_new_head(model, hf_folder(kind, folder), OTHER_NAMES, channels=3)


def detr_with_timm(folder):
    """The stock DETR's backbone, whose frozen norms mart folds. It has no processor."""
    settings = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 8}
    settings |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "id2label": dict(enumerate(NAMES))}
    transformers.DetrConfig(**settings).save_pretrained(folder)
    return detectors.hugging_face(repo=str(folder), pretrained=False, min_size=64, max_size=96)


def stock(arch, folder, names=NAMES):
    return mart.as_detector(families.torchvision_model(arch), class_names=names)


def ours(builder, folder, **settings):
    detector = builder(num_classes=4, min_size=64, max_size=96, **settings)
    getattr(detector.model, "roi_heads", detector.model).score_thresh = 0.0
    for name, weight in detector.named_parameters():
        if name.endswith("cls_logits.weight"):  # or all scores would tie
            torch.nn.init.normal_(weight, std=0.2)
    return mart.as_detector(detector, class_names=NAMES)


def with_other_anchors(folder):
    detector = ours(detectors.small_faster_rcnn, folder, norm_eps=0.1, detections_per_image=150)
    detector.model.rpn.anchor_generator = AnchorGenerator([[8], [12], [20], [40]], [[1, 2, 3]] * 4)
    detector.model.transform.image_mean = [0.2, 0.3, 0.4]
    return detector


YOLOS = ["yolov8n", "yolov10n", "yolo26n", "yolov8n-seg", "yolo26n-pose", "yolov8n-rtdetr"]
KINDS = [*families.TRANSFORMERS, *test_transformers_kinds.FURTHER]
ARCHS = ["fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large"]
CASES = {
    **{f"{name}.pt": partial(yolo_file, name) for name in YOLOS},
    "without_nms.pt": yolo_without_nms,
    "object.pt": partial(yolo_object, "yolo11n"),
    "fused.pt": partial(yolo_object, "yolo26n", fuse=True),
    "arch.pt": yolo_of_arch,
    "new_head.pt": yolo_with_a_new_head,
    **{kind: partial(hf_folder, kind) for kind in KINDS},
    "new_head_of_detr": partial(hf_with_a_new_head, "detr"),
    "new_head_of_d_fine": partial(hf_with_a_new_head, "d_fine"),
    "timm": detr_with_timm,
    **{f"{arch}.pth": partial(stock, arch) for arch in ARCHS},
    "no_background.pth": partial(stock, "fcos_resnet50_fpn", names=[*NAMES, "boat"]),
    "faster_rcnn.pth": partial(ours, detectors.faster_rcnn, norm_eps=0.0),
    "retinanet.pt": partial(ours, detectors.retinanet),
    "small.safetensors": partial(ours, detectors.small_faster_rcnn),
    "depth.pth": partial(ours, detectors.small_faster_rcnn, channels=4),
    "anchors.pth": with_other_anchors,
}
WITH_A_WARNING = ["without_nms.pt"]
# Opening is slow, so once for each way in which the exported model came about.
OPENED_AGAIN = ["yolov8n-rtdetr.pt", "object.pt", "fused.pt", "arch.pt", "new_head.pt"]


def picture_for(name):
    """It needs no resizing, after which the libraries would round it to 8 bits."""
    size = 64, 96
    if "rtdetr" in name:
        size = 96, 96
    elif name in test_transformers_kinds.GROUPED:
        size = 64, 64
    (picture,) = pictures(1, size)
    return F.pad(picture, (0, 0, 0, 0, 0, 1)) if name == "depth.pth" else picture


@pytest.fixture
def outcomes(tmp_path_factory):
    """For each case: its path, its warnings, and the detections and names in and outside mart."""
    folder = tmp_path_factory.mktemp("exports")
    cases, in_mart = {}, {}
    for name, build in CASES.items():
        (folder / "private" / name).mkdir(parents=True)
        torch.manual_seed(0)
        model, picture = build(folder / "private" / name), picture_for(name)
        detector = mart.as_detector(model).eval()
        with torch.no_grad():
            (found,) = detector([picture]).detections
        path, export = mart.save_detector(model, folder / name), plan_export(model)
        cases[name] = export.usage(path), to_levels(picture)
        in_mart[name] = path, export.left_out, found, detector.class_names
    torch.save(cases, folder / "cases")
    script = Path(__file__).with_name("opening_exports.py")
    offline = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder)}
    command = [sys.executable, "-P", script, folder / "cases", folder / "answers"]
    subprocess.run(command, env=os.environ | offline, cwd=folder, check=True)
    answers = torch.load(folder / "answers")
    return {name: (*in_mart[name], answers[name]) for name in CASES}


def test_each_library_gives_mart_s_detections(outcomes, subtests):
    for name, (path, left_out, found, names, answer) in outcomes.items():
        with subtests.test(name):
            assert not isinstance(answer, str), answer
            assert_same_detections([found], [answer[0]])
            assert answer[1] == names
            assert bool(left_out) == (name in WITH_A_WARNING), left_out
            for file in list(path.iterdir()) if path.is_dir() else [path]:
                assert b"/private/" not in file.read_bytes()
        if name in OPENED_AGAIN:
            with subtests.test(f"{name} in mart again"), torch.no_grad():
                again = mart.load_detector(path)
                assert again.class_names == names
                assert_same_detections(again([picture_for(name)]).detections, [found])


def test_ultralytics_validates_and_trains_an_export(tmp_path):
    (ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it would download that font
    for folder in "images", "labels":
        (tmp_path / folder).mkdir()
    for number, picture in enumerate(pictures()):
        write_png(to_levels(picture), str(tmp_path / "images" / f"{number}.png"))
        (tmp_path / "labels" / f"{number}.txt").write_text("1 0.5 0.5 0.4 0.4")
    data = tmp_path / "data.yaml"
    data.write_text(f"{{path: {tmp_path}, train: images, val: images, names: {NAMES}}}")
    mart.save_detector(yolo_file("yolo26n", tmp_path), tmp_path / "hardened.pt")
    # In a process of its own, since the trainer changes torch's seeds, threads and kernels.
    subprocess.run([sys.executable, "-c", VALIDATING_AND_TRAINING], cwd=tmp_path, check=True)


@pytest.mark.exports
@pytest.mark.parametrize("name", ["yolov8n", "yolo26n", "yolov8n-rtdetr"])
def test_ultralytics_makes_onnx_of_an_export(name, tmp_path):
    detector, images = yolo_file(name, tmp_path), pictures(2, (96, 96))
    graph = families.export_yolo(mart.save_detector(detector, tmp_path / "hardened.pt"))
    again = mart.load_detector(graph)
    assert again.class_names == NAMES
    assert_same_detections(again(images).detections, detector(images).detections)
