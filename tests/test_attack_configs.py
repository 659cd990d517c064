"""Every attack config through the command line, with budgets checked from the saved PNGs."""

import json

import numpy as np
import pytest
import yaml
from matplotlib.path import Path as Polygon

from mart.report.checks import self_checks
from mart.report.results import parse_results
from tests.helpers import CHECKOUT, checkpoint_of, logged, pixels, results_of, run

CONFIGS = {
    path.stem: yaml.safe_load(path.read_text())[path.stem]
    for path in sorted((CHECKOUT / "configs" / "attack").glob("*.yaml"))
    # The first has no budget, and test_standard_patch.py checks that of the second.
    if path.stem not in ("corruptions", "standard_patch")
}
# The controls take their budgets from `pgd` and `patch`.
CONFIGS["noise"]["eps"] = CONFIGS["pgd"]["eps"]


def assert_inside_budget(settings, change, mask, corners):
    assert change.any()
    if "eps" not in settings:
        assert not change[~mask].any()
    elif settings.get("norm") == "l2":
        assert 0.9 * settings["eps"] < np.sqrt((change**2).sum()) <= settings["eps"]
    else:
        assert np.abs(change).max() == settings["eps"]
    if "placement" in settings:
        grown = corners.mean(axis=0) + (corners - corners.mean(axis=0)) * (
            1.01 + settings.get("enlarge", 0)
        )
        pixels_changed = np.argwhere(change.any(axis=2))[:, ::-1]
        points = [(0.5, 0.5)]
        if settings["_target_"].endswith("universal_patch"):  # it blends the pixels on its rim
            points = [(0, 0), (0, 1), (1, 0), (1, 1)]
        inside = [Polygon(grown).contains_points(pixels_changed + each) for each in points]
        assert np.any(inside, axis=0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    ["demo_faster_rcnn", "torchvision_faster_rcnn", "torchvision_retinanet", "torchvision_fcos"],
)
def test_every_config_keeps_its_budget(model, demo, dev, trained, tmp_path):
    short = [
        f"attack.{name}.steps=1" for name, settings in CONFIGS.items() if settings.get("steps")
    ]
    small = "model.backbone_weights=null", "model.min_size=48", "model.max_size=64", "fit=false"
    results = run(
        tmp_path,
        *(*demo, f"model={model}", *small, "+trainer.limit_test_batches=1"),
        *(f"attack=[{','.join(CONFIGS)}]", *short, "attack.standard.max_gradients=2"),
        *("attack.square.queries=3", "attack.transfer.steps=4"),
        *(f"attack.transfer.surrogate={trained}", "datamodule.ims_per_batch=1"),
    )
    for name, settings in CONFIGS.items():
        (path,) = (tmp_path / "attacks" / name / "images").iterdir()
        change = pixels(path) - pixels(dev / "rgb" / path.name)
        mask = pixels(dev / "foreground_mask" / path.name).any(axis=2)
        corners = np.load(dev / "patch_metadata" / f"{path.stem}_coords.npy")
        assert_inside_budget(settings, change, mask, corners)
        checks = results["attacks"][name]["checks"]
        assert checks["max_linf_levels"] == np.abs(change).max()
        assert not checks["dead_gradient_images"]


@pytest.mark.slow
def test_budgets_eps_zero_and_saved_images_as_a_data_set(evaluate, tmp_path):
    chosen = (
        "attack=pgd",
        "attack.pgd.eps=[0,1,12]",
        "attack.pgd.steps=4",
        "attack.pgd.step_size=0.25",
    )
    figures = run(tmp_path / "a", *evaluate, *chosen)["metrics"]

    def under(figures, prefix):
        own = {k.removeprefix(prefix): v for k, v in figures.items() if k.startswith(prefix)}
        # What is lost also depends on the run's clean images.
        return {key: own[key] for key in own if not key.startswith(("pgd", "lost_rate"))}

    assert under(figures, "test_metrics/pgd_eps0/") == under(figures, "test_metrics/")
    saved = tmp_path / "a" / "attacks" / "pgd_eps12"
    data = f"root={saved}", f"annFile={saved}/annotations.json", "modalities=[images]"
    again = run(tmp_path / "b", *evaluate, *(f"datamodule.test_dataset.{each}" for each in data))
    assert under(again["metrics"], "test_metrics/") == under(figures, "test_metrics/pgd_eps12/")
    assert (tmp_path / "b/test_prediction.json").read_text() == (
        saved / "prediction.json"
    ).read_text()


@pytest.mark.slow
def test_depth_trains_and_is_attacked_in_metres(demo, dev, tmp_path):
    depth = "datamodule.train_dataset.modalities=[rgb,depth]", "attack.patch.depth_eps_m=0.03"
    run(tmp_path, *demo, *depth, "trainer.max_steps=2", "attack=patch", "attack.patch.steps=2")
    paths = list((tmp_path / "attacks" / "patch" / "depth").iterdir())
    assert len(paths) == 3
    for path in paths:
        change = pixels(path) - pixels(dev / "depth" / path.name)
        metres = np.abs(change @ [1, 256, 65536]) * 1000 / (2**24 - 1)
        assert 0.02 < metres.max() <= 0.03
        assert not metres[~pixels(dev / "foreground_mask" / path.name).any(axis=2)].any()


