"""`mart.evaluate` and `mart.Results`."""

import copy
import importlib
import json
import sys

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf
from PIL import Image

import mart
from mart import attacks
from mart.assembly.objects import create, without
from mart.cli.saved_settings import pin_paths
from mart.data import CocoDetection
from mart.errors import MartWarning, UserError
from mart.evaluation.evaluator import Evaluator
from mart.evaluation.intervals import Bootstrap
from mart.evaluation.scoreboard import Scoreboard
from mart.pixels import to_array, to_levels
from mart.storage.files import locked_folder
from mart.storage.fingerprints import fingerprints
from tests.helpers import CHECKOUT, refusal, run
from tests.tiny import CLASSES, Tiny, picture, write_pictures

PGD = {"pgd": attacks.pgd(steps=3)}
SAMPLES = [picture(number) for number in range(1, 6)]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("mart.evaluation.call.Bootstrap", lambda: Bootstrap(resamples=5))


def figures(data=SAMPLES, chosen=PGD, model=None, **options):
    return mart.evaluate(model or Tiny(), data, chosen, **options).metrics


def test_the_call_gives_the_commands_figures_and_files(trained, evaluate, dataset, tmp_path):
    command = run(
        tmp_path / "command",
        *evaluate,
        "attack=standard",
        "attack.standard.max_gradients=5",
        "bootstrap.resamples=5",
        "recall=false",
    )
    chosen = {"standard": attacks.standard(max_gradients=5)}
    results = mart.evaluate(
        mart.load_detector(trained), dataset, chosen, output_dir=tmp_path / "call"
    )
    assert results.metrics == {k: v for k, v in command["metrics"].items() if k.startswith("test")}
    assert results.metrics["test_metrics/standard/map"] < results.metrics["test_metrics/map"]
    assert results.intervals == command["intervals"]
    assert results.content.keys() == command.keys()
    for path in [
        *tmp_path.glob("command/attacks/**/*.*"),
        tmp_path / "command/test_prediction.json",
    ]:
        own = tmp_path / "call" / path.relative_to(tmp_path / "command")
        assert own.read_bytes() == path.read_bytes()
    assert "standard" in (tmp_path / "call" / "report.html").read_text()
    assert str(mart.Results.load(tmp_path / "command")) == str(results)


def test_large_sets_get_intervals_and_one_image_gets_none():
    many = mart.evaluate(Tiny(), [picture(number) for number in range(201)])
    low, high = many.intervals["test_metrics/map"]
    assert 0 < low < high < 1
    one = mart.evaluate(Tiny(), SAMPLES[:1])
    assert not one.intervals
    assert str(one).startswith("mAP on 1 test image\n")


def test_results_print_render_and_show():
    results = mart.evaluate(Tiny(), SAMPLES, PGD, class_names=["<b>red", "green"])
    figure = f"{results.metrics['test_metrics/pgd/map']:.3f}"
    assert str(results).startswith("mAP on 5 test images")
    assert figure in str(results) and figure in results._repr_html_()
    shown = np.array(results.show("pgd", 2))
    left, right = np.array_split(shown[20:], 2, axis=1)
    assert shown.shape[1] > 2 * shown.shape[0] and not np.array_equal(left, right)
    assert (left == (0x1F, 0xD1, 0x60)).all(axis=2).any()  # a box that is found
    for arguments, words in ((["fgsm"], "They have: pgd"), (["pgd", 3], "has 3 examples")):
        with pytest.raises(UserError, match=words):
            results.show(*arguments)


def test_every_form_of_an_image_gives_the_same_figures():
    expected = figures()
    assert expected["test_metrics/pgd/map"] < expected["test_metrics/map"]
    for convert in to_levels, lambda image: Image.fromarray(to_array(to_levels(image))):
        assert figures([(convert(image), target) for image, target in SAMPLES]) == expected


def test_classes_match_by_name_and_the_data_keeps_its_labels(tmp_path):
    root, annotations = write_pictures(tmp_path, range(1, 6))
    turned = CocoDetection(root, annotations, class_names=CLASSES[::-1])
    expected = figures(class_names=CLASSES)
    assert expected["test_metrics/map"] > 0.3
    assert figures(turned, class_names=CLASSES) == expected
    assert figures(torch.utils.data.Subset(turned, range(5)), class_names=CLASSES) == expected
    assert turned[0][1]["labels"].tolist() == [2, 1]


def test_attacks_work_under_inference_mode():
    expected, model, (image, target) = figures(), Tiny(), picture(1)
    (attacked,) = PGD["pgd"](model, [image], [target])
    with torch.inference_mode():
        assert figures([picture(number) for number in range(1, 6)], model=model) == expected
        assert torch.equal(PGD["pgd"](model, [image.clone()], [target])[0], attacked)
        made_inside = Tiny().float().double()
    with pytest.raises(UserError, match="inference_mode"):
        figures(model=made_inside)


