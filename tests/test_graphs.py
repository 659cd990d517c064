"""Detectors as TorchScript, or from `torch.export`."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mart
from mart.detectors import as_detector
from mart.errors import UserError
from mart.storage.fingerprints import fingerprints
from tests import families, tiny
from tests.helpers import refusal

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.* is deprecated",
    "ignore:.*but its boxes don't",
    "ignore::torch.jit.TracerWarning",
)
DATA = [tiny.picture(number) for number in range(3)]


class Cells(nn.Module):
    """`Tiny` in the Python that TorchScript takes. It gives one image's dict, as a trace must."""

    def __init__(self, shift=3.0):
        super().__init__()
        self.weight, self.shift = nn.Parameter(tiny.Tiny().weight[:2].detach().float()), shift

    def forward(self, images: list[Tensor]) -> dict[str, Tensor]:
        logits = F.conv2d(images[0][None], self.weight, stride=8)[0].flatten(1)
        scores, classes = (logits - self.shift).sigmoid().max(dim=0)
        cells = torch.arange(12)
        corners = torch.stack([cells % 4, cells // 4], dim=1).float()
        boxes = 8 * torch.cat([corners, corners + 1], dim=1)
        return {"boxes": boxes, "scores": scores, "labels": classes + 1}


class InLists(nn.Module):
    def __init__(self, shift=3.0):
        super().__init__()
        self.cells = Cells(shift)

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        return [self.cells([image]) for image in images]


class InBatches(InLists):
    def forward(self, batch: Tensor) -> list[dict[str, Tensor]]:
        return [self.cells([image]) for image in batch.unbind()]


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(shift=3.0):
    return torch.export.export(InLists(shift), ([DATA[0][0]],))


GRAPHS = {
    "script": lambda: torch.jit.script(InLists()),
    "loaded": lambda: reloaded(torch.jit.script(InLists())),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(InLists().eval())),
    "in a wrapper": lambda: nn.Sequential(nn.DataParallel(torch.jit.script(InLists()))),
    "of batches": lambda: torch.jit.script(InBatches()),
    "trace": lambda: torch.jit.trace(Cells(), ([DATA[0][0]],), strict=False),
    "program": exported,
    "exported module": lambda: exported().module(),
}


def figures_of(model, data, names, eps):
    chosen = {"pgd": mart.attacks.pgd(eps=eps, steps=3)}
    figures = mart.evaluate(model, data, chosen, class_names=names, batch_size=2).metrics
    return figures["test_metrics/map"], figures["test_metrics/pgd/map"]


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_gives_the_figures_of_its_module(name):
    clean, attacked = figures_of(InLists(), DATA, tiny.CLASSES, eps=32)
    assert attacked < clean / 2
    assert figures_of(GRAPHS[name](), DATA, tiny.CLASSES, eps=32) == (clean, attacked)


@pytest.mark.slow
def test_a_scripted_torchvision_model_gives_its_figure_and_its_gradient(detector, dataset):
    data, names = [dataset[0], dataset[1]], dataset.class_names
    script = torch.jit.script(copy.deepcopy(detector.model).train())
    expected = mart.evaluate(detector, data, class_names=names).metrics["test_metrics/map"]
    for model in script, reloaded(script).eval():
        clean, attacked = figures_of(model, data, names, eps=16)
        assert clean == pytest.approx(expected)
        assert attacked < clean / 2
    assert all(part.training for part in script.modules())


@pytest.mark.slow
def test_a_scripted_one_stage_model_has_the_labels_of_its_eager_form():
    model, images = families.torchvision_model("fcos_resnet50_fpn"), families.pictures(1)
    model.detections_per_img = 300
    script = torch.jit.script(model)
    with torch.no_grad():
        assert 0 in model(images)[0]["labels"]
        for names in families.NAMES, ["first", *families.NAMES]:
            ours, eager = (as_detector(each, class_names=names) for each in (script, model))
            assert (ours.class_count, ours.detection_limit) == (len(names), 300)
            found, expected = ours(images).detections[0], eager(images).detections[0]
            assert found["labels"][:20].tolist() == expected["labels"][:20].tolist()
            torch.testing.assert_close(found["scores"][:20], expected["scores"][:20])


@pytest.mark.parametrize(
    "build",
    [
        lambda shift: torch.jit.script(InLists(shift)),
        lambda shift: nn.Sequential(torch.jit.script(InLists(shift)), nn.Identity()),
        exported,
    ],
)
def test_the_journal_s_key_follows_a_graph_s_settings(build):
    first = build(3.0)
    detectors = map(as_detector, (first, first, build(2.0)))
    keys, _ = fingerprints(dict(zip("abc", detectors, strict=True)), lambda: None)
    assert keys["a"] == keys["b"] != keys["c"]


def test_a_graph_that_takes_other_inputs_is_refused():
    layer, batch = nn.Conv2d(3, 6, 8), torch.zeros(1, 3, 8, 8)
    for graph in torch.jit.trace(layer, batch), torch.export.export(layer, (batch,)):
        with pytest.raises(UserError, match="gave a Tensor and no list"):
            as_detector(graph)(list(batch))
    with pytest.raises(UserError, match=r"failed on an image \(3, 24, 40\)"):
        mart.evaluate(exported(), [DATA[0], tiny.picture(1, width=40)], class_names=tiny.CLASSES)


def test_a_file_with_a_graph_is_not_run_as_weights(demo, tmp_path, capsys):
    torch.jit.save(torch.jit.script(InLists()), tmp_path / "script.pt")
    torch.export.save(exported(), tmp_path / "program.pt2")
    with pytest.raises(UserError, match=r"TorchScript file.* torch\.jit\.load"):
        mart.load_detector(tmp_path / "script.pt")
    with pytest.raises(UserError, match=r"torch\.export\.load"):
        mart.load_detector(tmp_path / "program.pt2")
    message = refusal(capsys, tmp_path / "run", *demo, f"weights={tmp_path}/script.pt")
    assert "model.factory=" in message
