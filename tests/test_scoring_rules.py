"""A perfect detector scores 1, whatever rules its data comes with."""

import json

import hotcoco
import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import mart
from mart import attacks
from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.errors import MartWarning, UserError
from mart.evaluation.splits import AnnotatedSplit
from mart.metrics import MeanAveragePrecision, TorchmetricsMAP
from mart.metrics.average_precision import detection_limit_for
from mart.metrics.matches import match
from tests.datasets import WRITERS, bright_picture, one_box, write, write_coco

A, B, C = [8, 6, 40, 24], [44, 30, 76, 56], [4, 30, 30, 56]


def finder(boxes, labels=None, scores=None):
    """A detector that always gives these boxes."""

    def detect(images):
        found = {
            "boxes": torch.as_tensor(boxes).float().reshape(-1, 4),
            "scores": torch.tensor(scores or [0.9] * len(boxes)),
            "labels": torch.tensor(labels or [1] * len(boxes)),
        }
        return [found for _ in images]

    return detect


def crowded(count=300):
    corners = 5.0 * torch.cartesian_prod(torch.arange(20), torch.arange(20))[:count]
    boxes = torch.cat([corners, corners + 4], dim=1)
    target = {"boxes": boxes, "labels": torch.ones(count, dtype=torch.int64)}
    return boxes, [(torch.full((3, 100, 100), level), target) for level in (0.25, 0.5)]


def test_the_limit_stays_cocos_up_to_100_objects():
    assert [detection_limit_for(n) for n in (0, 93, 100, 101, 300)] == [100, 100, 100, 300, 600]


def test_300_objects_are_all_scored_clean_and_attacked(tmp_path):
    boxes, samples = crowded()
    results = mart.evaluate(finder(boxes), samples, {"noise": attacks.noise()}, output_dir=tmp_path)
    for key in ("map", "noise/map", "mar_small"):
        assert results.metrics[f"test_metrics/{key}"] == pytest.approx(1)
    assert results.metrics["test_metrics/errors/missed"] == 0
    assert (tmp_path / "images.csv").read_text().splitlines()[1].endswith(",300,300,0,0,300,0,0,0")


def test_a_detector_with_a_limit_of_its_own_keeps_its_own_figure():
    boxes, samples = crowded()
    with pytest.warns(MartWarning, match="gives at most 100 detections"):
        results = mart.evaluate(finder(boxes[:100]), samples)
    assert results.metrics["test_metrics/map"] == pytest.approx(34 / 101)


def figures(results):
    return {key.removeprefix("test_metrics/"): value for key, value in results.metrics.items()}


def with_box(content, corners, **fields):
    bbox = [*corners[:2], corners[2] - corners[0], corners[3] - corners[1]]
    box = {"id": len(content["annotations"]) + 1, "image_id": 1, "category_id": 1, "bbox": bbox}
    content["annotations"].append(box | fields)
    return content


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.png", "b.png"):
        bright_picture().save(tmp_path / "images" / name)
    return tmp_path / "images"


@pytest.fixture
def voc(root, tmp_path):
    """A is an ordinary object, and B a difficult one."""
    (root / "b.png").unlink()
    folder = WRITERS["voc"](with_box(one_box(["a.png"]), B), tmp_path)
    flagged = "<difficult>1</difficult><bndbox>"
    write(folder / "a.xml", flagged.join((folder / "a.xml").read_text().rsplit("<bndbox>", 1)))
    return CocoDetection(root, folder)


@pytest.mark.parametrize("found", [[A], [B, A], [B, B, A]])
def test_a_difficult_object_counts_neither_found_nor_missed(found, voc):
    results = mart.evaluate(finder(found), voc, {"noise": attacks.noise()})
    got = figures(results)
    for key in ("map", "noise/map", "mar_100", "armory_map", "true_positive_rate"):
        assert got[key] == pytest.approx(1)
    for key in ("errors/missed", "errors/background", "hallucinations_per_image"):
        assert got[key] == pytest.approx(0)


def test_a_difficult_object_is_no_crowd_region(voc):
    inside_b = [50, 35, 60, 45]
    assert figures(mart.evaluate(finder([inside_b, A]), voc))["map"] == pytest.approx(0.5)


def test_a_difficult_object_is_not_counted_or_attacked(voc, tmp_path):
    mart.evaluate(finder([B, A]), voc, output_dir=tmp_path / "run")
    assert (tmp_path / "run/images.csv").read_text().splitlines()[1] == "1,a.png,1,1,0,0"
    assert learnable_target(*voc[0][::-1])["boxes"].tolist() == [A]


