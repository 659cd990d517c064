"""A large picture is attacked in little memory, or refused at once."""

import json
import os
import resource
from itertools import accumulate
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

import mart
from mart import attacks
from mart.detectors import small_faster_rcnn
from mart.errors import UserError
from mart.runtime import memory
from tests.helpers import refusal, results_of, start
from tests.tiny import CLASSES, Tiny, picture

GIB = 2**30


def one_picture(folder, width, height):
    Image.radial_gradient("L").resize((width, height)).save(folder / "a.jpg")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": width, "height": height}],
        "categories": [{"id": 1, "name": "vehicle"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [900, 900, 700, 500]}],
    }
    (folder / "a.json").write_text(json.dumps(content))
    keys = f"root={folder}", f"annFile={folder}/a.json", "modalities=null"
    return [f"datamodule.test_dataset.{key}" for key in keys]


@pytest.mark.slow
def test_24_megapixels_take_under_3_gib(evaluate, tmp_path):
    command = *evaluate, *one_picture(tmp_path, 6000, 4000), "attack=pgd", "attack.pgd.steps=3"
    process = start(*command, f"hydra.run.dir={tmp_path}/run", cwd=Path.cwd())
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    assert results_of(tmp_path / "run")["attacks"]["pgd"]["checks"]["max_linf_levels"] == 8
    assert usage.ru_maxrss * (1 if psutil.MACOS else 1024) < 3 * GIB


@pytest.mark.parametrize("stepper", ["sign", "momentum", "adam", "apgd", "standard"])
def test_the_copies_that_an_attack_holds(stepper, monkeypatch):
    monkeypatch.setattr("mart.attacks.threats.balls._PIXELS_IN_A_BAND", 1000)
    detector = small_faster_rcnn(num_classes=3, min_size=32, max_size=32).eval()
    image, target = picture(1, 328, 328)
    if stepper == "standard":
        attack = attacks.standard(eps=1, max_gradients=attacks.standard().needs.gradients // 2)
    else:
        attack = attacks.pgd(steps=4, stepper=stepper)
    with torch.profiler.profile(profile_memory=True) as profile:
        attack.run(detector, image, target)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    sizes = [each.nbytes() for each in events if each.nbytes() % 328**2 == 0]
    peak = 1 + max(accumulate(sizes)) / image.nbytes
    assert peak == pytest.approx(attack.needs.image_copies, abs=1)


@pytest.mark.parametrize("attack", [attacks.pgd(eps=200), attacks.pgd_l2(eps=9000)])
def test_bands_change_nothing(attack, monkeypatch):
    whole = attack.run(Tiny(), *picture(1)).image
    monkeypatch.setattr("mart.attacks.threats.balls._PIXELS_IN_A_BAND", 5 * 32)
    assert torch.equal(attack.run(Tiny(), *picture(1)).image, whole)


def test_a_picture_that_cannot_fit_is_refused_at_the_start(demo, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mart.attacks.footprint.memory_limit", lambda: 2 * GIB)
    command = *demo, *one_picture(tmp_path, 6000, 4000), "attack=pgd"
    message = refusal(capsys, tmp_path / "run", *command)
    assert "6000x4000 needs at least 2.4 GiB under pgd, and this run can have 2.0 GiB" in message
    assert not (tmp_path / "run").exists()
    data = [(torch.zeros(3, 1, 1, dtype=torch.uint8).expand(3, 4000, 6000), picture(1)[1])]
    with pytest.raises(UserError, match="6000x4000 needs"):
        mart.evaluate(Tiny(), data, {"pgd": attacks.pgd()}, class_names=CLASSES)


@pytest.mark.skipif(not psutil.LINUX, reason="these limits are Linux's")
@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit(line, file, tmp_path, monkeypatch):
    for name, text in {"own": line, "job/step/memory.max": "max\n", file: "12345\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.memory_limit() == 12345


@pytest.mark.skipif(not psutil.LINUX, reason="these limits are Linux's")
def test_a_limit_on_addresses():
    earlier, own = resource.getrlimit(resource.RLIMIT_AS), psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (own.vms + GIB // 4, earlier[1]))
    try:
        assert memory.memory_limit() == pytest.approx(own.rss + GIB // 4, rel=0.05)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)


@pytest.mark.skipif(not psutil.LINUX, reason="these limits are Linux's")
@pytest.mark.parametrize("chosen", [{"pgd": attacks.pgd()}, {}])
def test_a_large_picture_under_a_limit_on_data(chosen):
    # What earlier tests have left resident counts as room, so two float copies must exceed it.
    height = (psutil.Process().memory_info().rss + GIB) // (2 * 12 * 12000)
    data = [(torch.zeros(3, height, 12000, dtype=torch.uint8), picture(1)[1])]
    earlier, own = resource.getrlimit(resource.RLIMIT_DATA), psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_DATA, (own.data + GIB // 2, earlier[1]))
    try:
        with pytest.raises(UserError, match=f"12000x{height} needs"):
            mart.evaluate(Tiny(), data, chosen, class_names=CLASSES)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, earlier)


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_a_refused_allocation_is_explained(allocate):
    with pytest.raises(UserError, match="needs more memory"), memory.explaining_lack_of_memory():
        allocate(2**60)
