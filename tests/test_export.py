"""What an export writes, refuses, leaves alone and says."""

import errno
import os
import pickletools
import shutil
import subprocess
import sys
import threading
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import mart
from mart import detectors
from mart.detectors.exporting import plan_export
from mart.errors import MartWarning, UserError
from mart.export import main
from tests import families, tiny
from tests.families import NAMES, assert_same_detections, pictures
from tests.helpers import CHECKOUT, QUICK, checkpoint_of, files_in, run

pytestmark = pytest.mark.filterwarnings("error::mart.errors.MartWarning")


class PassingOn(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.net = model

    def forward(self, images):
        return self.net(images)


class OwnActivation(nn.SiLU):
    pass


class Brightness(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1))

    def forward(self, images: list[torch.Tensor]):
        boxes, labels = torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([1])
        return [{"boxes": boxes, "scores": self.gain * x.mean(), "labels": labels} for x in images]


def small():
    return detectors.small_faster_rcnn(num_classes=4, min_size=64, max_size=96).model


def yolos():
    return families.transformers_model("yolos")[0]


def yolo():
    return families.yolo_model("yolov8n")


def said_on_saving(detector, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mart.save_detector(detector, path)
    return [str(each.message) for each in caught if each.category is MartWarning]


def state_of(model):
    return [
        [(name, layer.training, sorted(vars(layer))) for name, layer in model.named_modules()],
        [(w.dtype, w.stride(), w.requires_grad, w.grad is None) for w in model.parameters()],
        repr([getattr(model, name, None) for name in ("config", "names", "args", "yaml")]),
        [weight.sum().item() for weight in model.state_dict().values()],
    ]


def weights_in(path):
    if path.is_dir():
        return detectors.transformers_model(repo=str(path)).network.state_dict()
    content = torch.load(path, weights_only=path.suffix == ".pth")
    return content["model"].state_dict() if "model" in content else content


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("build", "name"), [(small, "a.pth"), (yolo, "a.pt"), (yolos, "a")])
def test_weights_are_exact_and_the_model_is_left_as_it_was(build, name, dtype):
    model = build().to(dtype, memory_format=torch.channels_last).train()
    first = next(weight for weight in model.parameters() if weight.requires_grad)
    first.grad = torch.ones_like(first)
    before = state_of(model)
    path = mart.save_detector(mart.as_detector(model, class_names=["a", "b", "c"]), name)
    assert state_of(model) == before
    saved = weights_in(path)
    for key, weight in model.state_dict().items():
        assert saved[key].is_contiguous()
        assert saved[key].dtype == (torch.float32 if weight.is_floating_point() else weight.dtype)
        assert torch.equal(saved[key], weight.to(saved[key].dtype))
    assert os.listdir() == [name]  # noqa: PTH208


def test_a_yolo_s_pickle_has_no_hook_loss_or_folder_of_its_user():
    model, lock = yolo(), threading.Lock()
    model.args = {"imgsz": 96, "data": "/home/ada/data.yaml"}
    model.pt_path, model.yaml["yaml_file"] = "/home/ada/best.pt", "/home/ada/yolov8n.yaml"
    model.criterion = nn.BCEWithLogitsLoss()
    model.model[0].register_forward_hook(lambda *_: lock.locked() or None)
    model.model[1].forward = model.model[1].forward
    (said,) = said_on_saving(model, "a.pt")
    assert "model.0 has a forward hook" in said
    with zipfile.ZipFile("a.pt") as archive:
        operations = pickletools.genops(archive.read("archive/data.pkl"))
    words = " ".join(str(argument) for _, argument, _ in operations)
    assert not [word for word in ("/home", "mart.", "tests.", "Loss", "getattr") if word in words]


def test_a_yolo_s_own_layer_is_named_and_one_of_mart_is_refused():
    model = yolo()
    model.model[0].act = OwnActivation()
    (said,) = said_on_saving(model, "a.pt")
    assert "only where tests.test_export.OwnActivation can be imported" in said
    model.on_detection = lambda: None
    with pytest.raises(UserError, match="holds something that no"):
        mart.save_detector(model, "b.pt")
    model.model[0].act = type("Local", (nn.SiLU,), {})()
    with pytest.raises(UserError, match="Local can't be imported"):
        plan_export(model)
    model.model[0].act = mart.as_detector(tiny.Tiny())
    with pytest.raises(UserError, match="belongs to mart"):
        plan_export(model)


