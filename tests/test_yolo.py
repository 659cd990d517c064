"""ultralytics' models, and the files that its trainer saves."""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace

import matplotlib
import pytest
import torch
from torchvision.ops import box_convert

from mart import as_detector, load_detector
from mart.detectors.adapters.ultralytics.adapter import LOSS_GAINS
from mart.detectors.adapters.ultralytics.building import build
from mart.errors import UserError
from tests import families
from tests.families import assert_same_detections, pictures, save_as_its_trainer
from tests.helpers import CHECKOUT, checkpoint_of, refusal, run
from tests.test_conformance import NO_TRUTH, TRUTH
from tests.test_weights import Trap


@pytest.fixture(scope="module")
def model():
    return families.yolo_model("yolov8n").half().float()


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n"])
def test_training_has_the_gradients_of_its_own_loss(name):
    ours = families.yolo_model(name).train()
    theirs = copy.deepcopy(ours)
    theirs.args = SimpleNamespace(**LOSS_GAINS)
    boxes = box_convert(TRUTH["boxes"], "xyxy", "cxcywh") / torch.tensor([96, 64] * 2)
    batch = {"batch_idx": torch.zeros(2), "cls": TRUTH["labels"] - 1, "bboxes": boxes}
    (theirs({"img": torch.stack(pictures()), **batch})[0].sum() / 2).backward()
    sum(as_detector(ours)(pictures(), [TRUTH, NO_TRUTH], detect=False).losses.values()).backward()
    found, expected = (
        torch.cat([each.grad.flatten() for each in side.parameters() if each.grad is not None])
        for side in (ours, theirs)
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("form", ["final", "unfinished", "fused"])
def test_a_file_detects_as_its_predictor_does_on_a_picture_that_needs_padding(
    form, model, tmp_path
):
    content = {
        "final": {},
        "unfinished": {"model": None, "ema": model, "optimizer": {"state": {}}},
        "fused": {"model": copy.deepcopy(model).fuse(verbose=False)},
    }[form]
    path = tmp_path / "best.pt"
    torch.save({"model": model, "train_args": {"imgsz": 96}} | content, path)
    detector, images = load_detector(path), pictures(1, (96, 51))
    assert detector.class_names == families.NAMES
    assert_same_detections(detector(images).detections, families.yolo_predictor(path, images))


def test_a_file_and_mart_s_checkpoint_of_it_keep_a_changed_eps(model, tmp_path):
    changed = copy.deepcopy(model)
    changed.model[0].bn.eps = 0.5
    path = save_as_its_trainer(changed, tmp_path / "best.pt")
    detector, expected = load_detector(path), families.yolo_predictor(path, pictures())
    assert_same_detections(detector(pictures()).detections, expected)
    assert build(detector.blueprint, None).model[0].bn.eps == 0.5


def test_a_model_that_has_predicted_still_gives_gradients(model, tmp_path):
    from ultralytics import YOLO

    yolo = YOLO(save_as_its_trainer(model, tmp_path / "best.pt"))
    yolo.predict(torch.stack(pictures()), verbose=False)
    (image,) = pictures(1)
    (found,) = as_detector(yolo).candidates([image.requires_grad_()])
    assert torch.autograd.grad(found.boxes.sum() + found.scores.sum(), image)[0].any()


@pytest.mark.parametrize("place", ["pickle", "activation", "layer", "argument"])
def test_a_file_runs_no_code(place, model, tmp_path):
    bad, sprung = copy.deepcopy(model), tmp_path / "sprung"
    code = f"__import__('os').mkdir({str(sprung)!r})"
    if place == "pickle":
        bad.trap = Trap(sprung)
    elif place == "activation":
        bad.yaml["activation"] = code
    elif place == "layer":
        bad.yaml["backbone"][0][2:] = "Path", [str(sprung)]
    else:
        bad.yaml["backbone"][0][3] = [64, code, 2]
    torch.save({"model": bad}, tmp_path / "best.pt")
    with pytest.raises(UserError):
        load_detector(tmp_path / "best.pt")
    assert not sprung.exists()


@pytest.mark.slow
def test_it_fine_tunes_to_other_classes_and_resumes_without_its_file(model, demo, tmp_path, capsys):
    other = copy.deepcopy(model)
    other.names = {0: "cat", 1: "dog", 2: "kite"}
    path = save_as_its_trainer(other, tmp_path / "best.pt")
    data = [each for each in demo if not each.startswith("model.")]
    assert "class_map" in refusal(capsys, tmp_path / "no", *data, f"weights={path}", "fit=false")
    short = "trainer.max_steps=2", "model.training_metrics=false", "model.optimizer.lr=1e-6"
    first = run(tmp_path / "run", *data, f"weights={path}", *short)
    assert "the head is new" in capsys.readouterr().out
    assert first["model"] == {"name": "yolo", "max_size": 96, "detections_per_image": 300, "nms": 1}
    saved = checkpoint_of(tmp_path / "run")
    assert saved["class_names"] == ["pedestrian", "vehicle"]
    stem = "model.0.conv.weight"
    assert 0 < (saved["state_dict"][stem] - model.state_dict()[stem]).abs().max() < 1e-4
    path.unlink()
    again = run(tmp_path / "again", f"resume={tmp_path / 'run'}", "fit=false")
    assert again["weights"]["sha256"] == first["weights"]["sha256"]
    assert load_detector(tmp_path / "run").max_size == 96


OFFLINE = """
import sys
reached = []
def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        reached.append(event)
        raise OSError("This test has no network.")
sys.addaudithook(watch)
import os, torch, mart, PIL.Image
from mart.detectors import transformers_model
before = torch.save, PIL.Image.open, torch.get_num_threads()
*yolos, onnx, hf = sys.argv[1:]
loaded = [mart.load_detector(path) for path in yolos]
for detector in (*loaded, mart.as_detector(onnx), transformers_model(repo=hf)):
    detector([torch.rand(3, 64, 96)])
assert not reached, reached
assert before == (torch.save, PIL.Image.open, torch.get_num_threads())
# mart sets the first kind for the import, and ultralytics the second.
assert not [name for name in os.environ if name.startswith(("YOLO_", "NUMEXPR_"))]
"""


@pytest.mark.slow
def test_no_library_reaches_for_the_network_or_leaves_a_file(model, tmp_path):
    for part in families.transformers_model("detr"):
        part.save_pretrained(tmp_path / "hf")
    files = save_as_its_trainer(model, tmp_path / "best.pt"), tmp_path / "model.onnx"
    families.export_torchvision(families.Brightest(), files[1])
    (home := tmp_path / "home").mkdir()
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(CHECKOUT), "HOME": str(home)}
    # The font cache of matplotlib, which draws mart's reports too.
    environment |= {"MPLCONFIGDIR": matplotlib.get_cachedir(), "OMP_NUM_THREADS": "1"}
    rt_detr = save_as_its_trainer(families.yolo_model("yolov8n-rtdetr"), tmp_path / "rt_detr.pt")
    command = [sys.executable, "-c", OFFLINE, rt_detr, *files, tmp_path / "hf"]
    subprocess.run(command, env=environment | {"TMPDIR": str(home)}, cwd=home, check=True)
    assert [path for path in home.rglob("*") if path.is_file()] == []
