"""Every experiment, for a few steps, through the real command line."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

from mart import attacks
from mart.__main__ import main
from mart.pixels import decode_depth
from tests.helpers import CHECKOUT, checkpoint_of, finish, results_of, start
from tests.tiny import Tiny, picture

EXPERIMENTS = sorted(path.stem for path in (CHECKOUT / "configs" / "experiment").glob("*.yaml"))
EXPERIMENTS.remove("harden")  # it needs trained weights, and has test_hardening.py
ATTACKS = {
    "demo": ["standard", "noise", "standard_patch"],
    "COCO_TorchvisionFasterRCNN_Adv": ["mask"],
    "ArmoryCarlaPatchBaseline": ["armory_patch"],
}
SHORT = {"standard": "max_gradients=1", "standard_patch": "max_gradients=1", "noise": "eps=8"}


def data_overrides(experiment, scenes, tmp_path):
    carla = scenes / "carla_over_obj_det"
    if experiment == "custom":
        return [
            f"datamodule.{name}_dataset.{key}={carla / split / value}"
            for name, split in (("train", "train"), ("test", "dev"))
            for key, value in (("root", "rgb"), ("annFile", "kwcoco_annotations.json"))
        ]
    if not experiment.startswith("COCO"):
        return [f"paths.data_dir={scenes}"]
    (tmp_path / "coco" / "annotations").mkdir(parents=True)
    for name, split in (("train2017", "train"), ("val2017", "dev")):
        (tmp_path / "coco" / name).symlink_to(carla / split / "rgb")
        annotations = tmp_path / "coco" / "annotations" / f"instances_{name}.json"
        annotations.symlink_to(carla / split / "kwcoco_annotations.json")
    return [f"paths.data_dir={tmp_path}"]


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_trains_and_tests(experiment, scenes, tmp_path):
    attacks = ATTACKS.get(experiment, [])
    process = start(
        f"experiment={experiment}",
        *data_overrides(experiment, scenes, tmp_path),
        *("fit=true", "trainer.max_steps=2", "datamodule.ims_per_batch=1", "bootstrap.resamples=5"),
        *("model.backbone_weights=null", "model.min_size=48", "model.max_size=64"),
        *("+trainer.limit_val_batches=1", "+trainer.limit_test_batches=1"),
        *(f"attack.{name}.{SHORT.get(name, 'steps=1')}" for name in attacks),
        cwd=Path.cwd(),
    )
    output = finish(process)
    (folder,) = Path.cwd().glob(f"logs/{experiment}/runs/*")
    results = results_of(folder)
    assert checkpoint_of(folder)["global_step"] == 2
    assert results["metrics"]["training/loss"] > 0
    assert [name for name in results["attacks"] if "/" not in name] == attacks
    assert "Training: 100%" in output
    # Two steps teach a detector nothing, and the run rightly says so.
    assert "Warning" not in output.replace("Warning: The clean map is 0.00", "")
    assert [path.name for path in Path.cwd().iterdir()] == ["logs"]


def test_the_carla_command_composes_as_typed(capsys):
    command = (
        "experiment=ArmoryCarlaOverObjDet_TorchvisionFasterRCNN trainer=gpu trainer.precision=16 "
        "fit=True trainer.max_steps=50 ++paths.data_dir=DIR --cfg job"
    )
    assert main(command.split()) == 0
    config = capsys.readouterr().out
    for line in ("accelerator: gpu", "precision: 16", "max_steps: 50", "lr: 0.0125", "name: sgd"):
        assert line in config


def test_armorys_weights_run_at_armorys_size(capsys):
    dry_run = ["make", "-n", "-C", CHECKOUT, "carla-attack", "WEIGHTS=carla.pt"]
    pages = [path.read_text() for path in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]]
    text = "\n".join([subprocess.check_output(dry_run, text=True), *pages]).replace("\\\n", " ")
    commands = re.findall(r"-m mart (.*weights=carla\.pt.*)", text)
    assert len(commands) >= 3
    for command in commands:
        assert main([*shlex.split(command), "--cfg", "job"]) == 0
        model = yaml.safe_load(capsys.readouterr().out)["model"]
        assert (model["min_size"], model["max_size"]) == (960, 1280)


def test_args_do_not_reach_a_make_that_a_recipe_starts(tmp_path):
    inner = f"make -n -C {CHECKOUT} demo"
    (tmp_path / "outer.mk").write_text(f"outer:\n\t@echo outer $(ARGS); {inner}\n")
    files = "-f", CHECKOUT / "Makefile", "-f", tmp_path / "outer.mk"
    printed = subprocess.check_output(["make", *files, "outer", "ARGS=seed=7"], text=True)
    assert "outer seed=7" in printed
    assert "experiment=demo" in printed
    assert printed.count("seed=7") == 1


def test_armorys_patch_grows_by_3_percent_on_each_side():
    corners = torch.tensor([[100.0, 100], [300, 100], [300, 200], [100, 200]])
    scene = attacks.Scene(torch.zeros(3, 300, 400), {"patch_corners": corners})
    config = yaml.safe_load((CHECKOUT / "configs/attack/armory_patch.yaml").read_text())
    assert config["armory_patch"]["enlarge"] == attacks.armory_patch().threat.enlarge
    rows, columns = attacks.armory_patch().threat.region(scene).nonzero().T
    assert (columns.min(), columns.max() + 1) == (94, 306)
    assert (rows.min(), rows.max() + 1) == (97, 203)


def test_each_image_moves_by_its_own_depth_budget():
    class SeesDepth(Tiny):
        def candidates(self, images):
            return super().candidates([image[:3] + image[3:] for image in images])

    colours, target = picture(1)
    image = torch.cat([colours, decode_depth(torch.full((3, 24, 32), 9, dtype=torch.uint8))])
    attack = attacks.pgd(steps=1, random_start=False, keep="last", depth_eps_m="data")
    targets = [target | {"depth_eps_m": metres} for metres in (3.0, 0.03)]
    attacked = attack(SeesDepth(), [image, image], targets, batch_size=2)
    moved = [1000 * (each - image)[3].abs().max().item() for each in attacked]
    assert moved == pytest.approx([3.0, 0.03], abs=1e-4)
