"""Attacks that are fitted on training data, and the threshold, from Python and from the command."""

import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import mart
from mart import attacks, detectors
from mart.attacks.methods.standard_patch.attack import StandardPatch
from mart.attacks.search.best_iterate import as_truth
from mart.data import CocoDetection
from mart.errors import MartWarning, UserError
from mart.evaluation.store.fit_files import CheckpointFolder
from mart.evaluation.store.journal import Journal
from tests.helpers import files_in, finish, pixels, refusal, results_of, run, start
from tests.tiny import CLASSES, Tiny, picture, write_pictures

pytestmark = pytest.mark.filterwarnings("ignore::mart.errors.MartWarning")

TEST, TRAIN = [1, 2, 3], [11, 12, 13, 14, 15]
PATCH = (
    "attack=standard_patch",
    "attack.standard_patch.classes=[red]",
    "attack.standard_patch.size=0.5",
    "attack.standard_patch.max_gradients=8",
)
NAME = "standard_patch"


def samples(numbers):
    return [picture(number) for number in numbers]


def patch(**settings):
    return attacks.standard_patch(
        **{"classes": ["red"], "size": 0.5, "max_gradients": 8} | settings
    )


def call(folder=None, attack=None, *, model=None, data=None, **options):
    options = {"fit_data": samples(TRAIN), "class_names": CLASSES, "resamples": 0} | options
    chosen = {NAME: attack or patch()}
    data = data or samples(TEST)
    return mart.evaluate(model or Tiny(), data, chosen, output_dir=folder, **options)


def picture_in(folder, name=NAME):
    return pixels(folder / "attacks" / name / "picture.png").tolist()


def keys_of(split, root, annotations):
    key = f"datamodule.{split}_dataset"
    return f"{key}.root={root}", f"{key}.annFile={annotations}"


@pytest.fixture
def train(tmp_path):
    return write_pictures(tmp_path / "train", TRAIN)


@pytest.fixture
def val(tmp_path):
    return write_pictures(tmp_path / "val", TEST)


@pytest.fixture
def without_training_data(val):
    model = "model=python", "model.factory=tests.tiny.Tiny", "model.class_names=[red,green]"
    quick = "logger=[]", "callbacks=[]", "bootstrap.resamples=0"
    return "experiment=custom", *model, "fit=false", *keys_of("test", *val), *quick


@pytest.fixture
def command(without_training_data, train):
    return *without_training_data, *keys_of("train", *train)


