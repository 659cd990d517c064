"""The format of `results.json`, as typed values.

The evaluation fills these structs, and the report reads them. A stored file may be damaged or a
stranger's, so reading checks it against them, with the bounds that keep every later step finite.
"""

import shlex
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from mart.types import CLEAN

RESULTS_FORMAT = 1

# Whole numbers stay whole, so that they are shown as they were written.
Number = Annotated[int, Meta(ge=-(2**62), le=2**62)] | Annotated[float, Meta(ge=-1e100, le=1e100)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Side = Annotated[int, Meta(ge=1, le=2**31)]
Figure = Number | None  # None is undefined
Label = Annotated[str, Meta(pattern=r"^(-?[0-9]{1,20}|none)$")]
Settings = dict[str, Any]  # a part of a user's config, in plain values


class FigureDescription(Struct, frozen=True):
    """What the report needs to know of a figure, so that it need not know the figure itself.

    Attributes:
        key: What follows `test_metrics/` and the attack's name, such as `map_50`.
        label: A short phrase for readers.
        better: Which way a detector is better.
        group: Where it is shown. `summary` is every table of scores. The page has a table each for
            `threshold`, `errors`, `sizes` and `armory`. The keys of the figures of `classes` end in
            a class's name. A figure of any group can be compared and gated.
    """

    key: str
    label: str
    better: Literal["higher", "lower"]
    group: str


class Member(Struct, frozen=True):
    """One stage of an attack that runs several in turn."""

    objective: str
    gradients: Count


class PatchDescription(Struct, frozen=True, kw_only=True):
    """A patch that lies on each object of some classes.

    Attributes:
        size: Its side, as a share of the box's diagonal.
        views: How often each image is scored, each time with another turn, place and light.
        gradients: Those that the fit spent. It is 0 for a patch from a file, and for a control.
        width_cm: Its side in print, if that was given.
    """

    size: Number
    views: Side
    gradients: Count = 0
    width_cm: Number | None = None


class AttackDescription(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An attack's threat model, and what the self-checks need to know of its search.

    Attributes:
        kind: The threat model without its `eps`, such as `L-inf in the mask`.
        control: Whether it is a blind change, such as noise.
        draws: The EOT samples behind each gradient.
        gradient: `unmasked` if it uses BPDA.
        logit_scale: What it divides the detector's log-odds by.
        blind: Whether its gradients are those of another detector.
        members: The stages of a cascade, or the rounds of `standard`.
        version: That of `standard` or `standard_patch`. Figures of different ones don't compare.
        revision: The same for `transfer`, and for a cascade that holds any of these. Version 3 of
            `standard` had one too.
        adaptive: Whether it chooses its whole search by what the probe found, as `standard` does.
        max_gradients: The limit that `standard` was given, or None for its whole search.
        kinds, severities: Those of `corruptions`.
        classes, labels: What it aims at, by name and by label. Empty stands for all classes.
        hides: Whether it aims to lose objects at the threshold, and not to lower the mAP.
        patch: That of `standard_patch` or of a control of it. The objects of `labels` bear it.
        dead_in_fit: How many gradients of its fit were zero or not finite, if any, and of how many.
    """

    kind: str
    eps: Figure
    control: bool
    draws: Count | None = None
    gradient: str | None = None
    logit_scale: Number | None = None
    blind: bool = False
    members: list[Member] = []
    version: Count | None = None
    revision: Count | None = None
    adaptive: bool = False
    max_gradients: Count | UnsetType | None = UNSET
    kinds: list[str] = []
    severities: list[Count] = []
    classes: list[str] = []
    labels: list[int] = []
    hides: bool = False
    patch: PatchDescription | None = None
    dead_in_fit: tuple[Count, Count] | None = None


class AttackChecks(Struct, kw_only=True):
    """One attack's self-checks over all images: the largest change, and the sums of its work."""

    images: Count
    max_linf_levels: Number
    max_l2_levels: Number
    max_changed_share: Number
    max_depth_m: Number
    gradients: Number
    queries: Number
    float32_retries: Number
    dead_gradient_images: list[int | str]
    empty_mask_images: list[int | str]


class AttackResults(Struct, kw_only=True):
    """All that is stored of an attack, apart from its figures.

    Attributes:
        family: The name that it shares with the same attack at other budgets.
        progress: The mean objective at each step.
        progress_by_member: The same for each of `threat.members`.
    """

    family: str
    settings: Settings
    threat: AttackDescription
    checks: AttackChecks
    progress: list[Figure]
    progress_by_member: list[list[Figure]]


class ProbedDefense(Struct, kw_only=True):
    name: str
    gradient: Literal["true", "straight_through", "unmasked"]
    random: bool


class Probe(Struct, kw_only=True):
    """A stored `ProbeResult`, which explains the fields."""

    random: bool
    gradient: Literal["sound", "hidden", "useless", "absent"]
    agreement: float | None
    step_levels: Count
    cut_off: bool
    logit_scale: Number
    defenses: list[ProbedDefense]
    follows_detections: bool = False


class FalseFigureSign(Struct, frozen=True):
    """Why the figures of an attack may be false. Those of `clean` stand for all test figures."""

    attack: str
    reason: str


class SplitDescription(Struct, kw_only=True, omit_defaults=True):
    """Where a split came from. Only a test split that was scored has the last two fields."""

    root: str
    annotations: str | None
    annotations_sha256: str
    images: Count
    images_before_limit: Count
    boxes: Count
    value_range: tuple[float, float] | None
    synthetic: bool
    unlabelled: bool
    scored_images: Count | None = None
    pixels_sha256: str | None = None


class TrainingStage(Struct, kw_only=True):
    """Steps that were taken under the same `settings`, which have dotted keys."""

    first_step: Count
    last_step: Count
    max_steps: int
    weights: str | None
    settings: Settings


class BackboneWeights(Struct, frozen=True, kw_only=True):
    """The pretrained weights that a detector's backbone had before its first step of training."""

    name: str
    sha256: str


class WeightsDescription(Struct, kw_only=True):
    sha256: str
    started_from: str | None = None
    step: Count = 0
    recipe: list[TrainingStage] = []  # the oldest stage first
    backbone: BackboneWeights | None = None


class OwnCode(Struct, frozen=True, kw_only=True):
    """The user's own code in one part of a run.

    Attributes:
        sha256: A hash of the code alone, without its settings and weights.
        names: Those of the classes and functions. An installed package has only its own.
        git_commit: That of the repository that holds the code, if there is one.
        git_changed: Whether the code differs from that commit's.
    """

    sha256: str
    names: list[str]
    git_commit: str | None = None
    git_changed: bool = False


class ObjectCounts(Struct, kw_only=True):
    by_size: dict[str, Count]
    by_label: dict[Label, Count]


class FailureCounts(Struct, kw_only=True):
    """What became of the objects, clean and under each attack.

    Attributes:
        names: The classes' names, by label.
        counts: By attack: the objects `found`, `missed` and `lost`, and the `false` detections.
        confusion: By attack, true label and detected label. The label `none` stands for no object
            or no detection.
    """

    names: dict[str, str]
    objects: ObjectCounts
    counts: dict[str, dict[str, Number]]
    confusion: dict[str, dict[Label, dict[Label, Annotated[float, Meta(ge=0)]]]]


class ScoreFloor(Struct, frozen=True, kw_only=True):
    """The score below which a detector reports nothing.

    Attributes:
        source: Whether it is a setting of the detector, or the lowest score of its detections.
    """

    score: Number
    source: Literal["settings", "detections"]


class Change(Struct, kw_only=True):
    """One figure of one row, such as `map` under `standard`, before and after a hardening.

    Attributes:
        interval: The 95% interval of the difference, from a paired bootstrap.
        is_false: Whether either test shows a sign of a false figure in this row.
    """

    attack: str
    key: str
    before: Figure
    after: Figure
    difference: Figure
    interval: tuple[Figure, Figure]
    is_false: bool = False


class Hardening(Struct, kw_only=True):
    """The outcome of `experiment=harden`.

    Attributes:
        notes: Which weights were kept, and whatever else bears on the comparison or the export.
        exported: The name of the hardened detector's file or folder, in the run folder.
    """

    changes: list[Change]
    failure_signs: list[str]
    notes: list[str]
    exported: str


class Scores(Struct, kw_only=True):
    """The part of `results.json` that the gate reads: the figures, and whether to believe them.

    Attributes:
        metrics: The figures, under flat keys such as `test_metrics/pgd/map`.
        intervals: Their 95% intervals, under the same keys.
        counts: The numerator and denominator of each figure that is one count over another. Those
            of an attack in parts are sums over its parts.
        threshold: The score from which a detection counts as found or as false.
        false_figures: Those of the `warnings` that call figures false.
        recalled: By attack or part of one, the images whose outcome came from the journal.
    """

    format: int = RESULTS_FORMAT
    metrics: dict[str, Figure]
    intervals: dict[str, tuple[Figure, Figure]] = {}
    counts: dict[str, tuple[Count, Count]] = {}
    threshold: Number = 0.5  # the releases that didn't store it had no other
    figures: list[FigureDescription]
    attacks: dict[str, AttackResults] = {}
    probe: Probe | None = None
    recalled: dict[str, Count] = {}
    warnings: list[str]
    false_figures: list[FalseFigureSign]

    @property
    def has_test(self) -> bool:
        return "test_metrics/map" in self.metrics

    def figures_in(self, group: str) -> list[FigureDescription]:
        return [figure for figure in self.figures if figure.group == group]


class RunResults(Scores, kw_only=True):
    """The whole of `results.json`. docs/metrics.md explains each key."""

    intervals: dict[str, tuple[Figure, Figure]]
    why_no_interval: dict[str, str]
    task_name: Any  # as the user gave it
    tags: list[Any]
    command: str
    seed: int
    device: str
    ranks: int
    precision: str
    numerics: dict[str, float | int | bool | None]
    model: Settings  # its `name`, and the settings that it was built with
    class_names: list[str | None]
    defense: Settings
    metric: str
    weights: WeightsDescription
    data: dict[str, SplitDescription]
    history: dict[str, list[tuple[Number, Figure]]]
    versions: dict[str, str]
    attacks: dict[str, AttackResults]
    recalled_outcomes: Count
    detection_limit: Count
    diagnosis: FailureCounts | None
    precision_at_recall: dict[str, list[Figure]]
    recall_at_threshold: dict[str, list[Figure]] = {}  # at the thresholds 0, 0.01, ... 1
    score_floor: ScoreFloor | None = None
    time_budget_seconds: dict[str, Number]
    attack_seconds: dict[str, Number] = {}  # by attack, but for those that the journal helped
    own_code: dict[str, OwnCode] = {}  # of `detector`, `defense` and `attack/<family>`
    throughput: dict[str, Figure] = {}  # the speed monitor's, under the keys of its logs
    repeat: dict[str, str] = {}  # the commands for `training` and `test`; RUN is the folder
    hardening: Hardening | UnsetType = UNSET

    @property
    def is_synthetic(self) -> bool:
        return any(split.synthetic for split in self.data.values())

    def __post_init__(self) -> None:
        """Check what the types can't say."""
        shlex.split(self.command)  # raises at a quote that is never closed
        if "name" not in self.model:
            raise ValueError("the model has no name")
        if any((low is None) != (high is None) for low, high in self.intervals.values()):
            raise ValueError("an interval has only one bound")
        if not self.has_test:
            return
        test = self.data.get("test")
        if test is None or test.scored_images is None or test.pixels_sha256 is None:
            raise ValueError("the data lacks the scored test split")
        if self.diagnosis is not None:
            for name in (CLEAN, *self.attacks):
                if name not in self.diagnosis.counts or name not in self.diagnosis.confusion:
                    raise ValueError(f"the diagnosis lacks {name}")
