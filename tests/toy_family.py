"""All that a new detector family takes: an adapter, a builder and a `Family`, in one module.

The package `tests` stands for another library, `Squares` for its model, and `.toy` for its format.
"""

import json

import torch
from torch import nn

from mart.detectors.adapter import Adapter
from mart.detectors.registry import Export, Family
from mart.storage.checkpoints import Checkpoint
from mart.storage.unpickling import weights_of
from mart.types import Candidates, DetectorOutput


class Squares(nn.Module):
    """Gives one box, the top left square, with a score for each class from its mean colour."""

    def __init__(self, names, side):
        super().__init__()
        self.names, self.side = names, side
        self.classify = nn.Linear(3, len(names))

    def forward(self, image):
        return self.classify(image[:, : self.side, : self.side].mean(dim=(1, 2)))

    def save(self, path):
        weights = {name: values.tolist() for name, values in self.state_dict().items()}
        path.write_text(json.dumps({"names": self.names, "side": self.side, "weights": weights}))


class SquaresDetector(Adapter):
    gives = frozenset({"detections", "candidates"})

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.class_names = list(model.names)

    @property
    def blueprint(self):
        return {"side": self.model.side}

    def settings(self):
        return self.blueprint

    def candidates(self, images):
        box = torch.tensor([0.0, 0.0, self.model.side, self.model.side])
        boxes = box.expand(1, len(self.model.names), 4)
        return [Candidates(boxes, self.model(image)[None]) for image in images]

    def forward(self, images, targets=None, *, detect=True):
        detections = []
        for each in self.candidates(images):
            scores, columns = each.scores.detach().max(dim=1)
            detections.append({"boxes": each.boxes[:, 0], "scores": scores, "labels": columns + 1})
        return DetectorOutput(detections=detections)


def squares(*, num_classes, saved):
    return Squares([str(label) for label in range(1, num_classes)], saved.blueprint["side"])


def _adapt(model):
    return SquaresDetector(model) if isinstance(model, Squares) else None


def _read_file(path):
    if path.suffix != ".toy":
        return None
    stored = json.loads(path.read_text())
    return Checkpoint(
        state_dict={name: torch.tensor(values) for name, values in stored["weights"].items()},
        architecture="toy",
        class_names=stored["names"],
        blueprint={"side": stored["side"]},
    )


def _read_pickle(content, _path):
    if type(content).__name__ != "Squares":
        return None
    return Checkpoint(
        state_dict=weights_of(content),
        architecture="toy",
        class_names=content.names,
        blueprint={"side": content.side},
    )


def _export(detector):
    if not isinstance(detector, SquaresDetector):
        return None
    return Export(
        kind="a toy",
        suffixes=[".toy"],
        write=detector.model.save,
        usage=lambda path: f"json.load(open({str(path)!r}))",
    )


TOY = Family(
    library="tests",
    adapt=_adapt,
    read_file=_read_file,
    read_pickle=_read_pickle,
    export=_export,
)
