"""Several attacks in a row, each on the images that the earlier ones left standing."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from mart.attacks.base import Attack, AttackStats, SharedAttack
from mart.attacks.objectives.base import Objective
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import BestIterate, aim
from mart.attacks.search.requests import Search
from mart.errors import UserError
from mart.types import Detector, Target


class Cascade(SharedAttack):
    """Keeps each image's most damaging 8-bit result, and stops once the image is defeated.

    The members are any attacks under one threat model. A gradient attack with `keep="damage"` and
    no `random_start` goes on from the best result so far. Damage is done to the truth, unless
    every member that has `labels` aims at the detections. `version` is that of `standard`.
    """

    def __init__(self, members: Sequence[Attack], version: int | None = None) -> None:
        if not members or not all(isinstance(member, Attack) for member in members):
            raise UserError(f"members={members} must list attacks, each with its _target_.")
        threats = {(each["kind"], each["eps"]) for each in (m.describe() for m in members)}
        if len(threats) > 1:
            found = " and ".join(sorted(f"{kind} {eps or ''}".strip() for kind, eps in threats))
            raise UserError(f"A cascade's members need one threat model, and these have {found}.")
        self.members, self.version = list(members), version
        self.threat, self.depth_threat = members[0].threat, members[0].depth_threat

    @property
    def gradient_budget(self) -> int:
        return sum(member.gradient_budget for member in self.members)

    @property
    def objectives(self) -> list[Objective]:
        return [objective for member in self.members for objective in member.objectives]

    @property
    def needs_probe(self) -> bool:
        return any(member.needs_probe for member in self.members)

    def describe(self) -> dict[str, Any]:
        members = [
            {"objective": type(objective).__name__, "gradients": member.gradient_budget}
            for member in self.members
            for objective in member.objectives[:1]
        ]
        described = {**super().describe(), "members": members, "version": self.version}
        # It has adapted to a detector as far as its least adapted member has.
        followers = [member.describe() for member in self.members if member.objectives]
        for key in ("draws", "gradient", "logit_scale"):
            if followers and all(key in each for each in followers):
                described[key] = min(each[key] for each in followers)
        return described

    def adapted(self, probe_result: ProbeResult) -> Self:
        members = [member.adapted(probe_result) for member in self.members]
        if all(new is old for new, old in zip(members, self.members, strict=True)):
            return self
        attack = copy.copy(self)
        attack.members = members
        return attack

    def for_image(self, target: Target) -> Attack:
        members = [member.for_image(target) for member in self.members]
        unchanged = all(new is old for new, old in zip(members, self.members, strict=True))
        return self if unchanged else Cascade(members, self.version)

    def requests(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        if not (self.threat.radius or (self.depth_threat and self.depth_threat.radius)):
            return (yield from self.members[0].searching(detector, scene, stats))
        labels = {getattr(member, "labels", None) for member in self.members} - {None}
        target = yield from aim("detections" if labels == {"detections"} else "truth", scene)
        best_iterate = BestIterate(target, eval_samples=scene.eval_samples)
        for member in self.members:
            yield from member.compete(detector, scene, stats, best_iterate)
            if best_iterate.best.defeated:
                break
        assert best_iterate.best.image is not None
        return best_iterate.best.image