def test_a_yolo_that_ran_without_nms_is_tested_again_as_its_predictor_runs_it():
    from ultralytics import YOLO

    detector = mart.as_detector(families.yolo_model("yolo26n"))
    detector.nms = False
    (said,) = said_on_saving(detector, "a.pt")
    assert "nms=False" in said
    assert mart.as_detector(YOLO("a.pt")).nms


def test_whoever_may_read_a_folder_s_config_may_read_its_weights():
    assert len({file.stat().st_mode for file in mart.save_detector(yolos(), "a").iterdir()}) == 1


def test_a_config_names_no_folder_of_its_user():
    model = families.transformers_model("detr")[0]
    model.config.backbone_config.name_or_path = "/home/ada/backbone"
    assert "/home" not in (mart.save_detector(model, "a") / "config.json").read_text()
    assert model.config.backbone_config.name_or_path == "/home/ada/backbone"


def test_what_a_folder_lacks_is_said():
    model = yolos()
    model(torch.stack(pictures()), output_hidden_states=True)  # transformers leaves its own hooks
    detector = mart.as_detector(model)
    assert not plan_export(detector).left_out
    model.register_forward_pre_hook(lambda *_: None)
    detector.limit, detector.preprocessing.processor.resize = 3, lambda image, **_: image
    said = " ".join(said_on_saving(detector, "a"))
    assert all(words in said for words in ("pre-hook", "image processor", "per_image=3"))


def test_masks_are_said_to_be_untested():
    model = small()
    model.roi_heads.mask_roi_pool = model.roi_heads.box_roi_pool
    (said,) = said_on_saving(model, "a.pth")
    assert "masks or keypoints may be spoiled" in said


def test_what_stands_around_the_model_is_said_and_its_own_classes_are_saved():
    merged = detectors.ClassMap(mart.as_detector(yolo()), {"thing": NAMES[:2]})
    defended = detectors.Defended(detectors.Defended(merged, detectors.Jpeg()), detectors.Blur())
    defended.value_range = 7000.0, 9000.0
    said = said_on_saving(defended, "a.pt")
    words = ["defense Blur", "7000 becomes black", "defense Jpeg", "class_map"]
    assert all(word in sentence for word, sentence in zip(words, said, strict=True))
    assert mart.load_detector("a.pt").class_names == NAMES


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, PassingOn, pytest.param(torch.compile, marks=pytest.mark.slow)]
)
def test_a_wrapper_that_passes_calls_on_gives_the_bare_model_s_weights(wrap):
    path = mart.save_detector(wrap(small()), "a.pth")
    small().load_state_dict(torch.load(path, weights_only=True))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script])
def test_an_own_module_and_its_script_give_a_state_dict(prepare):
    model = Brightness()
    loaded = Brightness()
    loaded.load_state_dict(torch.load(mart.save_detector(prepare(model), "a.pt")))
    assert torch.equal(loaded.gain, model.gain)


def test_a_function_and_onnx_are_refused():
    with pytest.raises(UserError, match="shows no weights"):
        mart.save_detector(lambda images: [None for _ in images], "a.pth")
    graph = families.export_torchvision(families.Brightest(), Path("a.onnx"))
    with pytest.raises(UserError, match="exported already"):
        mart.save_detector(graph, "b.onnx")


@pytest.mark.parametrize(
    ("build", "name", "advice"),
    [
        (yolo, "a.pth", r"End the name in \.pt\."),
        (yolo, "a.onnx", "how to get ONNX"),
        (tiny.Tiny, "a", r"\.pth or \.pt or \.safetensors"),
        (yolos, "a.pt", r"without \.pt"),
    ],
)
def test_another_suffix_is_refused(build, name, advice):
    with pytest.raises(UserError, match=advice):
        mart.save_detector(build(), f"new/{name}")
    assert not Path("new").exists()


