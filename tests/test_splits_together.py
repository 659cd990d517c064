"""What holds across a run's splits: one value range, and no picture both learned and scored."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import mart
from mart import attacks
from mart.data import CocoDetection
from mart.errors import MartWarning
from mart.report.checks import false_rows
from mart.report.results import parse_results
from tests.datasets import bright_picture, one_box, write_coco
from tests.helpers import QUICK, checkpoint_of, refusal, run
from tests.test_scoring_rules import A, finder

BRIEF = (
    *(
        "experiment=custom",
        *QUICK,
        "attack=[]",
        "trainer.max_steps=1",
        "model.backbone_weights=null",
    ),
    *("model.min_size=64", "model.max_size=80", "logger=[]"),
)


def called_false(results):
    return false_rows(parse_results(results))


def split(folder, use, grounds, *, peak=235, dtype=np.uint8):
    """Write a picture for each level of the ground, and give the keys that use them."""
    folder.mkdir()
    for ground in grounds:
        bright_picture(levels=(ground, peak), dtype=dtype).save(folder / f"{use}{ground}.png")
    path = write_coco(one_box([f"{use}{ground}.png" for ground in grounds]), folder)
    return f"datamodule.{use}_dataset.root={folder}", f"datamodule.{use}_dataset.annFile={path}"


def counts(results):
    return {use: each["images"] for use, each in results["data"].items()}


@pytest.mark.slow
def test_training_leaves_out_the_pictures_that_are_scored(tmp_path):
    keys = (
        *(*BRIEF, *split(tmp_path / "train", "train", [1, 2, 3, 4, 5])),
        *(*split(tmp_path / "val", "val", [3, 7]), *split(tmp_path / "test", "test", [1, 2, 9])),
    )
    results = run(tmp_path / "run", *keys)
    assert counts(results) == {"train": 2, "val": 2, "test": 3}
    assert "test1.png, test2.png. Training leaves out 2 of its 5" in str(results["warnings"])
    assert counts(run(tmp_path / "later", *keys, "test=false"))["train"] == 2
    tested = run(tmp_path / "tested", f"resume={tmp_path}/later", "fit=false", "test=true")
    assert "too good" not in str(tested["warnings"])


@pytest.mark.slow
def test_a_test_split_that_is_the_training_split(tmp_path, capsys):
    keys = *BRIEF, *split(tmp_path / "a", "train", [1, 2]), *split(tmp_path / "b", "test", [1, 2])
    assert "datamodule.keep_overlap=true" in refusal(capsys, tmp_path / "refused", *keys)
    results = run(tmp_path / "run", *keys, "datamodule.keep_overlap=true")
    assert counts(results) == {"train": 2, "test": 2}
    assert "too good" in str(results["warnings"])
    again = run(tmp_path / "again", f"resume={tmp_path}/run", "fit=false")
    assert "too good" in str(again["warnings"])


@pytest.mark.slow
def test_a_value_range_holds_for_every_split_and_travels_with_the_weights(tmp_path, capsys):
    thermal, trained = {"peak": 8100, "dtype": np.uint16}, [7000, 9000]
    train = split(tmp_path / "train", "train", [7400, 7500], **thermal)
    test = split(tmp_path / "test", "test", [7600], **thermal)
    assert "value_range=[7400,8100]" in refusal(capsys, tmp_path / "no", *BRIEF, *train, *test)
    given = "datamodule.train_dataset.value_range=[7000,9000]"
    first = run(tmp_path / "first", *BRIEF, *train, *test, given)["data"]["test"]
    assert first["value_range"] == trained

    run(tmp_path / "tuned", *BRIEF, *train, "test=false", f"weights={tmp_path}/first")
    weights = *BRIEF, f"weights={tmp_path}/tuned/checkpoints/last.ckpt", "fit=false"
    again = run(tmp_path / "again", *weights, *test)["data"]["test"]
    assert again["pixels_sha256"] == first["pixels_sha256"]
    scaled = split(tmp_path / "scaled", "test", [20])
    assert run(tmp_path / "bytes", *weights, *scaled)["data"]["test"]["value_range"] is None

    own = CocoDetection(tmp_path / "test", tmp_path / "test/coco.json", value_range=[7600, 8100])
    with pytest.warns(MartWarning, match=r"not with the training's \[7000,9000\]"):
        mart.evaluate(mart.load_detector(tmp_path / "tuned"), own)


def test_a_part_of_a_data_set_follows_the_detectors_value_range(tmp_path):
    split(tmp_path / "wide", "test", [9000], peak=60000, dtype=np.uint16)
    plain, scaled = (
        CocoDetection(tmp_path / "wide", tmp_path / "wide/coco.json", value_range=given)
        for given in (None, [9000, 60000])
    )
    detector = mart.as_detector(finder([A]))

    def pixels(data):
        return mart.evaluate(detector, data).content["data"]["test"]["pixels_sha256"]

    unscaled, expected = pixels(plain), pixels(scaled)
    detector.value_range = 9000, 60000
    assert pixels(Subset(ConcatDataset([plain]), [0])) == pixels(plain) == expected != unscaled
    assert plain.value_range is None


def test_saved_attacked_images_are_not_scaled_again(tmp_path):
    split(tmp_path / "dim", "test", [60], peak=120)
    data = CocoDetection(tmp_path / "dim", tmp_path / "dim/coco.json", value_range=[50, 135])
    mart.evaluate(finder([A]), data, {"same": attacks.noise(eps=0)}, output_dir=tmp_path / "run")
    saved = tmp_path / "run/attacks/same"
    for key in ("value_range", "default_value_range"):
        again = CocoDetection(saved / "images", saved / "annotations.json", **{key: [50, 135]})
        assert again.stored(0)[0].unique().tolist() == [30, 210]


@pytest.mark.slow
def test_a_later_test_split_may_not_hold_learned_pictures(tmp_path, capsys):
    train = split(tmp_path / "train", "train", [1, 2, 3])
    run(tmp_path / "run", *BRIEF, *train, *split(tmp_path / "first", "test", [3, 9]))
    resumed = f"resume={tmp_path}/run", "fit=false"
    weights = *BRIEF, f"weights={tmp_path}/run/checkpoints/last.ckpt", "fit=false"
    learned = split(tmp_path / "learned", "test", [2, 3, 8])
    for start in (resumed, weights):
        message = refusal(capsys, tmp_path / "refused", *start, *learned)
        assert "(1): test2.png" in message
        assert "datamodule.keep_overlap=true" in message
    kept = run(tmp_path / "kept", *resumed, *learned, "datamodule.keep_overlap=true")
    itself = run(tmp_path / "itself", *weights, *(k.replace(".train_", ".test_") for k in train))
    assert called_false(kept) == called_false(itself) == {"clean"}

    left_out = split(tmp_path / "left_out", "test", [3, 8])
    assert not called_false(run(tmp_path / "run", *BRIEF, *train, *left_out, "resume=auto"))
    other = split(tmp_path / "other", "test", [7])
    assert counts(run(tmp_path / "run", *BRIEF, *train, *other, "resume=auto"))["test"] == 1

    (tmp_path / "train").rename(tmp_path / "moved")
    moved = (key.replace(f"{tmp_path}/train", f"{tmp_path}/moved") for key in train)
    assert "test2.png" in refusal(capsys, tmp_path / "refused", *weights, *learned, *moved)


@pytest.mark.slow
def test_a_run_of_the_first_release_keeps_its_overlap(tmp_path):
    keys = *BRIEF, *split(tmp_path / "a", "train", [1, 2]), *split(tmp_path / "b", "test", [1, 2])
    run(tmp_path / "run", *keys, "datamodule.keep_overlap=true")
    stored = checkpoint_of(tmp_path / "run")
    for stage in stored["recipe"]:
        new = [key for key in stage["settings"] if "keep_overlap" in key or "held_out" in key]
        stage["settings"] = {k: v for k, v in stage["settings"].items() if k not in new}
    torch.save(stored, tmp_path / "run/checkpoints/last.ckpt")
    for more in ([], ["datamodule.keep_overlap=true"]):
        assert called_false(run(tmp_path / "run", *keys, *more, "resume=auto")) == {"clean"}


@pytest.mark.slow
def test_an_unused_split_may_be_null(tmp_path):
    train = split(tmp_path / "train", "train", [1, 2])
    run(tmp_path / "run", *BRIEF, *train, "test=false", "datamodule.test_dataset=null")
    (tmp_path / "train").rename(tmp_path / "gone")
    tested = *split(tmp_path / "test", "test", [7]), "datamodule.train_dataset=null"
    results = run(tmp_path / "tested", *BRIEF, *tested, f"weights={tmp_path}/run", "fit=false")
    assert counts(results) == {"test": 1}
