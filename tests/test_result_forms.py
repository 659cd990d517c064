"""A function's results in each library's form give the plain figures, or name the cause."""

from collections import namedtuple
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ultralytics.engine.results import Results

import mart
from mart import attacks
from mart.detectors.adapters.outputs import as_detections
from mart.errors import MartWarning, UserError
from mart.evaluation.intervals import Bootstrap
from tests.helpers import QUICK, run
from tests.test_data_forms import Detections, having, named
from tests.tiny import CLASSES, Tiny, picture, write_pictures

BLANK = torch.zeros(3, 24, 32), {"boxes": [[0, 0, 8, 8]], "labels": [1]}
SAMPLES = [*(picture(number) for number in range(21, 26)), BLANK]
NAMED = having(SAMPLES, class_names=CLASSES)
OTHER_ORDER = {0: "blue", 1: "Green", 2: "red"}
Output = namedtuple("Output", "labels boxes scores")


@pytest.fixture(autouse=True)
def no_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=0))


def plain(images):
    """It finds nothing in the blank picture, and has no gradient."""
    found = Tiny()([torch.from_numpy(image.detach().numpy()) for image in images]).detections
    found = [{key: each[key][each["scores"] > 0.06] for key in each} for each in found]
    return [
        each | {"boxes": each["boxes"].float(), "scores": each["scores"].float()} for each in found
    ]


def each_as(change):
    return lambda images: [change(**each) for each in plain(images)]


def figures(detector, data=SAMPLES, names=CLASSES, **options):
    chosen = {"square": attacks.square(eps=16, queries=4)}
    return mart.evaluate(detector, data, chosen, class_names=names, **options).metrics


@cache
def clean():
    assert not len(plain([BLANK[0]])[0]["boxes"])
    found = figures(plain)
    assert 0 < found["test_metrics/square/map"] < found["test_metrics/map"]
    return found


def results(boxes, scores, labels, names=None, size=(24, 32)):
    rows = torch.cat([boxes, scores[:, None], labels[:, None] - 1], dim=1)
    return Results(np.zeros((*size, 3), np.uint8), "", names or dict(enumerate(CLASSES)), rows)


def reordered(boxes, scores, labels):
    return results(boxes, scores, 4 - labels, OTHER_ORDER)


def detections(boxes, scores, labels, **data):
    return Detections(boxes.numpy(), scores.numpy(), labels.numpy() - 1, data)


def named_detections(boxes, scores, labels):
    return detections(boxes, scores, 4 - labels, class_name=np.array(named(labels)))


def with_names(boxes, scores, labels):
    return {"boxes": boxes, "scores": scores, "labels": named(labels)}


def objects(boxes, scores, labels):
    sides = "xmin", "ymin", "xmax", "ymax"
    return [
        {"score": score, "label": name, "box": dict(zip(sides, box, strict=True))}
        for box, score, name in zip(boxes.tolist(), scores.tolist(), named(labels), strict=True)
    ]


def instances(boxes, scores, labels):
    fields = {"pred_boxes": SimpleNamespace(tensor=boxes), "pred_classes": labels - 1}
    return {"instances": SimpleNamespace(**fields, scores=scores, image_size=(24, 32))}


def data_sample(boxes, scores, labels):
    found = SimpleNamespace(bboxes=boxes, scores=scores, labels=labels - 1)
    return SimpleNamespace(pred_instances=found)


def or_else(nothing):
    return each_as(lambda **found: found if len(found["boxes"]) else nothing)


def changed(**changes):
    return each_as(lambda **found: found | {key: changes[key](found[key]) for key in changes})


