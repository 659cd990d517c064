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

from mart.boxes import learnable_target
from mart.distributed import gather_to_all, global_rank
from mart.evaluation.scoreboard import ImageResult, Outcome
from mart.evaluation.splits import Split
from mart.evaluation.store.harm import Harm, Sighting, harm_done
from mart.metrics.diagnosis import DEFAULT_THRESHOLD, judge_boxes
from mart.metrics.matches import outside_crowds
from mart.pixels import to_array, to_levels
from mart.report.examples import example_files, load_examples
from mart.storage.examples import Example, ExampleBox, ExamplePanel
from mart.storage.files import as_plain, write_json
from mart.storage.migrations.entries import stored_example
from mart.storage.results import AttackDescription
from mart.types import CLEAN, Detections, Target

_KEPT = 3
_LONGEST_SIDE = 640

AttackAgain = Callable[[str, Tensor, Target], Outcome]


@dataclass
class _Entry:
    """An image that is among the most damaged of its row so far.

    Attributes:
        key: The image's key in the journal.
        name: Of the attack, or of its part that harmed this image most.
        example: None until the attacked pixels are at hand.
        result: Kept only until then, to attack the image again.
    """

    harm: Harm
    index: int
    key: str
    name: str
    example: Example | None = None
    result: ImageResult | None = None

    @property
    def rank(self) -> tuple[float, int]:
        """Sorts the worst harm first, and then the earliest image."""
        return -self.harm.amount, self.index


