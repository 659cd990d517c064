"""One stage's metrics: the clean images, and each attack beside them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from mart.attacks.probe.result import ProbeResult
from mart.distributed import from_rank_zero, gather_states
from mart.errors import warn
from mart.evaluation.parts import Parts
from mart.metrics import DetectionMetric, flatten_metrics
from mart.metrics.average_precision import COCO_LIMIT, MeanAveragePrecision, detection_limit_for
from mart.metrics.diagnosis import DEFAULT_THRESHOLD, Diagnosis, diagnose
from mart.metrics.figures import FIGURES
from mart.metrics.figures.base import MatchedSet, compute_figures
from mart.metrics.matches import match
from mart.metrics.ratios import Ratio
from mart.metrics.records import Array, Records
from mart.runtime.randomness import image_number
from mart.storage.attack_records import ImageChecks, ImageLog
from mart.storage.results import AttackDescription
from mart.types import CLEAN, Detections, Figures, Target


@dataclass
class Outcome:
    """What the detector saw in one image, clean or under one attack.

    Attributes:
        checks: The attack's self-checks on this image.
        progress: Its objective at each step.
        attacked: The attacked image. It is None if clean, or if recalled from a journal.
    """

    detections: Detections
    checks: ImageChecks = field(default_factory=ImageChecks)
    progress: list[float] = field(default_factory=list)
    attacked: Tensor | None = None


@dataclass
class ImageResult:
    """One finished image. A validation or test step gives these to its callbacks."""

    image: Tensor
    target: Target
    outcomes: dict[str, Outcome]


class Scoreboard:
    """Collects a stage's outcomes on every rank, and scores them at its end.

    The dictionaries are keyed by an attack's name, or by `CLEAN`. `close` fills `records`,
    `attack_logs`, `diagnoses` and `ratios` for all ranks' images, on rank 0 alone.

    Attributes:
        parts: Which names are parts of one attack, and share a row. By default none is.
        threshold: The score from which a detection counts as found or as false.
        records: The detections and the truth.
        attack_logs: Each image's self-checks and progress. Training keeps none.
        diagnoses: In a test, which objects were found and which detections are false.
        ratios: In a test, the figures that can be resampled from their counts, by row and key.
            Those of an attack in parts have the sums of its parts' counts.
        probe_result, descriptions: What the probe found, and how each attack describes itself.
        attack_seconds: In a test, the time of each row that took nothing from the journal.
        detection_limit: The detections of a class that count in an image. It starts as the
            metric's own, and `close` raises it on rank 0 to what the scored images need.
    """

    def __init__(
        self,
        stage: str,
        attack_names: Iterable[str],
        metric: Callable[[], DetectionMetric],
        parts: Parts | None = None,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> None:
        self.stage = stage
        self.threshold = threshold
        self.metrics = {name: metric() for name in (CLEAN, *attack_names)}
        self._least_limit: int = getattr(self.metrics[CLEAN], "max_detections", None) or COCO_LIMIT
        self.detection_limit = self._least_limit
        self.parts = parts or Parts()
        self.records: dict[str, Records] = {}
        self.attack_logs: dict[str, list[ImageLog]] = {}
        self.diagnoses: dict[str, Diagnosis] = {}
        self.ratios: dict[str, dict[str, Ratio]] = {}
        self.probe_result: ProbeResult | None = None
        self.descriptions: dict[str, AttackDescription] = {}
        self.attack_seconds: dict[str, float] = {}
        # This rank's logs, each after its attack's name and its image's number.
        self._own_logs: list[tuple[str, int, ImageLog]] = []

    def add(self, name: str, target: Target, outcome: Outcome) -> None:
        """Take one image's outcome under the attack of this name, or under `CLEAN`."""
        number = image_number(target)
        scored = target
        if "image_id" in target or "index" in target:
            scored = {**target, "image_id": number}
        self.metrics[name].update([outcome.detections], [scored])
        self.metrics[name].compact()
        if outcome.checks or name != CLEAN:
            given = target.get("image_id")
            image_id = given if isinstance(given, str) else number
            log = ImageLog(image_id=image_id, checks=outcome.checks, progress=outcome.progress)
            self._own_logs.append((name, number, log))

    @property
    def float32_retries(self) -> int:
        """The passes that half precision failed, over all images."""
        logs = (log for own in self.attack_logs.values() for log in own)
        return sum(log["checks"].get("float32_retries", 0) for log in logs)

    def close(self) -> Figures:
        """Score what was added on all ranks, give each the flat figures, and start afresh."""
        figures: dict[str, Figures] = {}
        for name, metric in self.metrics.items():
            records = metric.gather()
            if records is not None and name == CLEAN:
                self._fit_limit_to(records)
            scores = metric.share_score(records)
            metric.reset()
            if records is not None:
                self.records[name] = records
            figures[name] = flatten_metrics(scores)
        if self.stage != "training":
            self._gather_logs()
        of_rows: dict[str, Figures] = {}
        if self.stage == "test":
            of_names, of_rows = from_rank_zero(self._test_figures())
            for name, own in of_names.items():
                figures[name] |= own
        elif self.stage == "validation" and len(self.metrics) > 1:
            for name, recall in from_rank_zero(self._recalls()).items():
                figures[name]["recall"] = recall
        rows = self.parts.pooled_figures(figures)
        for row, own in of_rows.items():
            rows[row] |= own
        return flatten_metrics({**rows.pop(CLEAN), **rows}, f"{self.stage}_metrics")

    def at_stake(self, name: str) -> Array:
        """Give (M,) bool, the objects whose loss counts: those that bear the patch, or else all."""
        clean, threat = self.records[CLEAN], self.descriptions.get(name)
        if threat is None or threat.patch is None or not threat.labels:
            return clean.is_object
        return np.asarray(clean.is_object & np.isin(clean.truth_labels, threat.labels))

    def _gather_logs(self) -> None:
        """Give rank 0 all ranks' logs, in an order that doesn't depend on the ranks."""
        ranks = gather_states(self._own_logs, rank=0) or []
        entries = [entry for own in ranks for entry in own]
        self.attack_logs = {name: [] for name in self.metrics}
        for name, _, log in sorted(entries, key=lambda entry: entry[1]):
            self.attack_logs[name].append(log)
        self._own_logs = []

    def _fit_limit_to(self, clean: Records) -> None:
        """Set one limit for the clean images and all attacks, since they have the same truth."""
        most_objects, most_found = clean.most_objects(), clean.detection_counts.max(initial=0)
        self.detection_limit = self._least_limit
        if most_objects > COCO_LIMIT:
            self.detection_limit = max(self._least_limit, detection_limit_for(most_objects))
        for metric in self.metrics.values():
            if isinstance(metric, MeanAveragePrecision):
                metric.max_detections = self.detection_limit
        is_capped = most_found == self._least_limit and most_objects > most_found
        if self.stage == "test" and is_capped:
            warn(
                f"An image has {most_objects} objects, but the detector gives at most {most_found} "
                "detections. The figures are this detector's own: its limit caps its recall."
            )

    def _recalls(self) -> Figures:
        """The share of the objects that is found at the threshold, which a patch aims to lower."""
        recalls = {}
        for name, records in self.records.items():
            found = diagnose(records, self.detection_limit, self.threshold).found[records.is_object]
            recalls[name] = float(found.mean()) if len(found) else np.nan
        return recalls

    def _test_figures(self) -> tuple[dict[str, Figures], dict[str, Figures]]:
        """Compute the figures that only a test has: all by name, and the ratios by row too."""
        labels = {label for each in self.records.values() for label in each.labels().tolist()}
        numbered = {label: str(label) for label in sorted(labels)}
        figures, ratios = {}, {}
        for name, records in self.records.items():  # the clean images come first
            matches = match(records, self.detection_limit)
            self.diagnoses[name] = diagnose(records, threshold=self.threshold, matches=matches)
            matched = MatchedSet(
                records,
                self.detection_limit,
                matches,
                class_names=self.metrics[name].class_names or numbered,
                diagnosis=self.diagnoses[name],
                clean=self.diagnoses[CLEAN],
                at_stake=self.at_stake(name),
            )
            values = compute_figures(FIGURES, matched)
            figures[name] = _as_floats(values)
            ratios[name] = {key: each for key, each in values.items() if isinstance(each, Ratio)}
        self.ratios = self.parts.pooled(ratios, _summed)
        return figures, {row: _as_floats(own) for row, own in self.ratios.items()}


def _as_floats(values: Mapping[str, float | Ratio]) -> Figures:
    return {key: float(value) for key, value in values.items()}


def _summed(parts: list[dict[str, Ratio]]) -> dict[str, Ratio]:
    shared_keys = [key for key in parts[0] if all(key in part for part in parts)]
    return {key: parts[0][key].summed([part[key] for part in parts]) for key in shared_keys}