@pytest.mark.parametrize(("scale", "shift", "words"), [(255, 0, "from 9"), (8, -4, "from -1")])
def test_an_image_in_another_range_is_refused(scale, shift, words):
    image, target = picture(1)
    with pytest.raises(UserError, match=f"{words}.* run from 0 to 1"):
        figures([picture(2), (image * scale + shift, target)])
    with pytest.raises(UserError, match=words):
        attacks.noise()(Tiny(), [image * scale + shift], [target])


def test_the_model_is_left_as_it_was(detector, dataset):
    model = detector.model.to(memory_format=torch.contiguous_format).train()
    before, state = copy.deepcopy(model), torch.get_rng_state()
    mart.evaluate(model, dataset, {"fgsm": attacks.fgsm()})
    torch.testing.assert_close(
        model.state_dict(), before.state_dict(), rtol=0, atol=0, check_stride=True
    )
    assert all(part.training for part in model.modules())
    for weight, earlier in zip(model.parameters(), before.parameters(), strict=True):
        assert weight.grad is None and weight.requires_grad == earlier.requires_grad
    assert torch.equal(torch.get_rng_state(), state)


def test_the_position_or_a_string_seeds_an_image(tmp_path):
    image, target = picture(1)
    nameless = without(target, "image_id")
    named = [{**nameless, "image_id": name} for name in ("a.png", "b.png")]
    for targets in [nameless] * 2, named:
        assert not torch.equal(*attacks.noise()(Tiny(), [image] * 2, targets))
    figures([(image, each) for each in named], output_dir=tmp_path)
    predictions = json.loads((tmp_path / "test_prediction.json").read_text())
    assert {each["image_id"] for each in predictions} == {"a.png", "b.png"}


def test_a_detector_without_losses_is_refused_with_what_works():
    class WithoutLosses(Tiny):
        def forward(self, images):
            return super().forward(images)

    with pytest.raises(UserError, match=r"gives losses.*objective=erode"):
        figures(model=WithoutLosses())
    found = figures(chosen={"pgd": attacks.pgd(objective="erode")}, model=WithoutLosses())
    assert found["test_metrics/pgd/map"] < found["test_metrics/map"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data": []}, "not empty"),
        ({"data": [picture(1)] * 2}, "both have the image_id 1"),
        ({"data": [(picture(1)[0], {"boxes": [[1, 1, 2, 2]], "labels": [0]})]}, "start at 1"),
        ({"data": [(picture(1)[0], {"boxes": [[9, 9, 2, 2]], "labels": [1]})]}, "xywh"),
        ({"chosen": attacks.pgd()}, "give each attack a name"),
        ({"chosen": {"pgd": attacks.pgd}}, "Call its builder"),
        ({"chosen": {"../up": attacks.pgd()}}, "can't name an attack"),
        ({"chosen": {"all": attacks.universal_patch()}}, "no picture yet"),
        ({"precision": 8}, "precision=8"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"device": "abacus"}, "device=abacus"),
        ({"device": "cuda:99"}, "can't be used with torch"),
        ({"defense": "jpeg"}, "no transform"),
    ],
)
def test_a_slip_is_named(arguments, words):
    with pytest.raises(UserError, match=words):
        figures(**arguments)


def test_a_broken_baseline_is_named():
    swapped = [(image, {**target, "labels": 3 - target["labels"]}) for image, target in SAMPLES]
    with pytest.warns(MartWarning, match="another size.*untrained.*check the class order"):
        assert len(mart.evaluate(Tiny(), swapped).warnings) == 1
    assert not mart.evaluate(Tiny(), SAMPLES).warnings


def test_pictures_without_labels_are_scored_against_the_clean_detections(tmp_path):
    root, _ = write_pictures(tmp_path / "pictures", range(1, 6))
    data = CocoDetection(root, unlabelled=True, limit=4)
    results = mart.evaluate(Tiny(), data, PGD, class_names=CLASSES, output_dir=tmp_path / "run")
    assert results.metrics["test_metrics/pgd/map"] < results.metrics["test_metrics/map"] == 1
    words = "a sample of 4 of 5 test images without labels, against the clean detections"
    assert words in str(results) and words in (tmp_path / "run" / "report.html").read_text()