def random_scene(rng):
    """Boxes of one class on a coarse grid, so that they overlap in many ways."""
    corners = rng.integers(0, 4, (9, 2)) * 3.0
    boxes = torch.from_numpy(np.hstack([corners, corners + rng.integers(17, 24, (9, 2))]))
    labels = torch.ones(9, dtype=torch.int64)
    found = {"boxes": boxes[:6], "labels": labels[:6], "scores": torch.from_numpy(rng.random(6))}
    difficult = torch.from_numpy(rng.random(3) < 0.5)
    return found, {"boxes": boxes[6:], "labels": labels[6:], "difficult": difficult}


@pytest.mark.parametrize("seed", range(5))
def test_detections_are_ignored_by_vocs_rule_at_every_iou(seed):
    rng = np.random.default_rng(seed)
    preds, targets = zip(*(random_scene(rng) for _ in range(12)), strict=True)
    metric = MeanAveragePrecision()
    metric.update(preds, targets)
    records = metric.gather()
    matches, precisions = match(records), []
    for row, threshold in enumerate(np.linspace(0.5, 0.95, 10)):
        ignored = []
        for found, truth in zip(preds, targets, strict=True):
            for overlaps in box_iou(found["boxes"], truth["boxes"]).numpy():
                ignored.append(
                    overlaps.max() >= threshold and truth["difficult"][overlaps.argmax()]
                )
        assert matches.ignored[row].tolist() == list(map(bool, ignored))
        order = np.argsort(-records.detection_scores)
        hits = matches.hits[row, order][~matches.ignored[row, order]].cumsum()
        precision, recall = hits / np.arange(1, len(hits) + 1), hits / records.is_object.sum()
        precisions += [precision[recall >= at].max(initial=0) for at in np.linspace(0, 1, 101)]
    assert metric.score(records)["map"] == pytest.approx(np.mean(precisions))


def lvis(root, **lists):
    """Both pictures show a car. Only the second is known to show a bus."""
    content = with_box(one_box(["a.png", "b.png"]), B, image_id=2, category_id=7)
    content["categories"].append({"id": 7, "name": "bus"})
    for image in content["images"]:
        image |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    content["images"][0] |= lists
    return CocoDetection(root, write_coco(content, root.parent))


@pytest.mark.parametrize(
    ("lists", "expected"),
    [({}, 1), ({"neg_category_ids": [7, 999]}, 0.75), ({"not_exhaustive_category_ids": [1]}, 1)],
)
def test_lvis_counts_a_class_only_where_it_was_checked(lists, expected, root):
    data, detector = lvis(root, **lists), finder([A, B], [1, 2])
    got = figures(mart.evaluate(detector, data, class_names=["car", "bus"]))
    assert (got["map"], got["map_small"]) == pytest.approx((expected, expected))
    assert got["errors/background"] == pytest.approx(1 - expected)
    assert got["hallucinations_per_image"] == 2 * (1 - expected)


def test_lvis_excuses_false_detections_of_a_class_that_is_not_exhaustive(root):
    def map_of(data):
        detector = finder([C, A], [2, 2], [0.9, 0.8])
        results = mart.evaluate(detector, data, class_names=["bus", "car"])
        return figures(results)["map_per_class/car"]

    assert map_of(lvis(root)) == pytest.approx(1 / 2)
    incomplete = lvis(root, not_exhaustive_category_ids=[1])
    assert map_of(incomplete) == pytest.approx(2 / 3)
    assert map_of(torch.utils.data.Subset(incomplete, [0, 1])) == pytest.approx(2 / 3)


@pytest.mark.parametrize("seed", range(3))
def test_lvis_figures_equal_hotcocos_own_lvis_evaluation(seed):
    rng, metric = np.random.default_rng(seed), MeanAveragePrecision()
    images, objects, detections = [], [], []
    for number in range(1, 21):
        found, truth = random_scene(rng)
        found["labels"], truth["labels"] = torch.from_numpy(rng.integers(1, 5, 9)).split([6, 3])
        present, drawn = set(truth["labels"].tolist()), set(rng.integers(1, 5, 2).tolist())
        lists = {
            "neg_category_ids": sorted(drawn - present),
            "not_exhaustive_category_ids": sorted(drawn & present),
        }
        del truth["difficult"]
        metric.update([found], [truth | lists])
        images.append({"id": number, "width": 40, "height": 40, **lists})
        for rows, given in ((objects, truth), (detections, found)):
            for row, (x, y, right, bottom) in enumerate(given["boxes"].tolist()):
                size = right - x, bottom - y
                record = {"id": len(rows) + 1, "image_id": number, "area": size[0] * size[1]}
                record |= {"category_id": int(given["labels"][row]), "bbox": [x, y, *size]}
                rows.append(record | {"score": float(found["scores"][row])})
    categories = [{"id": label, "name": str(label), "frequency": "f"} for label in range(1, 5)]
    source = hotcoco.COCO({"images": images, "annotations": objects, "categories": categories})
    reference = hotcoco.COCOeval(source, source.load_res(detections), "bbox", lvis_style=True)
    reference.run()
    assert metric.compute()["map"].item() == pytest.approx(reference.stats[0])


