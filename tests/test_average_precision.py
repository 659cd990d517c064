import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors

from mart.errors import MartWarning
from mart.metrics import MeanAveragePrecision, TorchmetricsMAP, flatten_metrics
from tests.helpers import COCO_FIGURES, pycocotools_figures

B = [10.0, 10.0, 50.0, 50.0]


def found(*rows):
    return {
        "boxes": torch.tensor([row[0] for row in rows]),
        "scores": torch.tensor([row[1] for row in rows]),
        "labels": torch.tensor([row[2] if len(row) > 2 else 1 for row in rows]),
    }


def truth(*boxes, labels=None, **extras):
    return {
        "boxes": torch.tensor(boxes),
        "labels": torch.tensor(labels or [1] * len(boxes)),
        **extras,
    }


def score(preds, targets, kind=MeanAveragePrecision, **options):
    metric = kind(**options)
    metric.update(preds, targets)
    return flatten_metrics(metric.compute())


def score_coco(content, detections):
    """Feed a COCO file and a results list to the metric, an image at a time."""

    def xyxy(rows):
        boxes = torch.tensor([row["bbox"] for row in rows], dtype=torch.float64).reshape(-1, 4)
        return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1).float()

    def column(rows, key):
        return torch.tensor([row[key] for row in rows], dtype=torch.float64)

    metric = MeanAveragePrecision(class_names={c["id"]: c["name"] for c in content["categories"]})
    for image in content["images"]:
        own = [row for row in detections if row["image_id"] == image["id"]]
        boxes = [row for row in content["annotations"] if row["image_id"] == image["id"]]
        pred = {
            "boxes": xyxy(own),
            "scores": column(own, "score"),
            "labels": column(own, "category_id"),
        }
        target = {
            "boxes": xyxy(boxes),
            "labels": column(boxes, "category_id"),
            "image_id": image["id"],
        }
        metric.update([pred], [target | {key: column(boxes, key) for key in ("iscrowd", "area")}])
    return {k: None if math.isnan(v) else v for k, v in flatten_metrics(metric.compute()).items()}


@pytest.mark.parametrize("kind", [MeanAveragePrecision, TorchmetricsMAP])
@pytest.mark.parametrize(
    ("preds", "targets", "expected"),
    [
        ([found()], [truth(B)], 0),
        ([{**found(), "boxes": torch.empty(0, 4)}], [truth(B)], 0),
        ([found((B, 0.9)), found()], [truth(B), truth(B)], 0.50495),
        ([found((B, 0.8)), found((B, 0.9))], [truth(B), truth()], 0.5),
        ([found((B, 0.9)), found((B, 0.8))], [truth(), truth(B)], 0.5),
        ([found(), found((B, 0.9))], [truth(B), truth()], 0),
    ],
)
def test_known_values(kind, preds, targets, expected):
    assert score(preds, targets, kind)["map"] == pytest.approx(expected, abs=1e-5)


def test_a_detection_inside_a_crowd_is_free():
    target = truth(B, [100.0, 100, 300, 300], iscrowd=torch.tensor([0, 1]))
    assert score([found((B, 0.8), ([120.0, 120, 150, 150], 0.9))], [target])[
        "map"
    ] == pytest.approx(1)


def test_ids_and_labels_need_not_be_tidy():
    def figures(ids, first, second):
        preds = [found((B, 0.8, first)), found((B, 0.9, first), (B, 0.5, second))]
        pairs = zip((first, second), ids, strict=True)
        return score(preds, [truth(B, labels=[label], image_id=id_) for label, id_ in pairs])

    assert figures([0, 2**60], 3, 90)["map"] == figures([1, 2], 1, 2)["map"] == pytest.approx(0.75)