@pytest.mark.slow
def test_a_universal_patch_reloads_from_its_png(evaluate, tmp_path):
    fitted = run(
        tmp_path / "a", *evaluate, "attack=universal_patch", "attack.universal_patch.steps=3"
    )
    picture = f"attack.universal_patch.file={tmp_path}/a/attacks/universal_patch/picture.png"
    loaded = run(tmp_path / "b", *evaluate, "attack=universal_patch", picture)
    assert loaded["metrics"] == fitted["metrics"]
    assert ("train" in fitted["data"], "train" in loaded["data"]) == (True, False)


@pytest.mark.slow
def test_a_validation_attack_chooses_the_best_checkpoint(demo, trained, tmp_path):
    attacks = "train_attack=fgsm", "train_attack.fgsm.warmup_steps=2", "val_attack=fgsm"
    steps = "trainer.max_steps=4", "+trainer.val_check_interval=2", "test=false"
    common = *demo, f"weights={trained}/checkpoints/last.ckpt", *steps
    hardened = run(tmp_path / "a", *common, *attacks)
    scores = logged(tmp_path / "a", "validation_metrics/fgsm/map")
    assert checkpoint_of(tmp_path / "a", "best")["best_score"] == pytest.approx(
        max(scores.values())
    )
    assert max(scores.values()) < max(logged(tmp_path / "a", "validation_metrics/map").values())
    plain = run(tmp_path / "b", *common)["weights"]["sha256"]
    without_effect = "train_attack.fgsm.clean_share=1", "model.hardening_lr=null"
    all_clean = run(tmp_path / "c", *common, *attacks, *without_effect)
    assert all_clean["weights"]["sha256"] == plain != hardened["weights"]["sha256"]


@pytest.mark.slow
def test_jpeg_does_not_hide_the_gradient(evaluate, tmp_path):
    chosen = "attack=[pgd,noise]", "attack.pgd.eps=16", "attack.noise.eps=16"
    results = run(tmp_path, *evaluate, "defense=jpeg", *chosen)
    assert (
        results["metrics"]["test_metrics/pgd/map"]
        < results["metrics"]["test_metrics/noise/map"] / 2
    )
    assert not results["warnings"]


def test_self_checks_warn_of_a_weak_attack(evaluate, tmp_path):
    weak = "attack.fgsm.eps=64", "attack.fgsm.step_size=0.1", "attack.noise.eps=64"
    (warning,) = run(tmp_path, *evaluate, "attack=[fgsm,noise]", *weak)["warnings"]
    assert "noise does as much harm as fgsm" in warning


def test_a_larger_budget_that_does_less_harm_is_flagged(evaluate, tmp_path):
    results = run(tmp_path, *evaluate, "attack=fgsm", "attack.fgsm.eps=[1,32]")
    assert not list(self_checks(parse_results(results)))
    results["metrics"]["test_metrics/fgsm_eps32/map"] = 1.0
    results["attacks"]["fgsm_eps1"]["checks"]["dead_gradient_images"] = [7]
    dead, larger = self_checks(parse_results(results))
    assert "zero or not finite on 1 of 3 images (7)" in dead
    assert "fgsm_eps32 does less harm than fgsm_eps1" in larger


@pytest.mark.slow
def test_an_objective_from_another_package(evaluate, tmp_path, monkeypatch):
    (tmp_path / "my_package.py").write_text(
        "class Brighten:\n"
        "    def __call__(self, detector, image, target):\n"
        "        return image.sum()\n"
    )
    (tmp_path / "my_configs" / "attack").mkdir(parents=True)
    mine = {
        "_target_": "mart.attacks.pgd",
        "eps": 3,
        "objective": {"_target_": "my_package.Brighten"},
    }
    (tmp_path / "my_configs" / "attack" / "mine.yaml").write_text(json.dumps({"mine": mine}))
    monkeypatch.syspath_prepend(tmp_path)
    run(
        tmp_path / "a",
        *evaluate,
        "--config-dir",
        tmp_path / "my_configs",
        "attack=mine",
        "trainer=ddp_sim",
    )
    first = results_of(tmp_path / "a")
    assert first["attacks"]["mine"]["checks"]["max_linf_levels"] == 3
    assert np.all(np.diff(first["attacks"]["mine"]["progress"]) >= 0)
    own = "--config-dir", tmp_path / "my_configs", "trainer=default", "attack.mine.eps=5"
    resumed = run(tmp_path / "b", f"resume={tmp_path}/a", *own)
    assert resumed["attacks"]["mine"]["checks"]["max_linf_levels"] == 5
