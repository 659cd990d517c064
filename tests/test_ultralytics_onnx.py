"""The ONNX files that ultralytics exports."""

import pytest
import torch

from mart import as_detector, load_detector
from mart.errors import UserError
from tests import families
from tests.families import assert_same_detections, export_yolo, pictures, save_as_its_trainer

pytestmark = pytest.mark.exports
pytest.importorskip("onnx")


def saved(folder, name, **settings):
    return save_as_its_trainer(families.yolo_model(name, **settings), folder / "best.pt")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("yolov8n-seg", {"dynamic": True}),
        ("yolov8n-seg", {"nms": True, "conf": 0.001}),
        ("yolo26n-seg", {"nms": False}),
        ("yolov8n-pose", {}),
        ("yolov8n-pose", {"nms": True, "conf": 0.001}),
        ("yolo26n-pose", {"nms": False}),
    ],
)
def test_masks_and_keypoints_are_not_read_as_scores(name, settings, tmp_path):
    path = export_yolo(saved(tmp_path, name), **settings)
    expected = families.yolo_predictor(path, pictures(1), imgsz=96)
    assert_same_detections(as_detector(path)(pictures(1)).detections, expected)


@pytest.mark.parametrize("settings", [{"batch": 2}, {"quantize": 16}])
def test_a_fixed_batch_and_half_precision(settings, tmp_path):
    weights, images = saved(tmp_path, "yolov8n-seg"), pictures(3, (96, 96))
    found = as_detector(export_yolo(weights, **settings))(images).detections
    expected = families.yolo_predictor(weights, images)
    assert_same_detections(found, expected, score=2e-3, pixels=1, best=1)


@pytest.mark.parametrize("release", ["today's", "older"])
def test_an_rt_detr_gives_the_detections_of_its_weights(release, tmp_path, monkeypatch):
    import onnx

    weights = saved(tmp_path, "yolov8n-rtdetr", classes=2)  # either form then has six columns
    if release == "older":  # those gave all scores of each query, and didn't name the head
        target = "ultralytics.nn.modules.head.RTDETRDecoder.postprocess"
        monkeypatch.setattr(target, lambda _head, *parts: torch.cat(parts, dim=-1))
    path = export_yolo(weights)
    monkeypatch.undo()
    if release == "older":
        graph = onnx.load(path)
        graph.metadata_props.remove(next(x for x in graph.metadata_props if x.key == "head"))
        onnx.save(graph, path)
    detector = as_detector(path)
    assert detector.class_names == families.NAMES[:2]
    expected = families.rt_detr_predictor(weights, pictures())
    assert_same_detections(detector(pictures()).detections, expected)


def test_a_grey_yolo_gives_the_detections_of_its_weights(tmp_path):
    weights = saved(tmp_path, "yolov8n", channels=1)
    found = as_detector(export_yolo(weights, dynamic=True))(pictures()).detections
    assert_same_detections(found, load_detector(weights)(pictures()).detections)


def test_a_dynamic_file_without_nms_gets_a_canvas_with_enough_cells(tmp_path):
    weights = saved(tmp_path, "yolo26n")
    detector = as_detector(export_yolo(weights, dynamic=True, nms=False, imgsz=160))
    # 300 cells need 96 rows of pixels, so this one is padded to them, and the next is not padded.
    (strip,), (wide,) = pictures(1, (32, 160)), pictures(1, (128, 160))
    padded = torch.nn.functional.pad(strip, (0, 0, 32, 32), value=114 / 255)
    settings = {"nms": False, "imgsz": 160}
    (expected,) = families.yolo_predictor(weights, [padded], **settings)
    boxes = expected["boxes"].clone()
    boxes[:, 1::2] = (boxes[:, 1::2] - 32).clamp(0, 32)
    assert_same_detections(detector([strip]).detections, [expected | {"boxes": boxes}])
    expected = families.yolo_predictor(weights, [wide], **settings)
    assert_same_detections(detector([wide]).detections, expected)


@pytest.mark.parametrize(
    ("name", "channels", "cause"),
    [("yolov8n-obb", 3, "boxes are oriented"), ("yolov8n", 4, "4 channels")],
)
def test_other_files_are_refused_with_the_cause(name, channels, cause, tmp_path):
    from ultralytics.nn import tasks

    kind = tasks.OBBModel if "obb" in name else tasks.DetectionModel
    model = kind(f"{name}.yaml", ch=channels, verbose=False)
    path = export_yolo(save_as_its_trainer(model, tmp_path / "best.pt"))
    with pytest.raises(UserError, match=cause):
        as_detector(path)
