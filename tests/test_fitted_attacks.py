"""A fitted attack takes one class, which the engine fits, journals and resumes."""

from types import SimpleNamespace

import pytest
import torch

import mart
from mart import attacks
from mart.attacks import LinfBall
from mart.attacks.base import AttackStats
from mart.attacks.fitting import FittedAttack
from mart.attacks.probe.result import ProbeResult
from mart.errors import UserError
from mart.evaluation.fitting import CalibrationImages
from mart.evaluation.store.fit_files import CheckpointFolder
from mart.evaluation.store.journal import Journal
from mart.pixels import from_levels
from mart.report.checks import reasons_against
from mart.report.results import read_results
from tests.helpers import files_in, run
from tests.tiny import Tiny, picture

SAMPLES = [picture(number) for number in range(4)]


class TowardsTheMean(FittedAttack):
    """Moves each picture towards the mean colour of three training batches."""

    def __init__(self, eps=8):
        self.threat = LinfBall(eps / 255)
        self.colour = None

    @property
    def is_fitted(self):
        return self.colour is not None

    def fit_on(self, context):
        means = []
        with context.progress(3) as advance:
            for number, (images, _) in enumerate(context.training_batches(3)):
                saved = context.checkpoints.read(f"batch{number}")
                if saved is None:
                    saved = {"mean": self.mean_of(images[0])}
                    context.checkpoints.write(f"batch{number}", saved)
                means.append(saved["mean"])
                advance()
        self.colour = torch.stack(means).mean(dim=0)

    def mean_of(self, image):
        colours = from_levels(image) if image.dtype == torch.uint8 else image
        return colours.mean(dim=(1, 2), keepdim=True)

    def state_dict(self):
        return {"colour": self.colour}

    def load_state_dict(self, state):
        self.colour = state["colour"]

    def search(self, detector, scene, stats):
        yield from ()
        change = self.threat.project(self.colour - scene.colours, scene)
        return self.threat.quantize(change, scene)


class TowardsTheTestSet(TowardsTheMean):
    fits_on = "calibration"

    def fit_on(self, context):
        def mean_of(image, target):
            yield from ()
            return self.mean_of(image)

        self.colour = torch.stack(context.calibration_set.map(mean_of)).mean(dim=0)


class WithSwatch(TowardsTheTestSet):
    def artifacts(self):
        return {"swatch.txt": lambda: str(self.colour.flatten().tolist()).encode()}


class Killed(BaseException):
    pass


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of one of the engine's methods, and end the run at the call `fatal`."""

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


def test_the_command_fits_it_on_the_training_split_and_resumes_the_fit(evaluate, calls, tmp_path):
    own = (*evaluate, f"+attack.own._target_={__name__}.TowardsTheMean")
    whole = run(tmp_path / "whole", *own)
    assert whole["attacks"]["own"]["checks"]["max_linf_levels"] == 8
    assert "train" in whole["data"]

    written = calls(CheckpointFolder, "write", fatal=3)
    with pytest.raises(Killed):
        run(tmp_path / "cut", *own)
    resumed = run(tmp_path / "cut", f"resume={tmp_path / 'cut'}", "trust_code=true")
    assert [name for _, name, _ in written] == ["batch0", "batch1", "batch2", "batch2"]
    assert resumed["metrics"] == whole["metrics"]
    assert files_in(tmp_path / "cut/attacks/own") == files_in(tmp_path / "whole/attacks/own")


def test_evaluate_fits_it_once_and_resumes_from_its_state(calls, tmp_path):
    attack = TowardsTheTestSet()

    def evaluate(folder):
        return mart.evaluate(Tiny(), SAMPLES, {"own": attack}, output_dir=tmp_path / folder)

    whole = evaluate("whole")
    assert whole.content["attacks"]["own"]["checks"]["max_linf_levels"] == 8
    assert not attack.is_fitted  # the engine fits a copy

    calls(Journal, "record", fatal=4)
    with pytest.raises(Killed):
        evaluate("cut")
    means = calls(CalibrationImages, "map")
    resumed = evaluate("cut")
    assert len(means) == 1  # for the journal's key, and none for a fit
    assert resumed.metrics == whole.metrics
    assert files_in(tmp_path / "cut/attacks/own") == files_in(tmp_path / "whole/attacks/own")


def test_a_damaged_state_is_fitted_again(tmp_path):
    def evaluate():
        return mart.evaluate(Tiny(), SAMPLES, {"own": TowardsTheTestSet()}, output_dir=tmp_path)

    whole = evaluate()
    (state,) = tmp_path.glob("journal/own/*/state.npz")
    intact = state.read_bytes()
    state.write_bytes(intact[:100])
    assert evaluate().metrics == whole.metrics
    assert state.read_bytes() == intact