class Killed(BaseException):
    pass


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of a method, and end the run at the call `fatal`."""

    def watch(owner, name, fatal=None):
        method, seen = getattr(owner, name), []

        def watched(*arguments, **keywords):
            seen.append(arguments)
            if len(seen) == fatal:
                raise Killed
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
        return seen

    return watch


@pytest.mark.slow
def test_the_example_of_a_sticker_gives_the_commands_figures(trained, evaluate, scenes, tmp_path):
    splits = {}
    for name in ("train", "dev"):
        root = scenes / "carla_over_obj_det" / name
        splits[name] = CocoDetection(root, root / "kwcoco_annotations.json", modalities=["rgb"])
    model, val, train = mart.load_detector(trained), splits["dev"], splits["train"]

    patch = mart.attacks.standard_patch(classes=["vehicle"], size=0.2, max_gradients=4)
    results = mart.evaluate(
        model, val, {"sticker": patch}, fit_data=train, threshold=0.35, output_dir="run"
    )
    assert results.metrics["test_metrics/sticker/lost_rate"] is not None
    assert results.metrics["test_metrics/sticker/grey/lost_rate"] is not None

    own = "attack.standard_patch.classes=[vehicle]", "attack.standard_patch.max_gradients=4"
    command = run(tmp_path / "command", *evaluate, "attack=standard_patch", *own, "threshold=0.35")
    figures = {key.replace(NAME, "sticker"): value for key, value in command["metrics"].items()}
    assert results.metrics == {key: figures[key] for key in figures if key.startswith("test")}
    assert picture_in(tmp_path / "cwd/run", "sticker") == picture_in(tmp_path / "command")
    assert results.content["threshold"] == command["threshold"] == 0.35
    assert results.content["data"]["train"] == command["data"]["train"]


@pytest.mark.parametrize("name", ["universal_patch", "universal_perturbation"])
def test_a_universal_attack_gets_the_commands_picture(name, command, tmp_path):
    figures = run(tmp_path / "command", *command, f"attack={name}", f"attack.{name}.steps=4")
    results = call(tmp_path / "call", getattr(attacks, name)(steps=4))
    assert picture_in(tmp_path / "call") == picture_in(tmp_path / "command", name)
    assert results.metrics[f"test_metrics/{NAME}/map"] == pytest.approx(
        figures["metrics"][f"test_metrics/{name}/map"]
    )


def test_the_views_and_controls_make_three_rows_and_few_files(tmp_path):
    results = call(tmp_path / "run")
    rows = results.content["attacks"]
    assert list(rows) == [NAME, f"{NAME}/grey", f"{NAME}/random"]
    assert [row["family"] for row in rows.values()] == list(rows)
    assert [row["threat"]["patch"]["gradients"] for row in rows.values()] == [8, 0, 0]
    assert not [key for key in results.metrics if "view" in key or "relative_map" in key]
    assert results.content["data"]["train"]["images"] == len(TRAIN)
    assert not results.intervals
    saved = {path.parent for path in (tmp_path / "run/attacks").glob("**/images/*.png")}
    assert saved == {tmp_path / "run/attacks" / row / "view1/images" for row in rows}
    assert results.show(NAME).width


class OtherOrder(list):
    """Its label 1 is the detector's label 2."""

    class_names = CLASSES[::-1]

    def __init__(self, numbers):
        swapped = [(image, {**own, "labels": 3 - own["labels"]}) for image, own in samples(numbers)]
        super().__init__(swapped)


@pytest.mark.slow
def test_each_form_of_fit_data_gives_the_same_patch(train, tmp_path):
    forms = {
        "list": samples(TRAIN),
        "generator": (each for each in samples(TRAIN)),
        "files": CocoDetection(*train),
        "subset": Subset(samples([30, *TRAIN]), range(1, 6)),
        "loader": DataLoader(
            CocoDetection(*train), collate_fn=lambda b: tuple(zip(*b, strict=True))
        ),
        "other order": OtherOrder(TRAIN),
    }
    for name, fit_data in forms.items():
        call(tmp_path / name, fit_data=fit_data, data=samples([1]))
        assert picture_in(tmp_path / name) == picture_in(tmp_path / "list"), name


def test_a_detector_without_names_takes_those_of_the_test_data_for_both(val, tmp_path):
    call(tmp_path / "named")
    call(tmp_path / "not", data=CocoDetection(*val), fit_data=OtherOrder(TRAIN), class_names=None)
    assert picture_in(tmp_path / "not") == picture_in(tmp_path / "named")


def only_green(numbers):
    return [
        (image, {"boxes": own["boxes"][1:], "labels": own["labels"][1:]})
        for image, own in samples(numbers)
    ]


