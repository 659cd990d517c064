"""Under `train_attack=`, each family's first layer learns too, however it came frozen."""

import pytest
import torch
from torch import nn

import mart
from mart.detectors import from_factory, transformers_model
from tests import families, test_transformers_kinds, tiny
from tests.families import pictures
from tests.helpers import QUICK, checkpoint_of, run

NAMES = f"model.class_names=[{','.join([*tiny.CLASSES, 'kite'])}]"
SMALL_ARCH = "fasterrcnn_mobilenet_v3_large_320_fpn"


def frozen_yolo():
    """As `YOLO("best.pt")` gives it."""
    return families.yolo_model("yolov8n").requires_grad_(False)


def frozen_backbone():
    model = families.torchvision_model(SMALL_ARCH)
    model.backbone.requires_grad_(False)
    return model


def with_a_constant():
    model = tiny.Tiny().requires_grad_(False)
    model.stem = nn.Conv2d(3, 3, 1).requires_grad_(False)
    return model


def yolo_file(folder):
    model = frozen_yolo().half().float()
    arguments = {"imgsz": 96, "freeze": 10}
    path = families.save_as_its_trainer(model, folder / "best.pt", train_args=arguments)
    return model, [f"weights={path}"]


def pickled(folder):
    model = frozen_backbone()
    torch.save(model, folder / "whole.pt")
    return model, ["model=torchvision", f"model.arch={SMALL_ARCH}", f"weights={folder}/whole.pt"]


def state_dict(folder):
    arch = "ssdlite320_mobilenet_v3_large"
    model = families.torchvision_model(arch)
    torch.save(model.state_dict(), folder / "weights.pt")
    return model, ["model=torchvision", f"model.arch={arch}", f"weights={folder}/weights.pt"]


def hf_folder(folder):
    model, _ = test_transformers_kinds.saved("detr", folder / "detr")
    return model, ["model=hf", f"model.repo={folder}/detr"]


def yolo_of_a_factory(_folder):
    return frozen_yolo(), ["model=python", f"model.factory={__name__}.frozen_yolo"]


def torchvision_of_a_factory(_folder):
    return frozen_backbone(), ["model=python", f"model.factory={__name__}.frozen_backbone"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [yolo_file, pickled, state_dict, hf_folder, yolo_of_a_factory, torchvision_of_a_factory],
)
def test_every_layer_of_the_backbone_changes(source, tmp_path):
    root, annotations = tiny.write_pictures(tmp_path / "data", range(4))
    data = [
        f"datamodule.{split}_dataset.{key}"
        for split in ("train", "test")
        for key in (f"root={root}", f"annFile={annotations}")
    ]
    model, arguments = source(tmp_path)
    short = "trainer.max_steps=2", "datamodule.ims_per_batch=2", "datamodule.keep_overlap=true"
    rate = "model.optimizer.lr=0.01", "model.optimizer.weight_decay=0", "model.optimizer.name=adamw"
    settings = *arguments, NAMES, *data, *short, *rate, *QUICK
    run(tmp_path / "run", "experiment=custom", "train_attack=fgsm", "attack=[]", *settings)
    trained = checkpoint_of(tmp_path / "run")["state_dict"]
    weights = [(name, weight) for name, weight in model.named_parameters() if weight.ndim == 4]
    first_half = weights[: len(weights) // 2]
    assert not [name for name, weight in first_half if torch.equal(weight, trained[name])]


def test_a_frozen_parameter_outside_torch_s_layers_is_a_constant():
    factory = f"{__name__}.with_a_constant"
    assert not from_factory(factory=factory).network.stem.weight.requires_grad
    network = from_factory(factory=factory, trainable_backbone_layers=5).network
    assert network.stem.weight.requires_grad
    assert not network.weight.requires_grad


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*families.TRANSFORMERS, *test_transformers_kinds.FURTHER])
def test_no_layer_of_a_transformers_model_stays_frozen(kind, tmp_path):
    test_transformers_kinds.saved(kind, tmp_path)
    model = transformers_model(repo=str(tmp_path), trainable_backbone_layers=5).network
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    assert {name.rpartition(".")[2] for name in frozen} <= {"reg_scale", "up"}  # D-FINE's constants


def test_a_yolos_with_an_auxiliary_loss_trains():
    model, processor = families.transformers_model("yolos")
    images, targets = pictures(1), [test_transformers_kinds.TRUTH]
    detector = mart.as_detector(model).train()
    detector.preprocessing.sides = processor.size["shortest_edge"], processor.size["longest_edge"]
    expected = detector(images, targets).losses
    model.config.auxiliary_loss = True
    assert detector(images, targets).losses == expected
