"""A fitted attack takes one class, which the engine fits, journals and resumes."""

import pytest
import torch

import mart
from mart.attacks import LinfBall
from mart.attacks.fitting import FittedAttack
from mart.evaluation.fitting import CalibrationImages
from mart.evaluation.store.fit_files import CheckpointFolder
from mart.evaluation.store.journal import Journal
from mart.pixels import from_levels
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
    resumed = run(tmp_path / "cut", f"resume={tmp_path / 'cut'}")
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
