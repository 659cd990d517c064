"""A journal is confirmed on pictures in which the detector found something."""

import os

import torch

import mart
from tests.tiny import Tiny, picture


def shifted_by_the_environment(images):
    found = Tiny()(images).detections
    return [each | {"boxes": each["boxes"] + float(os.environ["SHIFT"])} for each in found]


def test_empty_pictures_at_the_start_do_not_confirm_a_changed_detector(tmp_path, monkeypatch):
    blank = torch.zeros(3, 24, 32)
    assert not len(Tiny()([blank]).detections[0]["boxes"])
    empty = [(blank, {"boxes": [], "labels": [], "image_id": number}) for number in (8, 9)]

    def figures(shift):
        monkeypatch.setenv("SHIFT", shift)
        samples = [*empty, picture(1)]
        results = mart.evaluate(shifted_by_the_environment, samples, output_dir=tmp_path)
        map_50 = results.metrics["test_metrics/map_50"]
        return round(map_50, 6), results.content["recalled_outcomes"]

    assert [figures(shift) for shift in "006"] == [(1, 0), (1, 3), (0, 0)]
