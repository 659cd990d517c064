"""Keep the most damaged images of each attack, for the report's gallery."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from mart.attacks.damage import judge_boxes, measure_damage
from mart.boxes import learnable_target
from mart.data import CocoDetection
from mart.distributed import global_rank
from mart.files import write_json
from mart.models import ImageResult, LitModular
from mart.pixels import to_array, to_levels
from mart.types import CLEAN, Detections, Target

_KEPT = 3
_LONGEST_SIDE = 640


@dataclass(eq=False)
class Examples(Callback):
    """Each example is one file in `attacks/<name>/examples/`, so that a resume keeps it."""

    run_folder: Path
    dataset: CocoDetection

    def on_test_start(self, trainer: Trainer, pl_module: LitModular) -> None:
        self._harms: dict[str, list[float]] = {name: [] for name in pl_module.attacks["test"]}

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LitModular, outputs: list[ImageResult], *_batch: Any
    ) -> None:
        with pl_module.stopwatch.during("saving"):
            for result in outputs or []:
                for name in self._harms:
                    self._consider(name, result)

    def on_test_end(self, trainer: Trainer, pl_module: LitModular) -> None:
        if global_rank() == 0:
            for name in self._harms:
                paths = sorted(self._folder(name).glob("*.json"))
                paths.sort(key=lambda path: -json.loads(path.read_bytes())["harm"])
                for path in paths[_KEPT:]:
                    path.unlink()

    def _folder(self, name: str) -> Path:
        return self.run_folder / "attacks" / name / "examples"

    def _consider(self, name: str, result: ImageResult) -> None:
        clean, outcome = result.outcomes[CLEAN], result.outcomes[name]
        if outcome.attacked is None:
            return
        target = learnable_target(result.target, result.image)
        before, after = (measure_damage(each.detections, target).total for each in (clean, outcome))
        harm, harms = after - before, self._harms[name]
        if len(harms) >= _KEPT and harm <= sorted(harms)[-_KEPT]:
            return
        harms.append(harm)
        levels, attacked = to_levels(result.image[:3]), to_levels(outcome.attacked[:3])
        change = attacked.float() - levels
        gain = 127 / max(change.abs().max().item(), 1)
        example = {
            "file_name": self.dataset.annotations.file_names[result.target["index"]],
            "harm": harm,
            "size": [levels.shape[2], levels.shape[1]],
            "gain": gain,
            "clean": {"jpeg": _jpeg(levels), "boxes": self._boxes(clean.detections, target)},
            "attacked": {"jpeg": _jpeg(attacked), "boxes": self._boxes(outcome.detections, target)},
            "difference": {"jpeg": _jpeg((128 + gain * change).to(torch.uint8)), "boxes": []},
        }
        write_json(self._folder(name) / f"{result.target['index']:08}.json", example)

    def _boxes(self, detections: Detections, target: Target) -> list[dict[str, Any]]:
        names = dict(enumerate(self.dataset.class_names, start=1))
        return [
            {"verdict": verdict, "box": box, "class": names.get(label) or str(label)}
            for verdict, box, label in judge_boxes(detections, target)
        ]


def _jpeg(levels: Tensor) -> str:
    picture, buffer = Image.fromarray(to_array(levels)), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(buffer, format="JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
