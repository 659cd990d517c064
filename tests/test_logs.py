"""Logs hold what their names say."""

import pytest
import yaml

from tests.helpers import run

SECRET = "a-long-secret-value"


@pytest.fixture(scope="module")
def profiled(demo, tmp_path_factory):
    """A run that trains and tests, in the home folder of somebody with a secret."""
    home = tmp_path_factory.mktemp("somebody")
    short = "trainer.max_steps=1", "datamodule.test_dataset.limit=1"
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("HOME", str(home))
        patches.setenv("MY_TOKEN", SECRET)
        tags = f"tags=[{SECRET},'odd\\${{']"
        run(home / "run", *demo, *short, "debug=profiler", "seed=7", tags)
    return home / "run"


@pytest.mark.slow
def test_each_profile_holds_its_own_stage(profiled):
    fit, test = ((profiled / f"{stage}-profile.txt").read_text() for stage in ("fit", "test"))
    assert "training_step" in fit
    assert "test_step" not in fit
    assert "test_step" in test
    assert "training_step" not in test


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
def test_hparams_hold_the_settings_and_nothing_private(logger, profiled):
    text = (profiled / logger / "version_0" / "hparams.yaml").read_text()
    settings = yaml.safe_load(text)
    assert (settings["seed"], settings["trainer"]["max_steps"]) == (7, 1)
    assert settings["paths"]["output_dir"] == "~/run"
    assert settings["tags"] == ["${oc.env:MY_TOKEN}", "odd$ {"]
    assert SECRET not in text
    assert profiled.parent.name not in text