def test_other_images_give_it_another_journal(tmp_path):
    for samples in (SAMPLES, SAMPLES[:3]):
        results = mart.evaluate(Tiny(), samples, {"own": TowardsTheTestSet()}, output_dir=tmp_path)
    assert results.content["recalled"] == {"clean": 3}


def test_its_artifact_is_set_aside_with_its_results(tmp_path):
    swatch, notes = tmp_path / "attacks/own/swatch.txt", tmp_path / "attacks/own/notes.txt"
    mart.evaluate(Tiny(), SAMPLES, {"own": WithSwatch()}, output_dir=tmp_path)
    first = swatch.read_text()
    notes.write_text("mine")

    mart.evaluate(Tiny(), SAMPLES[:3], {"own": WithSwatch()}, output_dir=tmp_path)
    assert (tmp_path / "earlier/1/attacks/own/swatch.txt").read_text() == first
    assert swatch.read_text() != first

    mart.evaluate(Tiny(), SAMPLES, output_dir=tmp_path)
    assert list(swatch.parent.iterdir()) == [notes]


@pytest.mark.parametrize("is_used", [False, True])
def test_its_artifact_replaces_no_file_of_the_users(is_used, calls, tmp_path):
    if is_used:
        mart.evaluate(Tiny(), SAMPLES, {"own": attacks.noise()}, output_dir=tmp_path)
    swatch = tmp_path / "attacks/own/swatch.txt"
    swatch.parent.mkdir(parents=True, exist_ok=True)
    swatch.write_text("mine")
    fits = calls(WithSwatch, "fit_on")
    with pytest.raises(UserError, match=r"would replace .*swatch\.txt"):
        mart.evaluate(Tiny(), SAMPLES, {"own": WithSwatch()}, output_dir=tmp_path)
    assert swatch.read_text() == "mine"
    assert not fits


@pytest.mark.parametrize("builder", [attacks.universal_patch, attacks.universal_perturbation])
@pytest.mark.slow
def test_a_fit_on_dead_gradients_calls_its_figures_false(builder, calls, monkeypatch, tmp_path):
    count = AttackStats.count

    def with_a_dead_gradient(stats, value, *, dead):
        count(stats, value, dead=not stats.values)

    def reasons(attack, **options):
        mart.evaluate(Tiny(), SAMPLES, {"a": attack}, resamples=0, output_dir=tmp_path, **options)
        return reasons_against(read_results(tmp_path), "test_metrics/a/map")

    monkeypatch.setattr(AttackStats, "count", with_a_dead_gradient)
    fits, train = calls(attacks.UniversalAttack, "fit_on"), [picture(100), picture(101)]
    (reason,) = reasons(builder(steps=2), fit_data=train)
    assert "1 of the 2 gradients of its fit were zero or not finite" in reason
    assert reasons(builder(steps=2), fit_data=train) == [reason]
    assert len(fits) == 1

    fitted = builder(steps=2)
    fitted.fit(mart.as_detector(Tiny()), train)
    assert reasons(fitted) == [reason]


def test_a_fit_does_not_lower_the_memory_that_standard_asks_for():
    attack = attacks.standard()
    unfitted = attack.needs.image_copies
    attack.fit_on(
        SimpleNamespace(
            detector=Tiny(),
            probe_result=ProbeResult(random=False, gradient="absent"),
            calibration_set=SimpleNamespace(class_counts=[0, 1]),
            checkpoints=None,
        )
    )
    assert (attack.needs.gradients, attack.needs.image_copies) == (0, unfitted)


@pytest.mark.slow
def test_two_ranks_fit_as_one_does(evaluate, tmp_path):
    chosen = (
        *("attack=[standard,universal_patch]", "attack.universal_patch.steps=2"),
        *("attack.standard.eps=1", "attack.standard.max_gradients=11"),
    )
    alone = run(tmp_path / "alone", *evaluate, *chosen)
    spread = run(tmp_path / "spread", *evaluate, *chosen, "trainer=ddp_sim")
    assert spread["ranks"] == 2
    assert spread["metrics"] == pytest.approx(alone["metrics"], abs=1e-6, nan_ok=True)
    patch = "attacks/universal_patch/picture.png"
    assert (tmp_path / "spread" / patch).read_bytes() == (tmp_path / "alone" / patch).read_bytes()