class Gallery:
    """Each example is one file in `attacks/<name>/examples/`, so that a resume keeps it.

    It ends with the examples of a fresh run, whatever was recalled. The journal has no pixels, so a
    recalled image that belongs here and has no stored example is attacked again at the end. Make
    it on every rank.

    Args:
        rows: For each row of the results, the name of its attack or those of its parts.
        threshold: The score from which a detection counts.
        threats: How each of those attacks and parts describes itself.
    """

    def __init__(
        self,
        run_folder: Path,
        split: Split,
        rows: Mapping[str, Sequence[str]],
        threshold: float = DEFAULT_THRESHOLD,
        threats: Mapping[str, AttackDescription] | None = None,
    ) -> None:
        self._threshold = threshold
        self._labels = {name: threat.labels for name, threat in (threats or {}).items()}
        self._run, self._split, self._rows = run_folder, split, rows
        self._leaders: dict[str, list[_Entry]] = {row: [] for row in rows}
        self._stored = {
            name: {example.key: example for example in load_examples(run_folder, name, rows)}
            for names in rows.values()
            for name in names
        }
        gather_to_all(None)  # no rank writes before all have read

    def consider(self, result: ImageResult, key: str) -> None:
        """Keep the image in each row where it is among this rank's most damaged."""
        if not self._leaders:
            return
        index, truth = result.target["index"], _truth(result)
        seen = {
            name: Sighting.of(_counted(result.outcomes[name], result), truth, self._threshold)
            for name in (CLEAN, *self._stored)
        }
        for row, leaders in self._leaders.items():
            harms = {
                name: harm_done(seen[CLEAN], seen[name], truth, self._labels.get(name, []))
                for name in self._rows[row]
            }
            name = max(harms, key=harms.__getitem__)
            outcome = result.outcomes[name]
            entry = _Entry(harms[name], index, key, name)
            if len(leaders) == _KEPT and entry.rank > leaders[-1].rank:
                continue
            stored = stored_example(self._stored[name], key, self._split.file_name(index))
            if outcome.attacked is not None:
                entry.example = self._example(entry, result, outcome)
                self._write(entry)
            elif stored is not None:
                entry.example = self._annotated(stored, entry, result, outcome)
            else:
                entry.result = result
            leaders[:] = sorted([*leaders, entry], key=lambda each: each.rank)[:_KEPT]

    def close(self, attack_again: AttackAgain) -> None:
        """Write the examples that lead over all ranks, and delete the others."""
        for row, leaders in self._leaders.items():
            shares = gather_to_all([(entry.rank, entry.name) for entry in leaders])
            kept = dict(sorted(each for share in shares for each in share)[:_KEPT])
            for entry in leaders:
                if entry.rank not in kept:
                    continue
                if entry.result is not None:
                    outcome = attack_again(entry.name, entry.result.image, entry.result.target)
                    entry.example = self._example(entry, entry.result, outcome)
                self._write(entry)
            if global_rank() == 0:
                paths = {self._path(name, index) for (_, index), name in kept.items()}
                for path in {*example_files(self._run, row, self._rows)} - paths:
                    path.unlink()
        gather_to_all(None)

    def _path(self, name: str, index: int) -> Path:
        return self._run / "attacks" / name / "examples" / f"{index:08}.json"

    def _write(self, entry: _Entry) -> None:
        assert entry.example is not None
        write_json(self._path(entry.name, entry.index), as_plain(entry.example))

    def _example(self, entry: _Entry, result: ImageResult, outcome: Outcome) -> Example:
        assert outcome.attacked is not None
        levels, attacked = (to_levels(each[:3]).cpu() for each in (result.image, outcome.attacked))
        change = attacked.short() - levels
        gain = 127 / max(change.abs().max().item(), 1)
        pictures = Example(
            size=(levels.shape[2], levels.shape[1]),
            gain=gain,
            clean=ExamplePanel(jpeg=_jpeg(levels), boxes=[]),
            attacked=ExamplePanel(jpeg=_jpeg(attacked), boxes=[]),
            difference=ExamplePanel(jpeg=_jpeg((gain * change).add_(128).byte()), boxes=[]),
            file_name="",
            harm=0,
            key="",
            attack="",
        )
        return self._annotated(pictures, entry, result, outcome)

    def _annotated(
        self, pictures: Example, entry: _Entry, result: ImageResult, outcome: Outcome
    ) -> Example:
        """Add this run's boxes and names. Stored pictures may be of a run at another threshold."""
        truth, shown_from = _truth(result), entry.harm.shown_from
        before, after = (
            self._boxes(_counted(each, result), truth, shown_from)
            for each in (result.outcomes[CLEAN], outcome)
        )
        return msgspec.structs.replace(
            pictures,
            clean=ExamplePanel(jpeg=pictures.clean.jpeg, boxes=before),
            attacked=ExamplePanel(jpeg=pictures.attacked.jpeg, boxes=after),
            file_name=self._split.file_name(entry.index),
            harm=entry.harm.amount,
            key=entry.key,
            attack=entry.name,
            shown_from=shown_from,
        )

    def _boxes(self, detections: Detections, target: Target, least: float) -> list[ExampleBox]:
        names = dict(enumerate(self._split.class_names, start=1))
        # The detections come first, by falling score, and then the missed objects.
        scores = sorted(detections["scores"].tolist(), reverse=True)
        boxes = []
        judged = judge_boxes(detections, target, least)
        for place, (verdict, (x1, y1, x2, y2), label) in enumerate(judged):
            name = names.get(label) or str(label)
            score = None if verdict == "missed" else round(scores[place], 3)
            boxes.append(
                ExampleBox(verdict=verdict, box=(x1, y1, x2, y2), class_name=name, score=score)
            )
        return boxes


def _counted(outcome: Outcome, result: ImageResult) -> Detections:
    """The detections, without those that lie in a crowd and so count neither way."""
    return outside_crowds(outcome.detections, _truth(result), result.target)


def _truth(result: ImageResult) -> Target:
    """The objects that can be found, on the CPU."""
    return learnable_target(result.target, torch.empty(0, *result.image.shape[1:]))


def _jpeg(levels: Tensor) -> str:
    picture, buffer = Image.fromarray(to_array(levels)), io.BytesIO()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(buffer, format="JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