def test_torchmetrics_refuses_rules_that_it_lacks(voc):
    metric, target = TorchmetricsMAP(), voc[0][1]
    metric.update(finder([A])([None]), [target])
    with pytest.raises(ValueError, match="metric=average_precision"):
        metric.compute()


def test_a_metrics_state_is_taken_back():
    metric, resumed = MeanAveragePrecision(), MeanAveragePrecision()
    metric.update(finder([A])([None]), finder([A])([None]))
    resumed.add_local_states(metric.local_states())
    assert resumed.score(resumed.gather())["map"] == pytest.approx(1)


@pytest.mark.parametrize("repeats_a", [False, True])
@pytest.mark.parametrize("spelling", ["a.png", "./a.png"])
def test_a_picture_that_is_listed_twice(spelling, repeats_a, root, tmp_path):
    content = with_box(one_box(["a.png", spelling]), B, image_id=2)
    if not repeats_a:
        del content["annotations"][1]
    with pytest.warns(MartWarning, match="listed more than once"):
        data = CocoDetection(root, write_coco(content, tmp_path))
    assert (len(data), data.annotations.categories[0].boxes) == (1, 2)
    assert figures(mart.evaluate(finder([A, B]), data))["map"] == pytest.approx(1)


def test_two_listings_whose_boxes_may_be_one_object(root, tmp_path):
    content = one_box(["a.png", "a.png"])
    content["annotations"][1]["bbox"][0] += 1
    with pytest.raises(UserError, match=r"one object or two.*a.png"):
        CocoDetection(root, write_coco(content, tmp_path))


@pytest.mark.parametrize("area", [1100, 4800, 0, -1])
def test_an_area_that_cant_be_its_boxs(area, root, tmp_path):
    content = one_box(["a.png"])
    content["annotations"][0]["area"] = area
    with pytest.warns(MartWarning, match="Areas"):
        data = CocoDetection(root, write_coco(content, tmp_path))
    image, target = data[0]
    assert target["area"].tolist() == [32 * 18]
    for given in (data, [(image, target | {"area": [area]})]):
        got = figures(mart.evaluate(finder([A]), given))
        assert (got["map_small"], got["map_medium"]) == (pytest.approx(1), None)


def test_a_data_sets_warnings_are_in_the_results_and_the_report(root, tmp_path):
    with pytest.warns(MartWarning, match="reach outside"):
        data = CocoDetection(root, write_coco(with_box(one_box(["a.png"]), [70, 0, 90, 9]), root))
    for name, given in (("own", data), ("part", torch.utils.data.Subset(data, [0]))):
        mart.evaluate(finder([A]), given, output_dir=tmp_path / name)
        stored = json.loads((tmp_path / name / "results.json").read_text())["warnings"]
        assert sum("reach outside" in warning for warning in stored) == 1
        assert "reach outside" in (tmp_path / name / "report.html").read_text()


def test_saved_attacked_images_keep_their_rules(voc, root, tmp_path):
    bright_picture().save(root / "b.png")
    for name, data, detector in (
        ("voc", voc, finder([A])),
        ("lvis", lvis(root), finder([A, B], [1, 2])),
    ):
        mart.evaluate(
            detector, data, {"noise": attacks.noise()}, output_dir=tmp_path / f"{name}-run"
        )
        saved = tmp_path / f"{name}-run/attacks/noise"
        again = CocoDetection(saved / "images", saved / "annotations.json")
        assert figures(mart.evaluate(detector, again))["map"] == pytest.approx(1)


def test_difficult_flags_keep_runs_apart_but_let_an_earlier_training_resume(voc, tmp_path):
    plain = CocoDetection(voc.root, WRITERS["voc"](with_box(one_box(["a.png"]), B), tmp_path / "p"))
    assert voc.annotations.sha256 == plain.annotations.sha256  # which a checkpoint's recipe has
    flagged, unflagged = (AnnotatedSplit(each).describe() for each in (voc, plain))
    assert flagged.annotations_sha256 != unflagged.annotations_sha256


@pytest.mark.parametrize("flags", [["0", "1"], [False, True], torch.tensor([0.0, 1.0])])
def test_a_targets_difficult_flags(flags):
    target = {"boxes": [A, B], "labels": [1, 1], "difficult": flags}
    results = mart.evaluate(finder([A]), [(torch.zeros(3, 60, 80), target)])
    assert figures(results)["map"] == pytest.approx(1)
