"""Muon's steps, and when a run takes it in place of the model's own optimizer."""

import copy
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from mart.__main__ import main
from mart.assembly.model_settings import settled_model
from mart.assembly.models import shipped_model
from mart.models import LitModular, Optimization
from mart.models.muon import orthogonalized
from mart.storage.checkpoints import Checkpoint
from tests.helpers import checkpoint_of, finish, refusal, results_of, run, start
from tests.tiny import Tiny, write_pictures

RATE = 1e-3


@given(st.integers(1, 40), st.integers(1, 90), st.sampled_from([1e-8, 1.0, 1e6]), st.integers(0, 9))
def test_orthogonalizing_is_the_published_polynomial_of_the_singular_values(
    rows, columns, size, seed
):
    matrix = size * torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert torch.allclose(orthogonalized(matrix).double(), left * values @ right, atol=5e-3)


def test_a_gradient_of_zero_or_of_low_rank_gives_a_bounded_step():
    assert not orthogonalized(torch.zeros(16, 30)).any()
    torch.manual_seed(0)
    low_rank = torch.randn(512, 2) @ torch.randn(2, 2000)
    values = torch.linalg.svdvals(orthogonalized(low_rank))
    assert 0.6 < values[1] <= values[0] < 1.3
    assert values[2] < 0.01


class TF32(TorchFunctionMode):
    """Leaves ten bits of each float32 factor of a product, as a GPU does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "addmm") and args[0].dtype == torch.float32:
            rounded = [(each.view(torch.int32) + 0x1000) & ~0x1FFF for each in args[-2:]]
            args = (*args[:-2], *(each.view(torch.float32) for each in rounded))
        return function(*args, **(kwargs or {}))


def test_the_step_stays_bounded_where_the_user_allows_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    torch.manual_seed(0)
    gradient = torch.randn(16, 1) @ torch.randn(1, 27) + 0.003 * torch.randn(16, 27)
    with TF32():
        step = orthogonalized(gradient)
    assert torch.linalg.matrix_norm(step, 2) < 1.3


def one_step(network, name):
    """Give each weight's change after a step on the same random gradients."""
    network = copy.deepcopy(network)
    before = copy.deepcopy(network.state_dict())
    torch.manual_seed(1)
    for weight in network.parameters():
        weight.grad = torch.randn_like(weight)
    Optimization(name=name, lr=RATE, weight_decay=0)(network).step()
    return {key: value - before[key] for key, value in network.state_dict().items()}


def test_each_layer_learns_in_proportion_to_its_weights_and_the_first_one_faster():
    channels = (3, 32), (32, 32), (32, 32), (32, 32), (32, 4)
    network = nn.Sequential(*(nn.Conv2d(*each, 3) for each in channels))
    for layer, size in zip(network, (0.05, 0.05, 0.25, 0, 0.05), strict=True):
        nn.init.constant_(layer.weight, size)
    changes, adams = one_step(network, "muon"), one_step(network, "adamw")
    sizes = [changes[f"{index}.weight"].square().mean().sqrt().item() for index in range(4)]
    # The polynomial leaves the singular values between 0.7 and 1.2.
    assert sizes == pytest.approx([0.2 * RATE * gain for gain in (5, 1, 5, 0.2)], rel=0.2)
    for key in ("4.weight", "0.bias", "4.bias"):
        assert torch.equal(changes[key], adams[key])


@pytest.fixture(scope="module")
def brief(demo):
    return *demo, "test=false", "trainer.max_steps=1", "logger=[]"


def optimizer_of(results):
    settings = results["weights"]["recipe"][-1]["settings"]
    return settings["model.optimizer.name"], settings["model.optimizer.lr"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("train_attack=fgsm weights=TRAINED", ("muon", 1e-3)),
        ("train_attack=fgsm weights=TRAINED model.hardening_lr=0.002", ("muon", 2e-3)),
        ("train_attack=fgsm weights=TRAINED model.hardening_lr=null", ("adamw", 1e-3)),
        ("train_attack=fgsm weights=TRAINED model.optimizer.lr=0.001", ("adamw", 1e-3)),
        ("train_attack=fgsm", ("adamw", 1e-3)),
        ("weights=TRAINED", ("adamw", 1e-3)),
    ],
)
def test_trained_weights_take_muon_against_an_attack_also_after_a_resume(
    brief, trained, tmp_path, overrides, expected
):
    chosen = overrides.replace("TRAINED", str(trained)).split()
    assert optimizer_of(run(tmp_path / "a", *brief, *chosen)) == expected
    longer = run(tmp_path / "b", f"resume={tmp_path / 'a'}", "trainer.max_steps=2")
    assert optimizer_of(longer) == expected