@pytest.mark.parametrize(
    "name", ["mine.pt", "soft.pt", "hard.pt", "broken.pt", "missing/../mine.pt", "~/mine.pt", "."]
)
def test_nothing_is_replaced(name, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("mine.pt").write_text("mine")
    Path("soft.pt").symlink_to("mine.pt")
    Path("hard.pt").hardlink_to("mine.pt")
    Path("broken.pt").symlink_to("nowhere.pt")
    with pytest.raises(UserError, match="exists, and an export replaces nothing"):
        mart.save_detector(tiny.Tiny(), name)
    assert Path("mine.pt").read_text() == "mine"
    assert len(list(Path().iterdir())) == 4


def test_the_home_folder_is_expanded_and_parents_are_made(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert mart.save_detector(tiny.Tiny(), "~/a/b/c.pth") == tmp_path / "a/b/c.pth"
    with pytest.raises(UserError, match="can't be written"):
        mart.save_detector(tiny.Tiny(), "~/a/b/c.pth/d.pth")


@pytest.mark.parametrize(
    ("build", "name"), [(tiny.Tiny, "a.pth"), (tiny.Tiny, "a.safetensors"), (yolos, "a")]
)
def test_a_full_disk_leaves_nothing(build, name):
    resource = pytest.importorskip("resource")
    detector, usual = mart.as_detector(build()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, usual[1]))
    try:
        with pytest.raises(UserError, match=f"can't be written .*{os.strerror(errno.EFBIG)}"):
            mart.save_detector(detector, name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(Path().iterdir())


@pytest.fixture
def copied_run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_the_command_prints_code_that_gives_the_run_s_detections(trained, dataset, capsys):
    assert main([str(trained), "a.pth"]) == 0
    first, _, code = capsys.readouterr().out.partition("\n\n")
    assert "last.ckpt" in first
    scope, images = {}, [dataset[0][0]]
    exec(f"if True:\n{code}", scope)
    assert list(scope["names"].values()) == checkpoint_of(trained)["class_names"]
    with torch.no_grad():
        expected = mart.load_detector(trained)(images).detections
        assert_same_detections(scope["model"](images), expected)


@pytest.mark.parametrize("source", [".", "checkpoints/last.ckpt"])
def test_the_command_says_that_the_defense_is_left_out(source, copied_run, capsys):
    config = copied_run / ".hydra" / "config.yaml"
    settings = yaml.safe_load(config.read_text())
    settings["defense"] = {"jpeg": {"_target_": "mart.detectors.Jpeg"}}
    config.write_text(yaml.safe_dump(settings))
    assert main([str(copied_run / source), "a.pth"]) == 0
    assert "Warning: The defense Jpeg is not in the exported file" in capsys.readouterr().out


def test_the_command_says_that_a_run_is_unfinished(copied_run, capsys):
    (copied_run / "results.json").unlink()
    assert main([str(copied_run), "a.pth"]) == 0
    assert "is unfinished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["../run", "../run/checkpoints/last.ckpt"], "exists"),
        (["../run", "../run/checkpoints/new.pth"], "own checkpoints"),
        (["../run", "a.onnx"], "doesn't suit"),
        (["missing", "a.pth"], "no weights file"),
        ([".", "a.pth"], "no run folder"),
    ],
)
def test_a_mistake_gives_one_message(arguments, words, copied_run, capsys):
    before = files_in(copied_run)
    assert main(arguments) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message
    assert files_in(copied_run) == before


@pytest.mark.slow
def test_a_run_of_one_s_own_model_needs_trust(tmp_path, capsys):
    root, annotations = tiny.write_pictures(tmp_path / "data", range(2))
    data = [
        f"datamodule.{split}_dataset.{key}"
        for split in ("train", "test")
        for key in (f"root={root}", f"annFile={annotations}")
    ]
    own = "model=python", "model.factory=tests.tiny.Tiny", "attack=[]", "fit=false"
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        run(tmp_path / "run", "experiment=custom", *own, *data, *QUICK)
    assert main([str(tmp_path / "run"), "a.pth"]) == 2
    assert "trust_code=true" in capsys.readouterr().err
    assert main([str(tmp_path / "run"), "a.pth", "trust_code=true"]) == 0
    tiny.Tiny().load_state_dict(torch.load("a.pth"))


def test_the_help_imports_no_torch():
    code = "import sys; sys.modules['torch'] = None; from mart.export import main; main(['--help'])"
    subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, check=True, capture_output=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "name"), [(small, "a.pth"), (yolo, "a.pt"), (yolos, "a")])
def test_a_model_on_a_gpu_is_saved_for_the_cpu(build, name):
    model = build().cuda()
    assert all(weight.is_cpu for weight in weights_in(mart.save_detector(model, name)).values())
    assert all(weight.is_cuda for weight in model.parameters())
