"""An ONNX file that torchvision or ultralytics exported, as a `Detector` without gradients."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mart.detectors.adapter import Adapter, Blueprint, Settings, require_colours
from mart.detectors.adapters.letterbox import MOST_DETECTIONS, YOLO_VAL_NOTE
from mart.detectors.adapters.outputs import as_output
from mart.detectors.adapters.ultralytics.exported import ExportedModel, UnknownLayoutError
from mart.detectors.registry import Family
from mart.errors import UserError
from mart.storage.checkpoints import MOST_SIDE, Checkpoint
from mart.types import Detections, DetectorOutput, Target

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxDetector(Adapter):
    """Runs on the CPU, an image at a time. Its one weight, `graph`, is the file's bytes.

    A file of ultralytics has notes with its task, names and size, and `ExportedModel` reads it. Any
    other file is taken for torchvision's, which resizes by itself and gives final detections.

    Args:
        first_label: As `Adapter` describes it. Labels without a name are dropped.
    """

    gives = frozenset({"detections"})
    has_hidden_head = True

    def __init__(self, graph: Tensor, first_label: int | None = None) -> None:
        super().__init__()
        self.model = nn.Module()
        self.model.register_buffer("graph", graph)
        self._session = _open(graph.numpy().tobytes())
        notes = self._session.get_modelmeta().custom_metadata_map
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _DTYPES or len(inputs[0].shape) not in (3, 4):
            raise self._unknown_layout()
        # The input's sides, with None for a dynamic one.
        self._shape = [side if isinstance(side, int) else None for side in inputs[0].shape]
        self._exported: ExportedModel | None = None
        self.first_label = 1
        if "task" in notes and "imgsz" in notes:
            try:
                self._exported = ExportedModel(notes, self._shape[-3:], self._run)
            except UnknownLayoutError:
                raise self._unknown_layout() from None
            self.class_names = [*self._exported.class_names]
        else:
            self._require_torchvision_layout()
            self.first_label = first_label

    def _require_torchvision_layout(self) -> None:
        if self._shape[-3] not in (3, None):
            raise self._unknown_layout()
        example = [side or 64 for side in self._shape[-2:]]
        if max(example) > MOST_SIDE:
            raise UserError(
                f"The ONNX model asks for an imgsz of {example}, and the limit is {MOST_SIDE:,}."
            )
        self._as_torchvision(torch.zeros(3, *example))

    @property
    def class_count(self) -> int | None:
        return len(self._exported.class_names) if self._exported else None

    @property
    def detection_limit(self) -> int | None:
        return MOST_DETECTIONS if self._exported else None

    @property
    def preprocessing_note(self) -> str | None:
        return YOLO_VAL_NOTE if self._exported and not self._exported.is_rt_detr else None

    @property
    def blueprint(self) -> Blueprint | None:
        return {"first_label": self.first_label}

    def settings(self) -> Settings:
        return {"first_label": 0} if self.first_label == 0 else {}

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        find = self._exported.detect if self._exported else self._as_torchvision
        found = [find(image.detach().cpu()) for image in images]
        return as_output(found, images, self.class_names)

    def _as_torchvision(self, image: Tensor) -> Detections:
        height, width = self._shape[-2:]
        if height not in (None, image.shape[1]) or width not in (None, image.shape[2]):
            raise UserError(
                f"The ONNX model takes pictures of {width}x{height}, and one is "
                f"{image.shape[2]}x{image.shape[1]}. Export it with dynamic_axes for both sides."
            )
        # Its models differ in the order of these three. Masks and keypoints follow them.
        found = {}
        for each in self._run(image)[:3]:
            if each.ndim == 1:
                found["scores" if each.is_floating_point() else "labels"] = each
            elif each.shape[1:] == (4,):
                found["boxes"] = each
        if len(found) < 3:
            raise self._unknown_layout()
        return self._named(found)

    def _named(self, found: Detections) -> Detections:
        """Turn the file's labels into ours, and drop those without a name."""
        if self.first_label is None and (found["scores"][found["labels"] == 0] > 0.5).any():
            raise UserError(
                "The ONNX model uses its label 0 as a class. Give the data as a "
                "mart.data.CocoDetection, or wrap it in a function that adds 1 to its labels."
            )
        labels = found["labels"] + (self.first_label == 0)
        kept = labels > 0
        if self.first_label is not None and self.class_names:
            kept &= labels <= len(self.class_names)
        return {key: values[kept] for key, values in {**found, "labels": labels}.items()}

    def _run(self, image: Tensor) -> list[Tensor]:
        (source,) = self._session.get_inputs()
        if len(self._shape) == 4:
            image = image.expand(self._shape[0] or 1, -1, -1, -1)
        pixels = np.ascontiguousarray(image.numpy(), _DTYPES[source.type])
        return [torch.as_tensor(each) for each in self._session.run(None, {source.name: pixels})]

    def _unknown_layout(self) -> UserError:
        inputs, outputs = (
            ", ".join(f"{each.name} {each.shape}" for each in side)
            for side in (self._session.get_inputs(), self._session.get_outputs())
        )
        return UserError(
            f"The ONNX model takes {inputs} and gives {outputs}, which is no detector as "
            "torchvision or ultralytics exports it. Write a function that runs it and turns a list "
            "of images into a list of dicts with boxes, scores and labels. Give that to "
            "mart.evaluate, or return it from model=python model.factory=."
        )


def _open(graph: bytes) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError('An ONNX model needs an extra: pip install ".[onnx]"') from error
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # fatal errors only
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its own kinds derive from nothing narrower
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"The ONNX model can't be opened ({cause}). It must be one whole file: if its weights "
            "lie beside it, export it with external_data=False."
        ) from error


def _read_file(path: Path) -> Checkpoint | None:
    if path.suffix.lower() != ".onnx":
        return None
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}.")
    graph = torch.from_numpy(np.fromfile(path, dtype=np.uint8))
    return Checkpoint(state_dict={"graph": graph}, architecture="onnx")


def _adapt(model: object) -> Adapter | None:
    if not isinstance(model, str | Path):
        return None
    saved = _read_file(Path(model).expanduser())
    return None if saved is None else onnx_model(saved=saved)


def onnx_model(*, channels: int = 3, saved: Checkpoint | None = None) -> OnnxDetector:
    """Open the ONNX file that `weights=` names, which arrives as `saved`."""
    require_colours("onnx", channels)
    if saved is None or "graph" not in saved.state_dict:
        raise UserError("model=onnx needs the file: weights=model.onnx.")
    first_label = (saved.blueprint or {}).get("first_label")
    return OnnxDetector(saved.state_dict["graph"], first_label if first_label in (0, 1) else None)


def _export(detector: Adapter) -> None:
    if isinstance(detector, OnnxDetector):
        raise UserError(
            "An ONNX model is exported already, and mart never changes it. Use the file as it is."
        )


ONNX = Family(library="onnxruntime", adapt=_adapt, read_file=_read_file, export=_export)