SAME = {
    "Results": each_as(results),
    "Results in another order": each_as(
        lambda labels, **it: results(**it, labels=3 - labels, names={0: "Green", 1: "red"})
    ),
    "Results with made-up names": each_as(lambda **it: results(**it, names={0: "0", 1: "1"})),
    "Results that are renamed": each_as(lambda **it: results(**it, names={0: "a", 1: "b"})),
    "Results as arrays": each_as(lambda **it: results(**it).numpy()),
    "a list of Results each": each_as(lambda **it: [results(**it)]),
    "Boxes": each_as(lambda **it: results(**it).boxes),
    "Detections": each_as(detections),
    "Detections with names": each_as(named_detections),
    "names": each_as(with_names),
    "a dict for each object": each_as(objects),
    "detectron2": each_as(instances),
    "MMDetection": each_as(data_sample),
    "a named tuple": each_as(Output),
    "other keys": each_as(
        lambda **it: dict(zip(["xyxy", "conf", "cls"], it.values(), strict=True))
    ),
    "further keys": each_as(
        lambda **it: it | {"instances": 2, "text_labels": ["a photo"] * len(it["labels"])}
    ),
    "None": or_else(None),
    "empty dict": or_else({}),
    "empty list": or_else([]),
    "empty tensor": or_else(torch.tensor([])),
    "fields of None": or_else(dict.fromkeys(["boxes", "scores", "labels"])),
    "None for all": lambda images: plain(images) if len(plain(images)[0]["boxes"]) else None,
    "generator": lambda images: (each for each in plain(images)),
    "one dict": lambda images: plain(images)[0],
    "one Results": lambda images: each_as(results)(images)[0],
    "one Detections": lambda images: each_as(detections)(images)[0],
    "one list of objects": lambda images: each_as(objects)(images)[0],
    "stacked": lambda images: {key: each[None] for key, each in plain(images)[0].items()},
    "TorchScript": lambda images: ({}, plain(images)),
    "columns": changed(scores=lambda it: it[:, None], labels=lambda it: it[:, None].half()),
    "views": changed(boxes=lambda it: it.flip(1).numpy()[:, ::-1], labels=lambda it: it.byte()),
    "lists of tensors": changed(boxes=lambda boxes: [list(box) for box in boxes], scores=list),
}


@pytest.mark.parametrize("form", SAME)
def test_a_form_gives_the_plain_figures(form):
    assert figures(SAME[form]) == clean()


@pytest.mark.parametrize("form", [reordered, named_detections, with_names, detections])
def test_the_names_that_results_carry_match_the_datas(form):
    assert figures(each_as(form), NAMED, None) == clean()


def test_data_without_names_takes_those_of_the_results():
    assert figures(each_as(results), names=None) == clean()


@pytest.mark.slow
def test_the_command_matches_them_too(tmp_path):
    root, annotations = write_pictures(tmp_path / "data", range(21, 26))
    given = f"datamodule.test_dataset.root={root}", f"datamodule.test_dataset.annFile={annotations}"
    model = "model=python", "model.factory=tests.test_result_forms.build"
    found = run(tmp_path / "run", "experiment=custom", "fit=false", *model, *given, *QUICK)
    expected = figures(plain, SAMPLES[:5])["test_metrics/map"]
    assert found["metrics"]["test_metrics/map"] == expected


def build():
    return each_as(reordered)


def test_a_class_that_the_data_lacks_stays_a_false_detection():
    def with_blue(label):
        def add(boxes, scores, labels):
            own = named(labels) if label == "blue" else labels.tolist()
            boxes, scores = [*boxes.tolist(), [1, 1, 5, 22]], [*scores.tolist(), 0.9]
            return {"boxes": boxes, "scores": scores, "labels": [*own, label]}

        return each_as(add)

    assert figures(with_blue("blue"), NAMED, None) == figures(with_blue(3), NAMED, [*CLASSES, "b"])


@pytest.mark.parametrize("form", [results, with_names])
def test_other_words_for_the_datas_classes_are_refused(form):
    with pytest.raises(UserError, match=r"class_map=\{lime:"):
        figures(each_as(form), having(SAMPLES, class_names=["red", "lime"]), None)


def rows(boxes, scores, labels):
    return torch.cat([boxes, scores[:, None], labels[:, None]], dim=1)


def oriented(**found):
    return Results(np.zeros((24, 32, 3), np.uint8), "", {0: "red"}, obb=torch.zeros(1, 7))


