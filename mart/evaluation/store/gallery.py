"""Keep the most damaged images of each attack, for the report's gallery."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from PIL import Image
from torch import Tensor

from mart.attacks.search.damage import measure_damage
from mart.boxes import learnable_target
from mart.distributed import gather_to_all, global_rank
from mart.evaluation.scoreboard import ImageResult, Outcome
from mart.evaluation.splits import Split
from mart.metrics.diagnosis import judge_boxes
from mart.metrics.matches import outside_crowds
from mart.pixels import to_array, to_levels
from mart.report.examples import example_files, load_examples
from mart.storage.files import write_json
from mart.storage.results import Example, ExampleBox, ExamplePanel, as_plain
from mart.types import CLEAN, Detections, Target

_KEPT = 3
_LONGEST_SIDE = 640

AttackAgain = Callable[[str, Tensor, Target], Outcome]


@dataclass
class _Entry:
    rank: tuple[float, int]  # the worst harm first, and then the earliest image
    key: str
    name: str  # of the attack, or of its part that harmed this image most
    example: Example | None
    unpictured: ImageResult | None  # recalled from the journal, which has no pixels


class Gallery:
    """Each example is one file in `attacks/<name>/examples/`, so that a resume keeps it.

    Make it on every rank. It ends with the examples of a fresh run, whatever was recalled.
    """

    def __init__(self, run_folder: Path, split: Split, rows: Mapping[str, Sequence[str]]) -> None:
        self._run, self._split = run_folder, split
        self._parts = rows
        self._leaders: dict[str, list[_Entry]] = {whole: [] for whole in self._parts}
        self._earlier = {
            (name, example.key): example
            for parts in self._parts.values()
            for name in parts
            for example in load_examples(run_folder, name)
        }
        gather_to_all(None)  # no rank writes before all have read

    def consider(self, result: ImageResult, key: str) -> None:
        if not self._leaders:
            return
        index, truth = result.target["index"], _truth(result)
        damage = {
            name: measure_damage(_counted(outcome, result), truth).total
            for name, outcome in result.outcomes.items()
        }
        for whole, leaders in self._leaders.items():
            name = max(self._parts[whole], key=damage.__getitem__)
            outcome = result.outcomes[name]
            entry = _Entry((damage[CLEAN] - damage[name], index), key, name, None, None)
            if len(leaders) == _KEPT and entry.rank > leaders[-1].rank:
                continue
            if outcome.attacked is not None:
                entry.example = self._example(entry, result, outcome)
                self._write(entry)
            else:
                known = (self._earlier.get((name, k)) for k in (key, self._split.file_name(index)))
                entry.example = next(filter(None, known), None)
                entry.unpictured = None if entry.example else result
            leaders[:] = sorted([*leaders, entry], key=lambda each: each.rank)[:_KEPT]

    def close(self, attack_again: AttackAgain) -> None:
        for whole, leaders in self._leaders.items():
            shares = gather_to_all([(entry.rank, entry.name) for entry in leaders])
            kept = dict(sorted(each for share in shares for each in share)[:_KEPT])
            for entry in (entry for entry in leaders if entry.rank in kept):
                if (result := entry.unpictured) is not None:
                    outcome = attack_again(entry.name, result.image, result.target)
                    entry.example = self._example(entry, result, outcome)
                self._write(entry)
            if global_rank() == 0:
                paths = {self._path(name, index) for (_, index), name in kept.items()}
                for path in {*example_files(self._run, whole)} - paths:
                    path.unlink()
        gather_to_all(None)

    def _path(self, name: str, index: int) -> Path:
        return self._run / "attacks" / name / "examples" / f"{index:08}.json"

    def _write(self, entry: _Entry) -> None:
        assert entry.example is not None
        negative_harm, index = entry.rank
        # One from an earlier run gets this run's names.
        example = msgspec.structs.replace(
            entry.example,
            file_name=self._split.file_name(index),
            harm=-negative_harm,
            key=entry.key,
            attack=entry.name,
        )
        write_json(self._path(entry.name, index), as_plain(example))

    def _example(self, entry: _Entry, result: ImageResult, outcome: Outcome) -> Example:
        assert outcome.attacked is not None
        levels, attacked = (to_levels(each[:3]).cpu() for each in (result.image, outcome.attacked))
        change = attacked.short() - levels
        gain = 127 / max(change.abs().max().item(), 1)
        truth = _truth(result)
        before, after = (_counted(each, result) for each in (result.outcomes[CLEAN], outcome))
        negative_harm, index = entry.rank
        return Example(
            size=(levels.shape[2], levels.shape[1]),
            gain=gain,
            clean=ExamplePanel(jpeg=_jpeg(levels), boxes=self._boxes(before, truth)),
            attacked=ExamplePanel(jpeg=_jpeg(attacked), boxes=self._boxes(after, truth)),
            difference=ExamplePanel(jpeg=_jpeg((gain * change).add_(128).byte()), boxes=[]),
            file_name=self._split.file_name(index),
            harm=-negative_harm,
            key=entry.key,
            attack=entry.name,
        )

    def _boxes(self, detections: Detections, target: Target) -> list[ExampleBox]:
        names = dict(enumerate(self._split.class_names, start=1))
        # The detections come first, by falling score, and then the missed objects.
        scores = sorted(detections["scores"].tolist(), reverse=True)
        boxes = []
        for place, (verdict, (x1, y1, x2, y2), label) in enumerate(judge_boxes(detections, target)):
            name = names.get(label) or str(label)
            score = None if verdict == "missed" else round(scores[place], 3)
            boxes.append(
                ExampleBox(verdict=verdict, box=(x1, y1, x2, y2), class_name=name, score=score)
            )
        return boxes


def _counted(outcome: Outcome, result: ImageResult) -> Detections:
    return outside_crowds(outcome.detections, _truth(result), result.target)


def _truth(result: ImageResult) -> Target:
    """The objects that can be found, on the CPU."""
    return learnable_target(result.target, torch.empty(0, *result.image.shape[1:]))


def _jpeg(levels: Tensor) -> str:
    picture, buffer = Image.fromarray(to_array(levels)), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(buffer, format="JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
