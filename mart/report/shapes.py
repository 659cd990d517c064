"""What the report reads of a run's files. A stored file is checked against this before any use.

Keys that an earlier release didn't write are not required, and other keys are let through.
"""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from mart.errors import UserError
from mart.types import CLEAN

Number = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Side = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Figure = Number | None
Label = Annotated[str, msgspec.Meta(pattern=r"^(-?[0-9]{1,20}|none)$")]


class _Checks(TypedDict):
    images: Count
    max_linf_levels: Number
    max_l2_levels: Number
    max_changed_share: Number
    gradients: Number
    queries: NotRequired[Number]
    dead_gradient_images: list[int | str]
    empty_mask_images: list[int | str]


class _Member(TypedDict):
    objective: str
    gradients: Count


class _Threat(TypedDict):
    kind: str
    eps: Figure
    control: bool
    draws: NotRequired[Count]
    logit_scale: NotRequired[Number]
    version: NotRequired[Count | None]
    revision: NotRequired[Count | None]
    members: NotRequired[list[_Member]]
    kinds: NotRequired[list[str]]
    severities: NotRequired[list[Count]]


class _FirstSettings(TypedDict, total=False):
    """What stands for the threat in release 0.1.0."""

    eps: Figure
    size: Number
    depth_eps_m: Figure
    version: Count


class _Attack(TypedDict):
    family: str
    settings: dict[str, Any]
    threat: NotRequired[_Threat]
    checks: _Checks
    progress: list[Figure]
    progress_by_member: NotRequired[list[list[Figure]]]


class _Defense(TypedDict):
    name: str
    gradient: Literal["true", "straight_through", "unmasked"]


class _Probe(TypedDict):
    random: bool
    gradient: Literal["sound", "hidden", "useless", "absent"]
    logit_scale: Number
    defenses: list[_Defense]


class _Split(TypedDict):
    root: str
    annotations: str | None
    annotations_sha256: str
    images: Count
    synthetic: bool
    images_before_limit: NotRequired[Count]


class _Scored(TypedDict):
    scored_images: Count
    pixels_sha256: str


class _Stage(TypedDict):
    first_step: Count
    last_step: Count
    weights: Any
    settings: dict[str, Any]


class _Weights(TypedDict):
    sha256: str
    step: Count
    recipe: NotRequired[list[_Stage]]


class _Model(TypedDict):
    name: str | None
    detections_per_image: NotRequired[Count | None]


class _Objects(TypedDict):
    by_label: dict[Label, Count]
    by_size: dict[str, Count]


class _Diagnosis(TypedDict):
    names: dict[str, str]
    objects: _Objects
    counts: dict[str, dict[str, Number]]
    confusion: dict[str, dict[Label, dict[Label, Annotated[float, msgspec.Meta(ge=0)]]]]


class _Figures(TypedDict):
    """All that the gate needs."""

    metrics: dict[str, Figure]
    warnings: list[str]
    attacks: NotRequired[dict[str, _Attack]]
    probe: NotRequired[_Probe | None]


class _Record(TypedDict):
    """What a page or a table needs besides."""

    attacks: Any
    intervals: dict[str, tuple[Figure, Figure]]
    why_no_interval: NotRequired[dict[str, str]]
    task_name: Any
    tags: list[Any]
    command: str
    seed: Any
    device: Any
    ranks: Any
    precision: Any
    versions: dict[str, Any]
    model: _Model
    defense: dict[str, Any]
    metric: str
    weights: _Weights
    data: dict[str, _Split]
    detection_limit: NotRequired[Count]
    recalled: NotRequired[dict[str, Count]]
    recalled_outcomes: NotRequired[Count]
    diagnosis: NotRequired[_Diagnosis | None]
    precision_at_recall: dict[str, list[Figure]]
    history: dict[str, list[tuple[Number, Figure]]]
    time_budget_seconds: dict[str, Number]


_Box = TypedDict(
    "_Box",
    {
        "verdict": str,
        "box": tuple[Number, Number, Number, Number],
        "class": str,
        "score": NotRequired[Number],
    },
)


class _Panel(TypedDict):
    jpeg: str
    boxes: list[_Box]


class Example(TypedDict):
    file_name: str
    harm: Number
    key: NotRequired[str]
    attack: NotRequired[str]
    size: tuple[Side, Side]
    gain: Number
    clean: _Panel
    attacked: _Panel
    difference: _Panel


def read_json(path: Path, shape: Any = Any) -> Any:
    """Give the file's content as it is, once it is seen to have this shape."""
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        content = json.loads(path.read_bytes())
        msgspec.convert(content, shape)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} can't be read ({error}).") from error
    return content


def check_figures(results: dict[str, Any]) -> None:
    """Raise a `ValueError` that says where the figures or their attacks are out of shape."""
    msgspec.convert(results, _Figures)
    for attack in results.get("attacks", {}).values():
        if "threat" not in attack:
            msgspec.convert(attack["settings"], _FirstSettings)


def check_record(results: dict[str, Any]) -> None:
    """The same for the rest of the results."""
    msgspec.convert(results, _Record)
    shlex.split(results["command"])
    if any((low is None) != (high is None) for low, high in results["intervals"].values()):
        raise ValueError("an interval has only one bound")
    if "test_metrics/map" not in results["metrics"]:
        return
    msgspec.convert(results["data"].get("test"), _Scored)
    if diagnosis := results.get("diagnosis"):
        for name in (CLEAN, *results["attacks"]):
            if name not in diagnosis["counts"] or name not in diagnosis["confusion"]:
                raise ValueError(f"the diagnosis lacks {name}")
