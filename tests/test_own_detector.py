"""Run each command and call of docs/detectors.md, and what its families refuse."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mart
from mart.detectors.adapters.transformers.adapter import HuggingFaceDetector
from mart.errors import UserError
from tests import families
from tests.helpers import CHECKOUT, QUICK, first_images, refusal, run

PAGE = (CHECKOUT / "docs" / "detectors.md").read_text().replace("\\\n", " ")
DATA = re.search(r'^DATA="(.*)"', PAGE, re.M)[1]
OPENING, *SECTIONS = re.split(r"^## ", PAGE, flags=re.M)
WITH_COMMANDS = {each.partition("\n")[0]: each for each in SECTIONS if "-m mart" in each}
SHORT = {"pgd": "attack.pgd.steps=1", "square": "attack.square.queries=3"}


def python_of(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


@pytest.fixture(autouse=True)
def users_folder(empty_working_folder, scenes, dev, monkeypatch):
    Path("images").mkdir()
    Path("images/val").symlink_to(dev / "rgb")
    first_images(dev / "kwcoco_annotations.json", 1, Path("val.json"))
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("my_package", None)


def write_files(title, text, trained):
    if title == "torchvision":
        model = families.torchvision_model("ssdlite320_mobilenet_v3_large", outputs=3)
        torch.save(model.state_dict(), "model.pth")
    elif title == "YOLO":
        families.save_as_its_trainer(families.yolo_model("yolov8n"), "best.pt")
    elif title == "Hugging Face":
        for part in families.transformers_model("rt_detr"):
            part.save_pretrained("my_detr")
    elif title == "ONNX":
        sides = {"image": {1: "height", 2: "width"}}
        families.export_torchvision(families.Brightest(), "model.onnx", dynamic_axes=sides)
    elif title == "A module or a function":
        Path("RUN").symlink_to(trained)
        Path("my_package.py").write_text(python_of(text)[0])
    elif title == "Classes":
        torch.save(mart.detectors.small_faster_rcnn(num_classes=91).model.state_dict(), "coco.pt")


@pytest.mark.slow
@pytest.mark.parametrize("title", WITH_COMMANDS)
def test_the_command_runs_and_the_call_sees_the_same(title, trained, scenes, tmp_path):
    write_files(title, text := WITH_COMMANDS[title], trained)
    (command,) = re.findall(r"^python -m mart (.*)", text, re.M)
    arguments = shlex.split(command.replace("$DATA", DATA).replace("RUN", str(trained)))
    attack = next((name for name in SHORT if f"attack={name}" in arguments), None)
    short = {
        "Weights": [f"paths.data_dir={scenes}", "trainer.max_steps=1", "attack=[]"],
        "Classes": ["model.min_size=96"],
    }.get(title) or [SHORT[attack]]
    results = run(tmp_path / "run", *arguments, *short, *QUICK, "+trainer.limit_val_batches=0")
    assert {"pedestrian", "vehicle"} <= set(results["class_names"])
    if attack is None:
        return
    assert 0 < results["attacks"][attack]["checks"]["max_linf_levels"] <= 8
    assert not results["attacks"][attack]["checks"]["dead_gradient_images"]

    code = "\n".join(python_of(OPENING) + python_of(text)[-1:])
    code = code.replace("steps=10", "steps=1").replace("queries=1000", "queries=3")
    exec(code.replace("mart.evaluate(", "evaluate("), scope := {"evaluate": evaluate_into_folder})
    assert scope["results"].metrics[f"test_metrics/{attack}/map"] is not None
    called, commanded = (
        json.loads((folder / "test_prediction.json").read_text())
        for folder in (Path("called"), tmp_path / "run")
    )
    assert called == commanded != []


def evaluate_into_folder(*arguments, **settings):
    return mart.evaluate(*arguments, **settings, output_dir="called")


def in_plain_numbers():
    return lambda images: [
        {"boxes": [[8, 8, 40, 40]], "scores": [each.mean().item()], "labels": [1]}
        for each in images
    ]


def test_a_function_refuses_gradients_and_training_before_any_work(tmp_path, capsys):
    factory = "model.factory=tests.test_own_detector.in_plain_numbers"
    given = "experiment=custom", "model=python", factory, *DATA.split()
    assert "attack=square" in refusal(capsys, tmp_path / "a", *given, "fit=false", "attack=pgd")
    training = *DATA.replace("test_", "train_").split(), "datamodule.keep_overlap=true"
    assert "Add fit=false" in refusal(capsys, tmp_path / "b", *given, *training)
    assert not list(tmp_path.glob("*/journal"))


def test_another_onnx_layout_is_shown_with_the_way_out():
    classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    families.export_torchvision(classifier, "a.onnx", torch.ones(1, 3, 8, 8), output_names=["out"])
    with pytest.raises(UserError, match=r"image \[1, 3, 8, 8\] and gives out \[1, 3\].* function"):
        mart.as_detector("a.onnx")


@pytest.mark.parametrize(
    ("extra", "library"), [("yolo", "ultralytics"), ("onnx", "onnxruntime"), ("hf", "transformers")]
)
def test_a_missing_library_names_its_extra(extra, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, "ultralytics.nn.tasks", raising=False)
    monkeypatch.delitem(sys.modules, "ultralytics.nn", raising=False)
    Path("model.onnx").write_bytes(b"graph")
    with pytest.raises(UserError, match=re.escape(f'pip install ".[{extra}]"')):
        {
            "yolo": lambda: mart.detectors.yolo(arch="yolo11n.yaml"),
            "onnx": lambda: mart.as_detector("model.onnx"),
            "hf": lambda: mart.detectors.transformers_model(repo="folder"),
        }[extra]()


def test_pictures_without_labels_are_scored_against_the_clean_detections(trained, tmp_path, capsys):
    data = "datamodule.test_dataset.root=images/val", "datamodule.test_dataset.unlabelled=true"
    given = "experiment=custom", "fit=false", f"weights={trained}", "attack=fgsm", *QUICK
    figures = run(tmp_path / "run", *given, *data)["metrics"]
    assert figures["test_metrics/fgsm/map"] < figures["test_metrics/map"] == 1
    for text in capsys.readouterr().out, (tmp_path / "run" / "report.html").read_text():
        assert "clean detections" in " ".join(text.split())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_detr_s_boxes_stay_in_float32_under_autocast(dtype):
    detector = HuggingFaceDetector(families.transformers_model("detr")[0], min_size=64, max_size=96)
    detector.model.bbox_predictor.register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    seen = []
    with torch.autocast("cpu", dtype), torch.no_grad():
        (found,) = detector(families.pictures(1)).detections
    assert seen == [found["boxes"].dtype] == [torch.float32]


def test_detr_reports_an_overflow_and_does_not_raise():
    model, _ = families.transformers_model("detr")
    detector = HuggingFaceDetector(model, min_size=64, max_size=96)
    model.model.input_projection.weight.data *= 1e6
    truth = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    with torch.autocast("cpu", torch.float16):
        output = detector(families.pictures(1), [truth])
    assert output.overflowed.tolist() == [True]
    assert not sum(output.losses.values()).isfinite()  # so the step is redone or skipped
    assert detector(families.pictures(1), [truth]).overflowed.tolist() == [False]
