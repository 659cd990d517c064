"""Recall, precision, false and lost objects at a threshold, against pycocotools' matches."""

import json
import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mart.evaluation.intervals import Bootstrap, board_intervals
from mart.evaluation.parts import Parts
from mart.evaluation.scoreboard import Outcome, Scoreboard
from mart.metrics import MeanAveragePrecision
from mart.metrics.diagnosis import judge_boxes, reaches
from mart.metrics.figures import is_logged
from mart.storage.results import AttackDescription, PatchDescription
from tests.test_average_precision import found, truth

A, B, C = ([x, 0.0, x + 40, 40] for x in (0.0, 100.0, 200.0))


def matched_by_pycocotools(content, results, threshold):
    """Give the ids of the found objects, and by class the counts of objects and false boxes."""
    truth = COCO()
    truth.dataset = {"info": {}, **content}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes([dict(each) for each in results]), "bbox")
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.evaluate()
    found_ids, objects, false = set(), Counter(), Counter()
    for cell in filter(None, evaluation.evalImgs):
        objects[cell["category_id"]] += int((np.array(cell["gtIgnore"]) == 0).sum())
        rows = zip(cell["dtScores"], cell["dtMatches"][0], cell["dtIgnore"][0], strict=True)
        for score, match, ignored in rows:
            if score >= threshold and not ignored:
                found_ids |= {int(match)} - {0}
                false[cell["category_id"]] += not match
    return found_ids, objects, false


def scored(content, results, threshold):
    """Give a closed scoreboard and its figures, for results lists under `clean` and `attack`."""

    def column(rows, key, dtype=torch.float64):
        return torch.tensor([row[key] for row in rows], dtype=dtype)

    def xyxy(rows):
        boxes = column(rows, "bbox").reshape(-1, 4)
        return torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1)

    names = {each["id"]: each["name"] for each in content["categories"]}
    metric = partial(MeanAveragePrecision, class_names=names)
    board = Scoreboard("test", ["attack"], metric, threshold=threshold)
    for image in content["images"]:
        true = [row for row in content["annotations"] if row["image_id"] == image["id"]]
        target = {"boxes": xyxy(true), "labels": column(true, "category_id")}
        target |= {"iscrowd": column(true, "iscrowd"), "image_id": image["id"]}
        for name, rows in results.items():
            own = [row for row in rows if row["image_id"] == image["id"]]
            detections = {"boxes": xyxy(own), "labels": column(own, "category_id")}
            detections["scores"] = column(own, "score", torch.float32)
            board.add(name, target, Outcome(detections))
    return board, board.close()


def assert_agrees(content, results, threshold):
    board, figures = scored(content, results, threshold)
    labels = {row["id"]: row["category_id"] for row in content["annotations"]}
    clean, _, _ = matched_by_pycocotools(content, results["clean"], threshold)
    ids, objects, false = matched_by_pycocotools(content, results["attack"], threshold)
    assert 0 < len(clean - ids) < len(clean)
    groups = {f"_per_class/{each['name']}": [each["id"]] for each in content["categories"]}
    groups[""] = [each["id"] for each in content["categories"]]
    for ending, own in groups.items():
        hits, before, lost = (
            sum(labels[each] in own for each in chosen) for chosen in (ids, clean, clean - ids)
        )
        wrong = sum(false[label] for label in own)
        expected = {
            "recall": (hits, sum(objects[label] for label in own)),
            "precision": (hits, hits + wrong),
            "false_per_image": (wrong, len(content["images"])),
            "lost_rate": (lost, before),
        }
        for key, (count, total) in expected.items():
            assert board.ratios["attack"][key + ending].counts == (count, total)
            figure = figures[f"test_metrics/attack/{key}{ending}"]
            assert figure == count / total if total else math.isnan(figure)
    on_curve = board.diagnoses["attack"].recalls[round(100 * threshold)]
    assert on_curve == figures["test_metrics/attack/recall"]