def as_bytes(numbers):
    """The same pictures in another form, under no id."""
    return [
        ((image * 255).round().byte(), {**own, "image_id": None}) for image, own in samples(numbers)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": patch(classes=["blue"])}, "no class 'blue'.*red, green"),
        ({"attack": patch(size=0.1)}, "size=0.1.*1.1 px"),
        ({"data": only_green(TEST)}, "no object.*the test data"),
        ({"fit_data": only_green(TRAIN)}, "no object.*the training data"),
        ({"fit_data": None}, "fit_data="),
        ({"fit_data": []}, "fit_data"),
        ({"fit_data": [picture(11), (torch.ones(3, 8, 8) * 9, {})]}, r"^fit_data\[1\]"),
        ({"fit_data": as_bytes(TEST)}, r"also in data \(3\).*nothing is left"),
        ({"fit_data": samples(TEST), "attack": attacks.universal_patch()}, "nothing is left"),
        ({"threshold": 35}, "threshold=35 .*threshold=0.35"),
        ({"threshold": float("nan")}, "threshold=nan"),
        ({"threshold": "0.3"}, "threshold='0.3'"),
        ({"resamples": -1}, "^resamples=-1"),
    ],
)
def test_the_call_names_bad_input_before_it_makes_the_folder(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        call(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_command_names_bad_input_and_leaves_the_results(
    command, without_training_data, val, capsys, tmp_path
):
    folder = tmp_path / "run"
    run(folder, *command)
    before = files_in(folder)
    mistakes = {
        "threshold=0.35": (*command, "threshold=35"),
        "no class 'blue'": (*command, *PATCH, "attack.standard_patch.classes=[blue]"),
        "1.1 px": (*command, *PATCH, "attack.standard_patch.size=[0.5,0.1]"),
        "fitted on the train split": (*without_training_data, *PATCH),
        "nothing is left to fit": (*without_training_data, *keys_of("train", *val), *PATCH),
        "val_attack.standard_patch is only fitted": (
            *command,
            "fit=true",
            "+val_attack.standard_patch._target_=mart.attacks.standard_patch",
        ),
    }
    for message, overrides in mistakes.items():
        assert message in refusal(capsys, folder, *overrides, "resume=auto")
        assert files_in(folder) == before


@pytest.mark.slow
def test_test_pictures_are_left_out_of_the_fit(without_training_data, tmp_path):
    call(tmp_path / "apart")
    mixed = write_pictures(tmp_path / "mixed", [2, *TRAIN])
    for name, fit_data in {"list": samples([2, *TRAIN]), "files": CocoDetection(*mixed)}.items():
        with pytest.warns(MartWarning, match="leaves out 1 of its 6 pictures"):
            described = call(tmp_path / name, fit_data=fit_data).content["data"]["train"]
        assert (described["images"], described["boxes"]) == (5, 10)
        assert picture_in(tmp_path / name) == picture_in(tmp_path / "apart")
    results = run(tmp_path / "command", *without_training_data, *keys_of("train", *mixed), *PATCH)
    assert "fit leaves out 1 of its 6 pictures" in " ".join(results["warnings"])
    assert picture_in(tmp_path / "command") == picture_in(tmp_path / "apart")


@pytest.mark.slow
def test_a_kill_loses_neither_the_fits_steps_nor_the_finished_fit(calls, tmp_path):
    whole, folder = call(tmp_path / "whole"), tmp_path / "run"
    steps = calls(CheckpointFolder, "write")
    call()
    all_steps = len(steps)

    steps = calls(CheckpointFolder, "write", fatal=2)
    with pytest.raises(Killed):
        call(folder)
    calls(Journal, "record", fatal=9)
    with pytest.raises(Killed):
        call(folder)
    assert len(steps) == all_steps + 1  # only the step that was cut short is taken again

    fits = calls(StandardPatch, "fit_on")
    resumed = call(folder)
    assert not fits
    assert resumed.content["recalled_outcomes"] == 8
    assert resumed.metrics == whole.metrics
    assert resumed.content["attacks"] == whole.content["attacks"]
    assert files_in(folder / "attacks") == files_in(tmp_path / "whole/attacks")
    assert not list(folder.glob("journal/**/rounds"))


@pytest.mark.slow
def test_only_what_changes_the_patch_fits_it_again(calls, train, tmp_path):
    folder = tmp_path / "run"
    call(folder, fit_data=CocoDetection(*train))
    fits, scored = calls(StandardPatch, "fit_on"), calls(Journal, "record")

    def work(**options):
        fits.clear()
        scored.clear()
        call(folder, **{"fit_data": CocoDetection(*train)} | options)
        return len(fits), {name.rpartition("/")[0] for _, name, *_ in scored}

    printed = (folder / "attacks" / NAME / "print.pdf").read_bytes()
    assert work(attack=patch(width_cm=7)) == (0, set())
    assert (folder / "attacks" / NAME / "print.pdf").read_bytes() != printed
    assert work(threshold=0.3) == (1, {NAME})
    assert work() == (0, set())
    shutil.copy(train[0] / "12.png", train[0] / "11.png")  # under the same annotations
    assert work() == (1, {NAME})


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["killed after a new fit", "damaged state"])
def test_a_second_fit_gets_no_figures_of_the_first(mishap, calls, monkeypatch, tmp_path):
    call(tmp_path, data=samples([1]))
    fit_on = StandardPatch.fit_on

    def with_other_rounding(attack, context):
        fit_on(attack, context)
        attack.picture = attack.picture ^ 1

    monkeypatch.setattr(StandardPatch, "fit_on", with_other_rounding)
    if mishap == "damaged state":
        next(tmp_path.glob(f"journal/{NAME}/*/state.npz")).write_bytes(b"")
    else:
        calls(Journal, "record", fatal=2)
        with pytest.raises(Killed):
            call(tmp_path, data=samples([1]), recall=False)
    recalled = call(tmp_path, data=samples([1])).content["recalled"]
    assert f"{NAME}/grey/view1" in recalled
    assert not [name for name in recalled if name.startswith(f"{NAME}/view")]


def test_a_patch_is_set_aside_even_if_its_journal_was_deleted(tmp_path):
    call(tmp_path, data=samples([1]))
    before = files_in(tmp_path / "attacks")
    shutil.rmtree(tmp_path / "journal")
    call(tmp_path, patch(size=0.6), data=samples([1]))
    assert files_in(tmp_path / "earlier/1/attacks") == before


def test_another_threshold_recalls_the_attacks_that_dont_depend_on_it(tmp_path):
    call(tmp_path, attacks.pgd(steps=2))
    again = call(tmp_path, attacks.pgd(steps=2), threshold=0.9)
    assert again.content["recalled"] == {"clean": 3, NAME: 3}
    assert again.metrics == call(None, attacks.pgd(steps=2), threshold=0.9).metrics
    assert "train" not in again.content["data"]


def test_the_truth_of_unlabelled_pictures_follows_the_threshold(val, tmp_path):
    found = Tiny()([image for image, _ in samples(TEST)]).detections
    scores = torch.cat([each["scores"] for each in found])
    counts = []
    for threshold in (0.5, scores.topk(3).values.mean().item()):
        data = CocoDetection(val[0], unlabelled=True)
        results = call(tmp_path / "run", attacks.pgd(steps=2), data=data, threshold=threshold)
        truth = json.loads((tmp_path / "run/attacks" / NAME / "annotations.json").read_text())
        counts.append(len(truth["annotations"]))
        assert counts[-1] == (scores >= threshold).sum()
        assert NAME not in results.content["recalled"]
    assert counts[0] > counts[1]


def test_unlabelled_pictures_are_fitted_on_by_their_detections(train, tmp_path):
    images = [image for image, _ in samples(TRAIN)]
    truths = [as_truth(each, 0.35) for each in Tiny()(images).detections]
    call(tmp_path / "labelled", fit_data=list(zip(images, truths, strict=True)), threshold=0.35)
    unlabelled = CocoDetection(train[0], unlabelled=True)
    results = call(tmp_path / "not", fit_data=unlabelled, threshold=0.35)
    assert results.content["data"]["train"]["unlabelled"]
    assert picture_in(tmp_path / "not") == picture_in(tmp_path / "labelled")
    # Without objects it would have nowhere to go, and every gradient would be zero.
    on_objects = attacks.universal_patch(steps=3, placement="objects", size=0.5)
    assert not call(attack=on_objects, fit_data=unlabelled).content["false_figures"]


def test_a_patch_is_fitted_behind_a_defence_that_hides_the_gradient(tmp_path):
    call(tmp_path / "bare")
    results = call(tmp_path / "defended", defense=detectors.Jpeg(90))
    assert not results.content["false_figures"]
    assert picture_in(tmp_path / "defended") != picture_in(tmp_path / "bare")
    assert pixels(tmp_path / "defended/attacks" / NAME / "picture.png").std() > 10  # it left grey


def test_a_file_tests_the_patch_on_a_detector_without_gradients(tmp_path):
    def black_box(images):
        sent = json.dumps([image.tolist() for image in images])
        found = Tiny()(torch.tensor(json.loads(sent))).detections
        answer = json.dumps([{key: value.tolist() for key, value in own.items()} for own in found])
        return json.loads(answer)

    fitted = call(tmp_path / "fitted")
    with pytest.raises(UserError, match=r"this one has none.*file="):
        call(tmp_path / "refused", model=black_box)
    assert not (tmp_path / "refused").exists()
    from_file = patch(file=tmp_path / "fitted/attacks" / NAME / "picture.png")
    assert call(attack=from_file, model=black_box, fit_data=None).metrics == fitted.metrics


def test_a_list_of_sizes_runs_each(command, tmp_path):
    results = run(tmp_path / "run", *command, *PATCH, "attack.standard_patch.size=[0.4,0.6]")
    families = {name: row["family"] for name, row in results["attacks"].items()}
    assert families == {
        f"{NAME}_size{size}{control}": NAME + control
        for size in (0.4, 0.6)
        for control in ("", "/grey", "/random")
    }


def test_a_resumed_run_keeps_its_threshold_and_one_stored_without_has_the_default(
    command, tmp_path
):
    run(tmp_path / "first", *command, "threshold=0.35")
    resume = f"resume={tmp_path / 'first'}", "trust_code=true"
    assert run(tmp_path / "second", *resume)["threshold"] == 0.35
    config = tmp_path / "first/.hydra/config.yaml"
    config.write_text(config.read_text().replace("threshold: 0.35\n", ""))
    assert run(tmp_path / "third", *resume)["threshold"] == 0.5
    assert run(tmp_path / "fourth", *resume, "threshold=0.2")["threshold"] == 0.2


@pytest.mark.slow
def test_two_ranks_give_the_patch_and_the_figures_of_one(command, tmp_path):
    one = run(tmp_path / "one", *command, *PATCH)
    folder = tmp_path / "two"
    finish(start(*command, *PATCH, "trainer=ddp_sim", f"hydra.run.dir={folder}", cwd=tmp_path))
    two = results_of(folder)
    assert two["ranks"] == 2
    assert (two["metrics"], two["attacks"]) == (one["metrics"], one["attacks"])
    assert files_in(folder / "attacks") == files_in(tmp_path / "one/attacks")


@pytest.mark.slow
def test_a_refusal_in_the_fit_ends_all_ranks_with_its_message(command, tmp_path):
    nothing_found = "+datamodule.train_dataset.unlabelled=true", "threshold=1"
    two = "trainer=ddp_sim", f"hydra.run.dir={tmp_path / 'run'}"
    output = finish(start(*command, *PATCH, *nothing_found, *two, cwd=tmp_path), code=2)
    assert output.count("has no object to put the patch on") == 1
    assert "Traceback" not in output


@pytest.mark.slow
def test_training_and_validation_aim_at_the_threshold(trained, demo, calls, tmp_path):
    call(tmp_path / "fitted")
    file = tmp_path / "fitted/attacks" / NAME / "picture.png"
    aimed = calls(StandardPatch, "aimed")
    results = run(
        tmp_path / "run",
        *demo,
        f"weights={trained}",
        *("trainer.max_steps=1", "test=false", "threshold=0.35"),
        f"+val_attack.sticker={{_target_:mart.attacks.{NAME},classes:vehicle,file:'{file}'}}",
        "+train_attack.pgd={_target_:mart.attacks.pgd,objective:hide,steps:1}",
    )
    assert [aim.threshold for _, aim in aimed] == [0.35]
    assert "validation_metrics/sticker/map" in results["metrics"]
    assert results["weights"]["recipe"][-1]["settings"]["threshold"] == 0.35
