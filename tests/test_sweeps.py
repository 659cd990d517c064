"""Sweeps as people type them."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from mart.__main__ import main
from mart.report.__main__ import main as report
from tests.helpers import results_of, run

SHORT = "trainer.max_steps=1", "model.training_metrics=false", "datamodule.test_dataset.limit=1"
OWN_ATTACK = "mine:\n  _target_: mart.attacks.pgd\n  steps: 1\n"


def sweep(folder, *overrides):
    """Give the results of each job."""
    assert main(["-m", *map(str, overrides), f"hydra.sweep.dir={folder}"]) == 0
    return [results_of(path.parent) for path in sorted(folder.glob("*/results.json"))]


def refused_sweep(capsys, folder, *overrides):
    capsys.readouterr()
    assert main(["-m", *map(str, overrides), f"hydra.sweep.dir={folder}"]) == 2
    assert not folder.exists()
    return capsys.readouterr().err


def words_of(command):
    return shlex.split(command)[3:]


def trained_eps(results):
    return results["weights"]["recipe"][-1]["settings"].get("train_attack.fgsm.eps")


def edit_config(run_folder, **settings):
    file = run_folder / ".hydra" / "config.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | settings, sort_keys=False))


@pytest.fixture
def launched(monkeypatch):
    """The jobs that commands start, which here do no work."""
    jobs = []
    monkeypatch.setattr("mart.cli.application.launch", jobs.append)
    return jobs


@pytest.fixture(scope="module")
def recipes(demo, tmp_path_factory):
    """A sweep of an ordinary training and two adversarial ones."""
    folder = tmp_path_factory.mktemp("recipes")
    swept = "train_attack=null,fgsm", "train_attack.fgsm.eps=2,4"
    sweep(folder, *demo, *SHORT, "seed=3", *swept)
    return folder


@pytest.mark.slow
def test_a_job_without_the_attack_runs_once_and_its_command_repeats_it(recipes, tmp_path):
    jobs = [results_of(path.parent) for path in sorted(recipes.glob("*/results.json"))]
    assert [trained_eps(job) for job in jobs] == [None, 2, 4]
    again = run(tmp_path, *words_of(jobs[0]["command"]))
    assert again["weights"]["sha256"] == jobs[0]["weights"]["sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ("defense=none,jpeg defense.jpeg.quality=50", "quality", [{}, {"jpeg": 50}]),
        (
            "attack=pgd,standard attack.pgd.eps=2 attack.standard.eps=3",
            "eps",
            [{"pgd": 2}, {"standard": 3}],
        ),
        (
            "attack=null,pgd ++attack.pgd.eps=2 +attack.new._target_=mart.attacks.pgd "
            "+attack.new.eps=3",
            "eps",
            [{"new": 3}, {"pgd": 2, "new": 3}],
        ),
        (
            "train_attack=fgsm,pgd train_attack.fgsm.eps=2 experiment=harden datamodule=carla",
            "eps",
            [{"fgsm": 2}, {"pgd": 4}],
        ),
    ],
)
def test_an_override_goes_to_the_jobs_with_its_member(overrides, key, expected, launched, tmp_path):
    sweep(tmp_path, "experiment=demo", *overrides.split())
    groups = [job.config[overrides.partition("=")[0]] for job in launched]
    assert [{name: each[key] for name, each in group.items()} for group in groups] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train_attack=null,fgsm train_attack.pgd.eps=2", "train_attack.pgd.eps is no setting"),
        (
            "train_attack=null,fgsm train_attack.fgsm.epz=2",
            "In the job with train_attack=fgsm: train_attack.fgsm.epz is no setting",
        ),
        ("attack=pgd,fgsm hydra.sweep.subdir=${seed}", "as it does an earlier job"),
        ("attack=pgd,transfer", "attack.transfer.surrogate"),
        ("experiment=harden datamodule=carla harden.eps=2,0", "harden.eps=0 must be one number"),
    ],
)
def test_a_mistake_in_any_job_ends_the_sweep_first(overrides, message, launched, tmp_path, capsys):
    words = "experiment=demo", *overrides.split()
    assert message in refused_sweep(capsys, tmp_path / "sweep", *words)
    assert not launched


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--config-dir own", "hydra.searchpath=[file://own]"])
def test_a_jobs_command_finds_the_users_own_files(way, launched, tmp_path):
    Path("own/attack").mkdir(parents=True)
    Path("own/attack/mine.yaml").write_text(OWN_ATTACK)
    sweep(tmp_path, "experiment=demo", *way.split(), "attack=null,mine", "attack.mine.steps=2")
    assert main(words_of(launched[1].command)) == 0
    assert launched[2].config["attack"] == launched[1].config["attack"]
    assert launched[2].config["attack"]["mine"]["steps"] == 2


@pytest.mark.slow
def test_a_sweep_may_be_written_in_the_users_own_config(launched, tmp_path):
    sweeper = {"params": {"train_attack": "null,fgsm", "train_attack.fgsm.eps": "2,4"}}
    hydra = {"sweeper": sweeper, "sweep": {"subdir": "${hydra.job.override_dirname}"}}
    Path("paper.yaml").write_text(yaml.safe_dump({"defaults": ["mart", "_self_"], "hydra": hydra}))
    sweep(tmp_path, "-cd", ".", "-cn", "paper", "experiment=demo")
    assert [Path(job.run_folder).name for job in launched] == [
        "experiment=demo,train_attack=[]",
        "experiment=demo,train_attack.fgsm.eps=2,train_attack=fgsm",
        "experiment=demo,train_attack.fgsm.eps=4,train_attack=fgsm",
    ]


def test_a_stored_config_outranks_the_one_that_the_command_names(trained, launched):
    Path("paper.yaml").write_text("defaults: [mart]")
    assert main(["-cd", ".", "-cn", "paper", f"resume={trained}", "fit=false"]) == 0
    assert launched[0].config["resume"] == f"{trained}/checkpoints/last.ckpt"


@pytest.mark.slow
def test_resumed_jobs_keep_their_seeds_and_recipes_in_one_sweep(recipes, trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "a run")
    edit_config(other, task_name="other")
    attack = "attack=pgd", "attack.pgd.steps=1", "attack.pgd.eps=1,2"
    same_images = "datamodule.test_dataset.limit=1"
    assert main(["-m", f"resume={recipes}/1,{other}", "fit=false", *attack, same_images]) == 0
    (folder,) = Path("logs").glob("*/multiruns/*")
    jobs = [results_of(folder / number) for number in "0123"]
    assert [
        (job["seed"], trained_eps(job), job["attacks"]["pgd"]["settings"]["eps"]) for job in jobs
    ] == [(3, 2, 1), (3, 2, 2), (0, None, 1), (0, None, 2)]
    assert words_of(jobs[3]["command"])[0] == f'resume="{other}"'
    assert report([str(folder)]) == 0


@pytest.mark.slow
def test_a_sweeps_folder_stands_for_its_jobs(recipes, launched, tmp_path, capsys):
    assert main([f"resume={recipes}", "fit=false"]) == 2
    assert "is a sweep. Add -m" in capsys.readouterr().err
    assert main([f"resume={recipes}/0,{recipes}/1", "fit=false"]) == 2
    assert "To resume several runs, add -m" in capsys.readouterr().err
    sweep(tmp_path, f"resume={recipes}", "train_attack.fgsm.warmup_steps=1")
    resumed = [Path(job.config["resume"]).parents[1] for job in launched]
    assert resumed == [recipes / number for number in "012"]
    assert [bool(job.config["train_attack"]) for job in launched] == [False, True, True]


@pytest.mark.slow
def test_a_folder_with_a_comma_is_one_run(trained, launched, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "a,b")
    assert main([f"resume={folder}", "fit=false"]) == 0
    sweep(tmp_path / "sweep", f"resume={folder}", "fit=false", "seed=1,2")
    sweep(tmp_path / "sweep", f'resume="{folder}",{trained}', "fit=false")
    assert main(words_of(launched[1].command)) == 0
    resumed = [Path(job.config["resume"]).parents[1] for job in launched]
    assert resumed == [folder, folder, folder, folder, trained, folder]


@pytest.mark.slow
def test_each_resumed_job_is_guarded_as_a_single_run_is(trained, launched, tmp_path, capsys):
    foreign = shutil.copytree(trained, tmp_path / "foreign")
    paths = {"data_dir": "data", "log_dir": str(tmp_path / "elsewhere")}
    edit_config(foreign, defense={"own": {"_target_": "own.Blur"}}, paths=paths)
    edit_config(foreign, logger={"wandb": {"_target_": "pytorch_lightning.loggers.WandbLogger"}})
    for runs in (f"resume={trained},{foreign}", f"resume={foreign},{trained}"):
        message = refused_sweep(capsys, tmp_path / "sweep", runs, "fit=false")
        assert "own.Blur, which names code that isn't mart's" in message
    assert not launched

    assert main(["-m", runs, "fit=false", "defense.own._target_=own.Blur,own.Sharpen"]) == 0
    targets = [job.config["defense"].get("own", {}).get("_target_") for job in launched]
    assert targets == ["own.Blur", "own.Sharpen", None]
    assert all(Path(job.run_folder).is_relative_to(Path.cwd()) for job in launched)
    assert not (tmp_path / "elsewhere").exists()
    assert not launched[0].config["logger"]
    assert capsys.readouterr().err.count("The stored logger 'wandb' is left out") == 1