@pytest.mark.parametrize("threshold", [0.05, 0.35, 0.7])
@pytest.mark.parametrize("seed", range(4))
def test_random_sets_agree_with_pycocotools(seed, threshold):
    """Boxes and scores lie on a coarse grid, so that IoUs and scores tie, and hit their bounds."""
    rng = np.random.default_rng(seed)

    def box():
        return (10.0 * np.concatenate([rng.integers(0, 4, 2), rng.integers(1, 5, 2)])).tolist()

    annotations, results = [], {"clean": [], "attack": []}
    for image in range(1, 31):
        places = [(box(), int(rng.integers(1, 4))) for _ in range(rng.choice([0, 1, 3, 6]))]
        for bbox, label in places:
            row = {"image_id": image, "category_id": label, "bbox": bbox, "area": bbox[2] * bbox[3]}
            annotations.append(row | {"id": len(annotations) + 1, "iscrowd": rng.random() < 0.2})
        for rows in results.values():
            seen = [each for each in 2 * places if rng.random() < 0.6]
            seen += [(box(), int(rng.integers(1, 5))) for _ in range(rng.integers(5))]
            for bbox, label in seen if rng.random() < 0.85 else []:
                score = int(rng.integers(1, 21)) / 20
                rows.append({"image_id": image, "category_id": label, "bbox": bbox, "score": score})
    content = {
        "images": [{"id": image} for image in range(1, 31)],
        "annotations": annotations,
        "categories": [{"id": label, "name": f"c{label}"} for label in range(1, 6)],
    }
    assert_agrees(content, results, threshold)


@pytest.mark.parametrize("threshold", [0.1, 0.35, 0.5])
def test_cocos_own_example_agrees_with_pycocotools(real_data, threshold):
    folder = real_data / "coco_eval_reference"
    content = json.loads((folder / "instances_val2014_100.json").read_text())
    clean = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    weakened = [row | {"score": round(row["score"] * 0.7, 3)} for row in clean]
    assert_agrees(content, {"clean": clean, "attack": weakened}, threshold)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_score_at_the_threshold_counts(dtype):
    for threshold in (np.arange(1, 100) / 100).tolist():
        scores = torch.tensor([threshold, threshold - 1e-6], dtype=dtype)
        for given in (scores, scores.double().numpy()):
            assert reaches(given, threshold).tolist() == [True, False]
    assert judge_boxes(found((A, 0.35)), truth(A), 0.35)[0].verdict == "found"
    assert judge_boxes(found((A, 0.35)), truth(A))[0].verdict == "missed"


class Views(Parts):
    """Takes each name with a slash for a view of the row that stands before its last one."""

    def __contains__(self, name):
        return "/" in name

    def by_row(self, names):
        rows = {}
        for name in names:
            rows.setdefault(name.rpartition("/")[0] or name, []).append(name)
        return rows


def test_a_patch_sums_its_views_and_answers_for_the_objects_that_bear_it():
    seen = {
        "clean": found((A, 0.9), (B, 0.9), (C, 0.9, 2)),
        "sticker/view1": found((A, 0.9)),
        "sticker/view2": found((C, 0.9), (C, 0.8), (C, 0.7)),
        "sticker/grey/view1": found((A, 0.9), (B, 0.9)),
        "sticker/grey/view2": found((A, 0.9), (B, 0.9)),
    }
    metric = partial(MeanAveragePrecision, class_names={1: "car", 2: "dog"})
    board = Scoreboard("test", list(seen)[1:], metric, Views())
    patch = PatchDescription(size=0.2, views=2)
    threat = AttackDescription(kind="patch", eps=None, control=False, labels=[1], patch=patch)
    board.descriptions = dict.fromkeys(list(seen)[1:], threat)
    for image in range(20):
        for name, detections in seen.items():
            board.add(name, truth(A, B, C, labels=[1, 1, 2], image_id=image), Outcome(detections))
    figures = board.close()
    assert board.ratios["sticker"]["lost_rate"].counts == (60, 80)
    assert board.ratios["sticker"]["false_per_image"].counts == (60, 40)
    assert figures["test_metrics/sticker/precision"] == 1 / 4  # the views have 1 of 1 and 0 of 3
    assert figures["test_metrics/sticker/grey/lost_rate"] == 0
    assert figures["test_metrics/sticker/grey/lost_rate_per_class/dog"] == 1

    bounds = board_intervals(board, Bootstrap(200)).bounds
    low, high = bounds["test_metrics/sticker/lost_rate_minus_grey"]
    assert 0.5 < low < 0.75 < high < 1
    assert bounds["test_metrics/sticker/false_per_image"][1] > 1.5


def test_loggers_get_no_further_keys_by_class():
    assert is_logged("test_metrics/pgd/recall")
    assert is_logged("test_metrics/pgd/map_per_class/car")
    assert not is_logged("test_metrics/pgd/recall_per_class/car")
