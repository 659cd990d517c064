"""`attack=corruptions`."""

import sys

import numpy as np
import pytest
import torch

import mart
from mart import attacks
from mart.attacks.methods.corruptions import KINDS, corrupt
from mart.errors import UserError
from mart.evaluation.intervals import Bootstrap
from mart.pixels import to_array, to_levels
from tests.helpers import finish, pixels, refusal, results_of, run, start
from tests.tiny import Tiny, picture

library = pytest.importorskip("imagecorruptions")
SAMPLES = [picture(number, 40, 32) for number in range(4)]
PREFIX = "test_metrics/corruptions/"


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=20))


def without_gradients(images):
    return Tiny()(images).detections


def evaluate_on(data=SAMPLES, kinds=("shot_noise", "fog"), severities=(1, 5), **options):
    chosen = {"corruptions": attacks.corruptions(kinds=kinds, severities=severities)}
    return mart.evaluate(without_gradients, data, chosen, class_names=["red", "green"], **options)


@pytest.mark.slow
def test_a_picture_is_the_librarys_own_for_the_same_seed():
    assert list(KINDS) == library.get_corruption_names()
    levels = to_levels(SAMPLES[0][0])
    for seed, kind in enumerate(KINDS):
        np.random.seed(99)
        ours = corrupt(levels, kind, 1 + seed % 5, seed)
        assert np.random.randint(10**9) == np.random.RandomState(99).randint(10**9)
        np.random.seed(seed)
        own = {"seed": seed} if kind in ("impulse_noise", "glass_blur") else {}
        theirs = library.corrupt(to_array(levels), 1 + seed % 5, kind, **own)
        assert np.array_equal(to_array(ours), theirs), kind


def test_the_parts_are_one_row_with_their_means():
    results = evaluate_on()
    figures = results.metrics
    parts = [figures[f"{PREFIX}{kind}/{n}/map"] for kind in ("shot_noise", "fog") for n in (1, 5)]
    assert len(set(parts)) == 4
    assert figures[f"{PREFIX}fog/map"] == pytest.approx(np.mean(parts[2:]))
    assert figures[f"{PREFIX}map"] == pytest.approx(np.mean(parts))
    relative = np.mean(parts) / figures["test_metrics/map"]
    assert figures[f"{PREFIX}relative_map"] == pytest.approx(relative)
    low, high = results.intervals[f"{PREFIX}map"]
    assert low < np.mean(parts) < high
    assert list(results.content["attacks"]) == ["corruptions"]
    map_table, threshold_table, *_ = str(results).split("\n\n")
    assert map_table.count("\ncorruptions") == threshold_table.count("\ncorruptions") == 1
    assert f"{np.mean(parts):.3f} (mPC), which is {relative:.0%}" in str(results)
    assert results.show("corruptions", 2).width


def test_a_part_depends_on_its_image_and_seed_alone(tmp_path):
    def saved(name, **options):
        results = evaluate_on(output_dir=tmp_path / name, **options)
        (path,) = tmp_path.glob(f"{name}/attacks/corruptions/fog/5/images/*.png")
        return results, pixels(path)

    few, first = saved("run", kinds="fog", severities=5)
    more, _ = saved("run", batch_size=3)
    assert more.content["recalled_outcomes"] == 2 * len(SAMPLES)
    assert len(list(tmp_path.glob("run/attacks/**/examples/*.json"))) == 3
    fresh, same = saved("fresh")
    assert fresh.metrics == pytest.approx(more.metrics)
    assert few.metrics[f"{PREFIX}map"] == fresh.metrics[f"{PREFIX}fog/5/map"]
    assert np.array_equal(first, same)
    assert not np.array_equal(first, saved("seed", seed=1)[1])
    renamed = [(SAMPLES[0][0], SAMPLES[0][1] | {"image_id": 7})]
    assert not np.array_equal(first, saved("id", data=renamed)[1])


@pytest.mark.slow
def test_ranks_share_the_corruptions(evaluate, tmp_path):
    chosen = "attack.corruptions.kinds=[snow,pixelate]", "attack.corruptions.severities=3"
    overrides = *evaluate, "attack=corruptions", *chosen
    alone = run(tmp_path / "alone", *overrides)
    finish(start(*overrides, "trainer=ddp_sim", f"hydra.run.dir={tmp_path}/two", cwd=tmp_path))
    for part in ("metrics", "attacks", "diagnosis"):
        assert results_of(tmp_path / "two")[part] == alone[part]
    assert (tmp_path / "two/images.csv").read_text() == (tmp_path / "alone/images.csv").read_text()


@pytest.mark.parametrize("slip", ["kinds=[fogg]", "kinds=[]", "severities=[0,1]", "severities=2.5"])
def test_a_slip_is_refused_at_the_start(slip, evaluate, tmp_path, capsys):
    key = f"attack.corruptions.{slip}"
    message = refusal(capsys, tmp_path, *evaluate, "attack=corruptions", key)
    assert message.startswith(key.partition("=")[0])


def test_a_tiny_picture_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(UserError, match="image 3 has 32x24"):
        evaluate_on([picture(3)])
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(UserError, match=r"\.\[corruptions\]"):
        evaluate_on()


def test_called_on_images_it_keeps_their_depth():
    image = torch.cat([SAMPLES[0][0], torch.rand(1, 32, 40)])
    (fogged,) = attacks.corruptions(kinds="fog")(Tiny(), [image], [SAMPLES[0][1]])
    assert torch.equal(fogged[3], image[3]) and not torch.equal(fogged[:3], image[:3])