@pytest.mark.slow
def test_an_optimizer_in_the_users_yaml_stays(brief, trained, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "own.yaml").write_text(
        "# @package _global_\ndefaults: [demo, _self_]\nmodel: {optimizer: {lr: 0.0004}}\n"
    )
    own = "experiment=own", *brief[1:], "train_attack=fgsm", f"--config-dir={tmp_path}"
    results = run(tmp_path / "a", *own, f"weights={trained}/checkpoints/last.ckpt")
    assert optimizer_of(results) == ("adamw", 4e-4)
    # In another experiment, that rate only came with the weights.
    again = run(tmp_path / "b", *brief, "train_attack=fgsm", f"weights={tmp_path / 'a'}")
    assert optimizer_of(again) == ("muon", 1e-3)


def test_a_rate_that_would_have_no_effect_is_refused(brief, tmp_path, capsys):
    message = refusal(capsys, tmp_path, *brief, "model.hardening_lr=0.002")
    assert "model.hardening_lr=0.002 would have no effect" in message


class WithIdleWeights(Tiny):
    """Has a layer that is wide enough for Muon, and one that never gets a gradient."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.stem, self.idle = nn.Conv2d(3, 16, 1).double(), nn.Linear(16, 16).double()

    def candidates(self, images):
        return super().candidates([each + self.stem(each.double())[:3] / 10 for each in images])


@pytest.fixture
def tiny(tmp_path):
    root, annotations = write_pictures(tmp_path / "data", range(4))
    return (
        *("experiment=custom", "model=python", f"model.factory={__name__}.WithIdleWeights"),
        *(
            f"datamodule.train_dataset.root={root}",
            f"datamodule.train_dataset.annFile={annotations}",
        ),
        *("train_attack=fgsm", "test=false", "logger=[]", "trainer.max_steps=4", "resume=auto"),
    )


def kill_after_two_steps(folder, *command):
    step = LitModular.training_step

    def killed(self, batch, index):
        if self.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(self, batch, index)

    with mock.patch.object(LitModular, "training_step", killed):
        assert main([*command, f"hydra.run.dir={folder}"]) == 143
    assert checkpoint_of(folder)["global_step"] == 2


def assert_goes_on_exactly(folder, *command):
    expected = run(folder / "whole", *command)
    kill_after_two_steps(folder / "killed", *command)
    resumed = run(folder / "killed", *command)
    for key in "sha256", "recipe":
        assert resumed["weights"][key] == expected["weights"][key]
    assert optimizer_of(expected)[0] == "muon"


@pytest.mark.slow
def test_a_killed_training_with_muon_goes_on_exactly(brief, trained, tmp_path):
    further = f"weights={trained}", "train_attack=fgsm", "trainer.max_steps=4", "resume=auto"
    assert_goes_on_exactly(tmp_path, *brief, *further)


@pytest.mark.slow
def test_a_weight_without_a_gradient_costs_the_others_no_moments(tiny, tmp_path):
    assert_goes_on_exactly(tmp_path, *tiny)


@pytest.mark.slow
def test_a_checkpoint_without_a_recipe_goes_on_with_its_own_optimizer(tiny, tmp_path):
    folder = tmp_path / "run"
    kill_after_two_steps(folder, *tiny, "model.hardening_lr=null")
    as_at_first = {key: each for key, each in checkpoint_of(folder).items() if key != "recipe"}
    torch.save(as_at_first, folder / "checkpoints" / "last.ckpt")
    assert optimizer_of(run(folder, *tiny)) == ("adamw", 1e-4)


@pytest.mark.parametrize(
    ("configured", "overridden", "expected"),
    [(1, [], 5), (3, [], 5), (1, ["model.trainable_backbone_layers"], 1)],
)
def test_layers_that_an_earlier_run_froze_learn_too(configured, overridden, expected):
    """A run folder as `weights=` puts its own value, here 1, into the config."""
    key = "trainable_backbone_layers"
    model = shipped_model("small_faster_rcnn") | {key: configured}
    config = {"model": model, "fit": True, "train_attack": {"fgsm": {}}}
    start = Path("last.ckpt"), Checkpoint(state_dict={}, model_settings={key: 1})
    assert settled_model(config, start, overridden, resumes=False, most_objects=1)[key] == expected


@pytest.mark.slow
def test_two_ranks_train_with_muon(brief, trained, tmp_path):
    command = *brief, f"weights={trained}", "train_attack=fgsm", "trainer.max_steps=2"
    finish(start(*command, "trainer=ddp_sim", f"hydra.run.dir={tmp_path / 'run'}", cwd=tmp_path))
    results = results_of(tmp_path / "run")
    assert (results["ranks"], *optimizer_of(results)) == (2, "muon", 1e-3)
    moments = checkpoint_of(tmp_path / "run")["training_state"]["optimizer"]
    assert moments["model.backbone.body.conv1.weight"]["momentum"].any()
