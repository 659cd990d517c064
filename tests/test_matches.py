"""Our matching and our average precision agree with hotcoco's, which gives the reported mAP."""

import tracemalloc

import numpy as np
import pytest
import torch

from mart.metrics.average_precision import coco_evaluation, map_and_map_50
from mart.metrics.bootstrap import class_scores
from mart.metrics.matches import UNMATCHED, match, match_image
from mart.metrics.precision_recall import map_of_hits
from tests.test_armory_and_intervals import random_records, records
from tests.test_average_precision import B, found, truth

LEFT, MIDDLE, RIGHT = ([x, 0.0, x + 40, 40] for x in (0.0, 8.0, 16.0))


@pytest.mark.parametrize("limit", [2, 100])
@pytest.mark.parametrize("seed", range(5))
def test_a_set_is_matched_as_hotcoco_matches_it(seed, limit):
    own = random_records(seed, 30)
    evaluation = coco_evaluation(own, [limit])
    evaluation.evaluate()
    matches = match(own, limit)
    objects = np.zeros(matches.hits.shape, dtype=int)
    ignored = np.ones_like(matches.ignored)  # hotcoco leaves out what is beyond the limit
    for cell in evaluation.eval_imgs:
        if cell and cell["dtIds"]:
            rows = np.array(cell["dtIds"]) - 1  # its ids count from 1, and 0 is no match
            objects[:, rows], ignored[:, rows] = cell["dtMatches"], cell["dtIgnore"]
    objects[ignored] = 0
    np.testing.assert_array_equal(matches.ignored, ignored)
    np.testing.assert_array_equal(matches.hits, objects > 0)
    np.testing.assert_array_equal(matches.objects, objects[0] - 1)


def test_a_box_of_negative_area_counts_as_it_does_in_the_reported_map():
    inverted = [50.0, 10, 10, 50]
    own = records([found((B, 0.5)), found((inverted, 0.9))], [truth(B), truth()])
    assert class_scores(own, match(own)).ravel() == pytest.approx(map_and_map_50(own))


def test_the_higher_score_chooses_first_at_each_threshold():
    detections = found((LEFT, 0.6), (MIDDLE, 0.9), (LEFT, 0.95, 2))
    matches = match_image(detections, truth(LEFT), torch.tensor([0.5, 0.9]))
    assert matches.tolist() == [[UNMATCHED, 0], [0, UNMATCHED], [UNMATCHED, UNMATCHED]]


def test_on_a_tie_an_attack_takes_the_first_object_and_a_set_the_last():
    detections, target = found((MIDDLE, 0.9), (MIDDLE, 0.8)), truth(LEFT, RIGHT)
    assert match_image(detections, target)[:, 0].tolist() == [0, 1]
    assert match(records([detections], [target])).objects.tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_map_of_hits_is_hotcocos(seed):
    own = random_records(seed, 30)
    own.truth_crowds[:] = False
    hits = match(own).hits.T
    counted = map_of_hits(own.detection_labels, own.detection_scores, hits, own.truth_labels)
    assert counted == pytest.approx(map_and_map_50(own)[0], abs=1e-12)


def test_a_crowded_image_is_matched_a_class_at_a_time():
    count = 2000
    boxes = torch.arange(count)[:, None] * 50.0 + torch.tensor(LEFT)
    target = {"boxes": boxes, "labels": 1 + torch.arange(count) % 20}
    own = records([{**target, "scores": torch.ones(count)}], [target])
    tracemalloc.start()
    matches = match(own)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert matches.objects.tolist() == list(range(count))
    assert peak_bytes < count * count  # one table of all pairs would take 8 times this
