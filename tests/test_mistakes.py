"""A user's mistake gives one short message and exit code 2."""

import subprocess
import sys

import pytest
import torch

from mart.__main__ import main
from tests.helpers import CHECKOUT, refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("trainer.max_stpes=5", "trainer.max_stpes is no setting"),
        ("+trainer.max_stpes=5", "trainer.max_stpes is no setting"),
        ("+model.depth=5", "model.depth is no setting"),
        ("+datamodule.shuffle=true", "datamodule.shuffle is no setting"),
        ("experiment=nope", "experiment=nope is unknown. Choose from: Armory"),
        ("attack=nope", "attack=nope is unknown. Choose from: apgd"),
        ("attack.pgd.eps=2", "need that attack chosen"),
        ("attack=pgd attack.pgd.eps=0.03", "attack.pgd.eps=0.03 is too small"),
        ("attack=pgd attack.pgd.eps=0.03", "Did you mean eps=8?"),
        ("attack=pgd attack.pgd.step_size=0.008", "Did you mean step_size=2?"),
        ("attack=pgd attack.pgd.eps=[1,1]", "two attacks named pgd_eps1"),
        ("attack=pgd attack.pgd.objective=cloak", "attack.pgd.objective=cloak is unknown"),
        ("attack=pgd attack.pgd.objective=[loss_x]", "no loss term loss_x"),
        ("attack=pgd attack.pgd.depth_eps_m=1", "needs images with depth"),
        ("attack=pgd attack.pgd.save_images=some", "attack.pgd.save_images=some"),
        ("attack=patch attack.patch.size=2", "attack.patch.size=2"),
        ("train_attack=pgd train_attack.pgd.clean_share=3", "train_attack.pgd.clean_share=3"),
        ("defense=jpeg defense.jpeg.quality=0", "defense.jpeg.quality=0"),
        ("datamodule.test_dataset.root=nowhere", "nowhere is no folder"),
        ("datamodule.test_dataset.annFile=no.json", "no.json: There is no such annotation file"),
        ("datamodule.train_dataset.modalities=[ir]", "Missing files"),
        ("datamodule.ims_per_batch=0", "datamodule.ims_per_batch=0"),
        ("model.optimizer.lr=-1", "model.optimizer.lr=-1"),
        ("model.backbone_weights=none.pt", "model.backbone_weights=none.pt is no file"),
        ("trainer.precision=8", "trainer.precision=8 is unknown"),
        ("trainer.accelerator=gpuu", "trainer.accelerator=gpuu is unknown"),
        ("trainer.max_steps=many", "trainer.max_steps=many"),
        ("trainer.num_nodes=2", "MASTER_ADDR"),
        ("seed=x", "seed=x"),
        ("fit=false test=false", "nothing to do"),
        ("weights=none.pt", "no weights file"),
        ("resume=nowhere", "resume=nowhere is neither"),
        ("optimized_metric=val/map", "optimized_metric=val/map is no figure"),
        ("task_name=${nope}", "nope"),
        ("paths.data_dir=/data/é=1", """'paths.data_dir="/data/é=1"'"""),
        (
            "+attack@model.modules.input_adv_test=object_detection_mask_adversary",
            "write attack=mask",
        ),
        ("attack@callbacks.adversary_connector.test_adversary=x", "write attack=mask"),
        ("+attack@model.modules.input_adv_test=object_detection_mask_adversary_missed", "=vanish"),
        ("+attack@model.modules.input_adv_training=x", "write train_attack="),
        ("model.modules.input_adv_test.optimizer.lr=5", "attack.mask.step_size=5"),
        ("model.modules.input_adv_test.max_iters=50", "attack.mask.steps=50"),
        ("+model.modules.losses_and_detections.model.weights_fpath=a.pt", "write weights=a.pt"),
        ("+model.load_state_dict=a.pt", "write weights=a.pt"),
        ("datamodule.world_size=2", "trainer.devices=2"),
    ],
)
def test_refused_before_anything_is_written(overrides, words, demo, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", *demo, *overrides.split())
    assert words in message
    assert message.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_malformed_annotation_file(demo, tmp_path, capsys):
    (tmp_path / "cut.json").write_text('{"images": [')
    message = refusal(
        capsys, tmp_path / "run", *demo, f"datamodule.test_dataset.annFile={tmp_path}/cut.json"
    )
    assert "cut.json: It is not valid JSON" in message


def test_unset_and_missing_data(tmp_path, capsys):
    assert "Set datamodule.train_dataset.root=" in refusal(capsys, tmp_path, "experiment=custom")
    carla = "experiment=ArmoryCarlaOverObjDet_TorchvisionFasterRCNN"
    assert "mart.data download" in refusal(capsys, tmp_path, carla)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("device", ["gpu", "ddp"])
def test_no_gpu(device, demo, tmp_path, capsys):
    message = refusal(capsys, tmp_path, *demo, f"trainer={device}")
    assert message.startswith(f"cuda:0 can't be used with torch {torch.__version__} (")
    assert message.endswith("update the driver, or use trainer=default for the CPU.\n")
    assert message.count("\n") == 1


def test_a_failed_download_names_the_other_sources(demo, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    message = refusal(capsys, tmp_path, *demo, "model.backbone_weights=hf:nobody/nothing")
    assert "could not be downloaded" in message
    assert "torchvision, hf:timm/resnet18.a1_in1k, a file, or null" in message


@pytest.mark.slow
def test_a_folder_that_cannot_be_written(demo, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "can't be written" in refusal(capsys, tmp_path / "file" / "run", *demo)
    (tmp_path / "checkpoints").touch()
    assert "checkpoints can't be written" in refusal(capsys, tmp_path, *demo)


def test_no_experiment_lists_them(capsys):
    assert main([]) == 2
    assert "COCO_TorchvisionRetinaNet" in capsys.readouterr().err


def test_resume_auto_needs_a_fixed_folder(demo, capsys):
    assert main([*demo, "resume=auto"]) == 2
    assert "hydra.run.dir=" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("from mart.__main__ import main; main(['--help'])", "torch"),
        ("from mart.__main__ import main; main(['experiment=demo', '--cfg', 'job'])", "torch"),
        (
            "import mart.attacks, mart.detectors, mart.metrics, mart.data.__main__",
            "pytorch_lightning",
        ),
    ],
)
def test_what_is_not_imported(code, heavy):
    watched = (
        f"import atexit, sys; atexit.register(lambda: print({heavy!r} in sys.modules)); {code}"
    )
    output = subprocess.check_output([sys.executable, "-c", watched], cwd=CHECKOUT, text=True)
    assert output.endswith("False\n")
