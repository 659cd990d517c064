"""Classes match under their other usual names, and two classes never become one."""

import json
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import mart
from mart.class_names import match_names
from mart.data.annotations import Category
from mart.data.classes import Numbering, names_for_unnamed_head, numberings_of
from mart.detectors import ClassMap
from mart.errors import MartWarning, UserError
from tests.helpers import refusal

COCO = ["motorcycle", "airplane", "couch", "potted plant", "dining table", "tv", "person"]
VOC = ["motorbike", "aeroplane", "sofa", "pottedplant", "diningtable", "tvmonitor", "person"]
BOXES = [[10.0 * n, 10.0, 10.0 * n + 8, 20.0] for n in range(7)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *zip(COCO, VOC, strict=True),
        ("traffic light", "traffic_light"),
        ("traffic light", "TrafficLight"),
        ("Stop  Sign", "stop-sign"),
        ("hair drier", "hair_dryer"),
        ("tv", "TV/monitor"),
    ],
)
def test_other_spellings_match_both_ways(one, other):
    assert match_names([one], ["kite", None, other]) == [3]
    assert match_names([None, other], [one]) == [0, 1]


@pytest.mark.parametrize(
    ("names", "known", "labels"),
    [
        (["sofa"], ["couch", "sofa"], [2]),
        (["sofa", "couch"], ["couch", "sofa"], [2, 1]),
        (["Sofa", "Couch"], ["couch", "sofa"], [2, 1]),
        (["sofa", "couch"], ["couch"], [0, 1]),
        (["Sofa", "Couch"], ["couch"], [0, 1]),
        (["hot_dog", "hot-dog"], ["hot dog"], [0, 0]),
        (["car"], ["Car", "CAR"], [0]),
        (["1-2", "a-", "bike"], ["12", "a", "motorbike"], [0, 0, 0]),
    ],
)
def test_the_nearest_spelling_wins_and_no_two_classes_merge(names, known, labels):
    assert match_names(names, known) == labels


def perfect(images):
    """Gives box n the label 7 - n."""
    return [{"boxes": BOXES, "scores": [0.9] * 7, "labels": [*range(7, 0, -1)]} for _ in images]


def coco_file(folder, names):
    Image.new("RGB", (80, 32)).save(folder / "a.png")
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 80, "height": 32}],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {"image_id": 1, "category_id": n, "bbox": [*BOXES[n][:2], 8, 10]} for n in range(7)
        ],
    }
    (folder / "a.json").write_text(json.dumps(content))
    return mart.data.CocoDetection(folder, folder / "a.json")


@pytest.mark.parametrize(("ours", "theirs"), [(VOC, COCO), (COCO, VOC)])
def test_a_detector_is_scored_under_the_data_s_names(ours, theirs, tmp_path):
    results = mart.evaluate(perfect, coco_file(tmp_path, theirs), class_names=ours[::-1])
    for name in theirs:
        assert results.metrics[f"test_metrics/map_per_class/{name}"] == pytest.approx(1)


def test_data_with_both_words_is_refused_by_a_detector_with_one(tmp_path):
    data = coco_file(tmp_path, [*COCO[:6], "sofa"])
    with pytest.raises(UserError, match="with boxes of sofa"):
        mart.evaluate(perfect, data, class_names=COCO)


def test_a_class_map_may_use_the_other_words():
    detector = mart.as_detector(perfect, class_names=VOC[::-1])
    merged = ClassMap(detector, {"furniture": ["couch", "dining_table"]})
    (found,) = merged([torch.zeros(3, 32, 80)]).detections
    assert found["boxes"][found["labels"] == 1].tolist() == [BOXES[2], BOXES[4]]


def own_classes(*names):
    categories = [Category(id=n, number=n, name=name, boxes=1) for n, name in enumerate(names, 1)]
    return SimpleNamespace(source="own.json", categories=categories, ids_are_ours=False)


def test_other_spellings_give_no_fine_tuned_head_the_names_of_coco():
    with pytest.warns(MartWarning, match="taken to be category ids"):
        names = names_for_unnamed_head(own_classes("traffic_light", "motorbike"), 91)
    assert names[:3] == ["traffic_light", "motorbike", None]


def test_a_class_map_in_the_data_s_spelling_leaves_a_hidden_head_the_data_s_ids():
    numberings = numberings_of(own_classes("Car", "Bicycle"), mapped=["Car", "Bicycle"])
    assert numberings[0] == Numbering(1, ["Car", "Bicycle"])


def test_other_spellings_don_t_reorder_the_head_of_a_resumed_run(evaluate, tmp_path, capsys):
    message = refusal(capsys, tmp_path, *evaluate, "model.class_names=[ve_hicle,pe_destrian]")
    assert "another order than the head" in message
