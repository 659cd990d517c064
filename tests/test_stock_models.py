"""What the search for alterations costs a stock model, and what a run says of an altered one."""

import pytest
import torch

import mart
from mart import attacks
from mart.detectors import as_detector
from mart.detectors.adapters import alterations
from tests import altered
from tests.altered import model_of
from tests.families import pictures
from tests.test_conformance import TRUTH


@pytest.fixture
def searches(monkeypatch):
    """Gets the model each time that it is searched."""
    searched, search = [], alterations._search

    def counting(model, sources):
        searched.append(model)
        return search(model, sources)

    monkeypatch.setattr(alterations, "_search", counting)
    return searched


@pytest.mark.parametrize("family", ["faster_rcnn", "yolov8n"])
def test_all_steps_of_a_training_or_an_attack_share_one_search(family, searches):
    detector = as_detector(model_of(family)).train()
    searches.clear()
    for _ in range(3):
        sum(detector(pictures(), [TRUTH] * 2).losses.values()).backward()
    assert len(searches) == 1
    attacks.pgd(eps=2, steps=3).run(detector, pictures()[0], TRUTH)
    assert len(searches) == 2


@pytest.mark.parametrize("alter", [altered.with_hook, altered.with_replaced_method])
def test_training_heeds_a_change_between_its_steps(alter):
    detector = as_detector(model_of("faster_rcnn")).train()
    assert all(detector(pictures(1), [TRUTH]).losses.values())
    alter(detector.model, torch.zeros_like, None)
    if alter is altered.with_replaced_method:
        detector.train()
    assert not any(detector(pictures(1), [TRUTH]).losses.values())


@pytest.mark.parametrize(
    ("part", "precision"), [(None, "bf16"), ("backbone", "bf16"), ("roi_heads", "32")]
)
def test_results_record_the_precision_that_the_model_ran_in(part, precision, monkeypatch):
    monkeypatch.setattr("mart.runtime.devices.cpu_has_bf16", lambda: True)  # even if emulated
    model = model_of("faster_rcnn")
    if part is not None:
        model.get_submodule(part).register_forward_hook(lambda *_: None)
    results = mart.evaluate(model, [(pictures()[0], TRUTH)], precision="bf16")
    assert results.content["precision"] == precision
    assert any("tested in float32" in each for each in results.warnings) == (precision == "32")