@pytest.mark.parametrize("kind", [MeanAveragePrecision, TorchmetricsMAP])
def test_a_class_without_truth_is_undefined_and_outside_the_mean(kind):
    names = {1: "car", 2: "bus", 3: "van"}
    figures = score([found((B, 0.9, 1), (B, 0.9, 2))], [truth(B)], kind, class_names=names)
    assert figures["map"] == figures["map_per_class/car"] == pytest.approx(1)
    assert math.isnan(figures["map_per_class/bus"])
    assert math.isnan(figures["map_large"])
    assert figures.keys() == score([found()], [truth(B)], class_names=names).keys()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_boxes_score_as_the_same_values_in_float32(dtype):
    pred, target = found(([8.0, 8, 600, 640], 0.9)), truth([0.0, 0, 640, 640])
    boxes = tv_tensors.BoundingBoxes(
        target["boxes"].to(dtype), format="xyxy", canvas_size=(640, 640)
    )
    halved = score([{**pred, "boxes": pred["boxes"].to(dtype)}], [{**target, "boxes": boxes}])
    assert halved["map_large"] == score([pred], [target])["map_large"] == pytest.approx(0.9)


def test_the_detection_limit_follows_the_data_unless_it_is_given():
    boxes = [[20.0 * i, 0, 20 * i + 10, 10] for i in range(150)]
    preds, targets = [found(*((box, 0.9) for box in boxes))], [truth(*boxes)]
    with pytest.warns(MartWarning, match="caps recall"):
        assert score(preds, targets, max_detections=100)["map"] == pytest.approx(67 / 101)
    assert score(preds, targets)["map"] == pytest.approx(1)
    with pytest.raises(ValueError, match="metric=average_precision"):
        score(preds, targets, TorchmetricsMAP)
    assert score(preds, targets, max_detections=300)["map"] == pytest.approx(1)


def test_an_image_counts_once_and_a_nan_box_is_named():
    twice = [truth(B, image_id=1), truth(B, image_id=1), truth(B, image_id=2)]
    preds = [found((B, 0.9)), found((B, 0.9)), found()]
    assert score(preds, twice)["map"] == pytest.approx(0.50495, abs=1e-5)
    with pytest.raises(ValueError, match="Image 7"):
        score([found(([math.nan, 0, 1, 1], 0.9))], [truth(B, image_id=7)])


def test_update_reads_no_value():
    # Tensors on the meta device have none, so any read would raise.
    pred = {key: value.to("meta") for key, value in found((B, 0.9)).items()}
    metric = MeanAveragePrecision()
    metric.update([pred], [{key: value.to("meta") for key, value in truth(B).items()}])
    assert metric.detection_boxes[0].shape == (1, 4)


def test_two_metrics_may_not_flatten_to_one_key():
    assert flatten_metrics({"a": {"b": torch.tensor(1.0)}}, "test") == {"test/a/b": 1.0}
    with pytest.raises(ValueError, match="a/b"):
        flatten_metrics({"a": {"b": 1}, "a/b": 2})


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    ids = rng.choice(2**40, size=rng.integers(1, 9), replace=False).tolist()
    content = {"images": [{"id": id_} for id_ in ids], "annotations": []}
    content["categories"] = [{"id": id_, "name": f"class {id_}"} for id_ in (3, 17, 90)]
    detections = []
    for id_ in ids:
        for _ in range(rng.choice([0, 1, 4, 15])):
            box = np.concatenate([rng.integers(0, 200, 2), rng.integers(8, 160, 2)])
            row = {
                "image_id": id_,
                "category_id": int(rng.choice([3, 17, 90])),
                "bbox": box.tolist(),
            }
            extras = {"iscrowd": int(rng.random() < 0.15), "area": box[2] * box[3] * rng.random()}
            if rng.random() < 0.85:  # else its detections are false ones
                content["annotations"].append(
                    row | extras | {"id": len(content["annotations"]) + 1}
                )
            for _ in range(rng.integers(0, 4)):
                moved = (box + rng.integers(-6, 7, 4)).tolist()
                detections.append(row | {"bbox": moved, "score": rng.integers(1, 6) / 8})  # ties
    expected = pycocotools_figures(content, [dict(row) for row in detections])
    assert score_coco(content, detections) == pytest.approx(expected, abs=1e-12)


def test_reproduces_the_published_coco_example(real_data):
    folder = real_data / "coco_eval_reference"
    figures = score_coco(
        json.loads((folder / "instances_val2014_100.json").read_text()),
        json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text()),
    )
    expected = json.loads((folder / "expected.json").read_text())
    for key in COCO_FIGURES:
        assert figures[key] == pytest.approx(expected[key], abs=1e-6)
