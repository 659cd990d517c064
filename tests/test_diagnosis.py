"""The error kinds, the confusion and the lost objects, on cases small enough to work by hand."""

import csv
import math

import pytest

import mart
from mart import attacks
from mart.metrics.diagnosis import diagnose, error_costs, object_counts
from tests.test_armory_and_intervals import records
from tests.test_average_precision import found, truth
from tests.tiny import Tiny, picture

A, B, C, NOWHERE = ([x, 0.0, x + 40, 40] for x in (0.0, 100.0, 200.0, 300.0))
NEAR_B, NEAR_C = [120.0, 0, 160, 40], [220.0, 0, 260, 40]  # an IoU of 1/3
# Class 1 has A and B, and class 2 has C, which is always found. So the mean halves each loss.
TRUTH = truth(A, B, C, labels=[1, 1, 2])
# Of the 101 recalls, one of two objects reaches 51. A false detection between the two finds makes
# the precision 2/3 at the other 50.
ONE_OF_TWO, BETWEEN = 50 / 101 / 2, 50 / 101 / 3 / 2
CASES = {
    "class": ([(B, 0.7, 2)], ONE_OF_TWO),
    "localization": ([(NEAR_B, 0.7)], ONE_OF_TWO),
    "both": ([(NEAR_C, 0.8), (B, 0.7)], BETWEEN),
    "duplicate": ([(A, 0.8), (B, 0.7)], BETWEEN),
    "background": ([(NOWHERE, 0.8), (B, 0.7)], BETWEEN),
    "missed": ([], ONE_OF_TWO),
}


@pytest.mark.parametrize("kind", CASES)
def test_one_error_costs_its_own_kind_alone(kind):
    more, cost = CASES[kind]
    costs = error_costs(records([found((A, 0.9), (C, 0.9, 2), *more)], [TRUTH]))
    assert costs == pytest.approx(dict.fromkeys(CASES, 0) | {kind: cost})


def test_errors_at_the_edges():
    assert all(map(math.isnan, error_costs(records([found((A, 0.9))], [truth()])).values()))
    on_a_crowd = records([found((B, 0.9), (A, 0.8))], [truth(A, B, iscrowd=[0, 1])])
    assert not any(error_costs(on_a_crowd).values())
    assert error_costs(records([found()], [TRUTH])) == dict.fromkeys(CASES, 0) | {"missed": 1}
    mislabelled = error_costs(records([found((A, 0.9), (B, 0.9), (C, 0.1))], [TRUTH]))
    assert (mislabelled["class"], mislabelled["missed"]) == pytest.approx((0.5, 0))


def test_found_false_lost_and_confused():
    targets = [TRUTH, truth(A, B, iscrowd=[0, 1], area=[10, 10])]
    clean = records([found((A, 0.9), (B, 0.5), (C, 0.4, 2)), found((A, 0.9))], targets)
    attacked = [found((A, 0.9, 2), (C, 0.9, 2), (NOWHERE, 0.6)), found((A, 0.9), (B, 0.9))]
    attacked = records(attacked, targets)
    before, after = diagnose(clean), diagnose(attacked)
    assert after.found.tolist() == [False, False, True, True, False]
    assert after.false.tolist() == [True, False, True, False, False]
    assert attacked.detections_by_image(after.false).tolist() == [2, 0]
    assert after.lost(before).tolist() == [True, True, False, False, False]
    assert before.found.sum() == 3
    assert after.confusion == {"1": {"1": 1, "2": 1, "none": 1}, "2": {"2": 1}, "none": {"1": 1}}
    assert object_counts(clean).by_size == {"small": 1, "medium": 3, "large": 0}
    assert object_counts(clean).by_label == {"1": 3, "2": 1}


def test_the_csv_has_a_row_for_each_image(tmp_path):
    ids = ["=1+1", "b", "c"]
    data = [(picture(n)[0], picture(n)[1] | {"image_id": id_}) for n, id_ in enumerate(ids)]
    results = mart.evaluate(Tiny(), data, {"pgd": attacks.pgd(eps=12)}, output_dir=tmp_path / "run")
    with (tmp_path / "run" / "images.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["image_id"] for row in rows] == ["'=1+1", "b", "c"]
    total = {key: sum(int(row[key]) for row in rows) for key in list(rows[0])[2:]}
    assert total["objects"] == total["pgd/found"] + total["pgd/missed"] == 6
    assert 0 < total["pgd/lost"] < total["clean/found"]
    assert results.metrics["test_metrics/pgd/lost_rate"] == total["pgd/lost"] / total["clean/found"]
    assert results.metrics["test_metrics/pgd/errors/missed"] is not None