REFUSED = {
    r"Tensor \(\d+, 6\), which doesn't say what its columns are": each_as(rows),
    "tuple of 3, which doesn't say where the boxes": each_as(lambda **it: tuple(it.values())),
    "tuple of 3": lambda images: tuple(plain(images)[0].values()),
    "label 0.* Add 1": changed(labels=lambda labels: labels - 1),
    r"label \d.5": changed(labels=lambda labels: labels + 0.5),
    "Oriented boxes": each_as(oriented),
    "Oriented": each_as(lambda **it: detections(**it, xyxyxyxy=np.zeros((1, 4, 2)))),
    "a classifier's": each_as(lambda **it: Results(np.zeros((24, 32, 3)), "", {0: "red"})),
    r"height and width \(48, 64\)": each_as(lambda **it: results(**it, size=(48, 64))),
    "no confidence": each_as(lambda boxes, **_: Detections(boxes, None, np.zeros(len(boxes)))),
    "no class_id": each_as(lambda boxes, scores, **_: Detections(boxes, scores)),
    "class blue, which is not among": changed(labels=lambda labels: ["blue"] * len(labels)),
    "have 3 classes": each_as(lambda **it: results(**it, names={0: "red", 1: "a", 2: "b"})),
    "score inf": changed(scores=lambda scores: scores / 0),
    "no array of numbers": changed(scores=lambda scores: ["high"] * len(scores)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_unclear_form_is_refused(cause):
    with pytest.raises(UserError, match=cause):
        figures(REFUSED[cause])


def test_one_result_for_two_images_is_refused():
    with pytest.raises(UserError, match="For 2 images the detector gave a dict"):
        figures(SAME["one dict"], batch_size=2)


def test_names_need_names_in_the_data():
    with pytest.raises(UserError, match="labels are names"):
        figures(each_as(with_names), names=None)


def test_labels_from_zero_are_noticed_where_no_object_has_the_first_class():
    data = [(image, target | {"labels": target["labels"] + 2}) for image, target in SAMPLES[:5]]
    with pytest.raises(UserError, match="the label before its own"):
        figures(changed(labels=lambda labels: labels + 1), data, ["a", "b", *CLASSES])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_other_number_types_become_float32(dtype):
    given = {"boxes": [[0, 0, 8, 8]], "scores": [1], "labels": [2]}
    typed = {key: torch.tensor(values).to(dtype) for key, values in given.items()}
    (found,) = as_detections([typed], [BLANK[0]], None)
    assert {key: values.tolist() for key, values in found.items()} == given
    assert [each.dtype for each in found.values()] == [torch.float32, torch.float32, torch.int64]


def test_a_detection_without_a_finite_score_is_left_out():
    def with_nan(boxes, scores, labels):
        more = {"boxes": [[0, 0, 8, 8], *boxes.tolist()], "labels": [1, *labels.tolist()]}
        return more | {"scores": [torch.nan, *scores.tolist()]}

    with pytest.warns(MartWarning, match="not finite"):
        assert figures(each_as(with_nan)) == clean()


def test_scores_that_a_lower_precision_spoils_are_not_left_out(monkeypatch):
    monkeypatch.setattr("mart.runtime.devices.cpu_has_bf16", lambda: True)  # even if emulated

    def fragile(scores):
        return scores * torch.nan if torch.is_autocast_enabled("cpu") else scores

    with torch.autocast("cpu", torch.float16):
        assert figures(changed(scores=fragile)) == clean()
    with pytest.raises(UserError, match="Use precision=32"):
        figures(changed(scores=fragile), precision="bf16")


@pytest.mark.parametrize("form", [dict, results, reordered, instances, data_sample, Output])
def test_boxes_and_scores_keep_their_gradient(form):
    boxes = torch.tensor([[0.0, 0, 8, 8], [8, 8, 16, 16]], requires_grad=True)
    scores = torch.tensor([0.2, 0.7], requires_grad=True)
    given = form(boxes=boxes, scores=scores, labels=torch.tensor([1, 2]))
    (found,) = as_detections([given], [BLANK[0]], [*CLASSES, "blue"][: 2 + (form is reordered)])
    (found["boxes"][0].sum() + found["scores"][0]).backward()
    assert found["labels"].tolist() == [2, 1]
    assert scores.grad.tolist() == [0, 1] and boxes.grad.sum(dim=1).tolist() == [0, 4]