def test_data_without_boxes_says_so(tmp_path):
    with pytest.warns(MartWarning, match="unlabelled=true"):
        figures([(picture(1)[0], {"boxes": [], "labels": []})], output_dir=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "no mAP is defined" in page and "No attack was run" not in page


def test_an_edited_objective_is_redone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def recalled(sign):
        (tmp_path / "edited.py").write_text(
            f"def helper(logits):\n    return {sign} * logits.sum()\n"
            "def objective(detector, image, target):\n"
            "    return helper(detector.candidates([image])[0].logits)\n"
        )
        sys.modules.pop("edited", None)
        importlib.invalidate_caches()
        own = attacks.pgd(steps=1, objective=importlib.import_module("edited").objective)
        results = mart.evaluate(Tiny(), SAMPLES, {"own": own}, output_dir=tmp_path / "run")
        return results.content["recalled_outcomes"]

    assert [recalled(1), recalled(1), recalled(-1)] == [0, 10, 5]


def test_a_dropped_picture_leaves_the_rest_of_the_journal(tmp_path):
    def test_on(numbers, folder):
        data = CocoDetection(*write_pictures(tmp_path / "pictures", numbers))
        return mart.evaluate(Tiny(), data, PGD, output_dir=tmp_path / folder)

    def files(folder):
        paths = (tmp_path / folder / "attacks").rglob("*.*")
        return {path.relative_to(tmp_path / folder): path.read_bytes() for path in paths}

    worst = test_on(range(1, 8), "used")._examples["pgd"][0].file_name
    rest = [number for number in range(1, 8) if f"{number}.png" != worst]
    resumed, fresh = test_on(rest, "used"), test_on(rest, "fresh")
    assert resumed.content["recalled_outcomes"] == 2 * 6
    assert resumed.metrics == fresh.metrics
    assert files("used") == files("fresh")


def test_a_changed_truth_is_redone(tmp_path):
    figures(output_dir=tmp_path)
    moved = [(SAMPLES[0][0], {**SAMPLES[0][1], "boxes": SAMPLES[0][1]["boxes"] + 1}), *SAMPLES[1:]]
    assert mart.evaluate(Tiny(), moved, PGD, output_dir=tmp_path).content["recalled_outcomes"] == 8


def test_a_live_runs_folder_is_refused_and_a_dead_ones_lock_is_not(evaluate, tmp_path, capsys):
    figures(output_dir=tmp_path / "run")
    journal = sorted(tmp_path.glob("run/journal/*/*/*"))
    with locked_folder(tmp_path / "run"):
        with pytest.raises(UserError, match="Another run is working"):
            figures(output_dir=tmp_path / "run", seed=1)
        assert "Another run is working" in refusal(capsys, tmp_path / "run", *evaluate)
    assert sorted(tmp_path.glob("run/journal/*/*/*")) == journal
    (tmp_path / "run" / ".mart-lock").touch()
    assert figures(output_dir=tmp_path / "run") == figures()


def test_a_run_of_the_command_is_not_overwritten(trained):
    with pytest.raises(UserError, match="holds a run of the command line"):
        figures(output_dir=trained)


def test_the_engine_keeps_few_tensors():
    """Each small tensor that lives long can pin an image's worth of the heap."""
    metric = mart.metrics.MeanAveragePrecision
    board = Scoreboard("test", [], metric)
    evaluator = Evaluator(Tiny(), {}, board, device=torch.device("cpu"))
    for number in range(100):
        image, target = picture(number)
        evaluator.process(([image], [target]))
    assert len(board.metrics["clean"].detection_boxes) <= 7


@pytest.mark.parametrize(
    "path", sorted(CHECKOUT.glob("configs/attack/*.yaml")), ids=lambda p: p.stem
)
def test_each_attack_has_a_builder_with_the_same_defaults(path):
    settings = without(yaml.safe_load(path.read_text())[path.stem], "save_images")
    needed = {key: "RUN" for key, value in settings.items() if value == "???"}
    both = {
        "config": create("attack", settings | needed),
        "builder": getattr(attacks, path.stem)(**needed),
    }
    assert len({*fingerprints(both, use=lambda: None)[0].values()}) == 1


def test_a_tensor_with_an_odd_stride_has_the_plain_ones_fingerprint():
    for odd in (torch.from_numpy(np.zeros(0, int)), torch.arange(6).reshape(1, 6)[:, 2]):
        plain = torch.tensor(odd.tolist(), dtype=torch.int64)
        assert len({*fingerprints({"odd": odd, "plain": plain}, lambda: None)[0].values()}) == 1


def test_a_cascade_in_yaml_honours_labels_and_restarts():
    settings = yaml.safe_load("""
        _target_: mart.attacks.Cascade
        members:
          - {_target_: mart.attacks.noise, eps: 2}
          - {_target_: mart.attacks.pgd, eps: 2, steps: 2, restarts: 3, labels: detections}
    """)
    cascade, (image, target) = create("attack.mine", settings), picture(1)
    result = cascade.run(Tiny(), image, target)
    assert result.checks["gradients"] == cascade.needs.gradients == 6
    wrong = {**target, "labels": 3 - target["labels"]}
    assert torch.equal(cascade.run(Tiny(), image, wrong).image, result.image)


def test_only_our_keys_are_made_paths():
    own = {"_target_": "mine.Attack", "weights": [1, 2], "file": "x", "root": 2}
    ours = {"_target_": "mart.attacks.universal_patch", "file": "x", "objective": own}
    pinned = pin_paths(OmegaConf.create({"weights": "w", "attack": {"a": own, "b": ours}}))
    assert pinned["attack"]["a"] == pinned["attack"]["b"]["objective"] == own
    assert pinned["weights"].endswith("/cwd/w") and pinned["attack"]["b"]["file"].endswith("/cwd/x")
