"""Several attacks in a row, each on the images that the earlier ones have not defeated.

AutoAttack (Croce and Hein, 2020) combines its attacks on classifiers in this way.
"""

import copy
from collections.abc import Sequence
from typing import Self, TypeVar

from msgspec.structs import replace
from torch import Tensor

from mart.attacks.aim import Aim
from mart.attacks.base import Attack, AttackStats, Needs
from mart.attacks.declared import aimed_copy
from mart.attacks.methods.gradient import GradientAttack
from mart.attacks.methods.square import Square
from mart.attacks.objectives.hide import Hide
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import BestIterate, has_nothing_to_hide, judge_for, target_of
from mart.attacks.search.requests import Search
from mart.errors import UserError
from mart.storage.results import AttackDescription, Member
from mart.types import Detector

Setting = TypeVar("Setting", int, float, str)


class Cascade(Attack):
    """Keeps each image's most damaging 8-bit result, and stops once the image is defeated.

    The members are any attacks under one threat model. `square`, and a gradient attack with
    `keep="damage"` and no `random_start`, go on from the best result so far. Damage is measured
    against the truth, unless every gradient attack among the members has `labels="detections"`.
    If a member has `objective="hide"`, the lost objects decide in place of the damage.
    """

    def __init__(self, members: Sequence[Attack]) -> None:
        if not members or not all(isinstance(member, Attack) for member in members):
            raise UserError(f"members={members} must list attacks, each with its _target_.")
        descriptions = [member.describe() for member in members]
        threats = {(each.kind, each.eps) for each in descriptions}
        if len(threats) > 1:
            found = " and ".join(sorted(f"{kind} {eps or ''}".strip() for kind, eps in threats))
            raise UserError(f"A cascade's members need one threat model, and these have {found}.")
        self.members = list(members)
        self.threat = members[0].threat
        self.depth_threat = members[0].depth_threat

    @property
    def defining_members(self) -> list[Attack]:
        """The members, if they say all that there is to this attack, and else none."""
        first = self.members[0]
        has_their_threat = self.threat is first.threat and self.depth_threat is first.depth_threat
        if type(self) is Cascade and has_their_threat:  # a subclass has code of its own
            return self.members
        return []

    @property
    def needs(self) -> Needs:
        needs = [member.needs for member in self.members]
        return Needs(
            objectives=[objective for each in needs for objective in each.objectives],
            probe=any(each.probe for each in needs),
            gradients=sum(each.gradients for each in needs),
            queries=sum(each.queries for each in needs),
            image_copies=max(each.image_copies for each in needs),
            threshold=any(each.threshold for each in needs),
        )

    def describe(self) -> AttackDescription:
        described = [member.describe() for member in self.members]
        members, own = [], []
        for member, description in zip(self.members, described, strict=True):
            needs = member.needs
            if needs.objectives:
                members.append(Member(type(needs.objectives[0]).__name__, needs.gradients))
                own.append(description)
        # The sum rises whenever a member's pixels change.
        numbers = [each.version or each.revision or 0 for each in described]
        # It has adapted to a detector as far as its least adapted member has.
        return replace(
            super().describe(),
            members=members,
            revision=sum(numbers) or None,
            draws=_least([each.draws for each in own]),
            gradient=_least([each.gradient for each in own]),
            logit_scale=_least([each.logit_scale for each in own]),
        )

    def aimed(self, aim: Aim) -> Self:
        members = [member.aimed(aim) for member in self.members]
        if all(new is old for new, old in zip(members, self.members, strict=True)):
            return self
        hides = [hide for member in members if (hide := member.hiding()) is not None]
        if len({tuple(hide.labels) for hide in hides}) > 1:
            raise UserError("A cascade keeps one result, so give its members the same classes=.")
        return aimed_copy(self, aim, members=members)

    def hiding(self) -> Hide | None:
        return next(filter(None, (member.hiding() for member in self.members)), None)

    def require_objects(self, boxes: Tensor, labels: Tensor, where: str) -> None:
        for member in self.members:
            member.require_objects(boxes, labels, where)

    def adapted(self, probe_result: ProbeResult) -> Self:
        members = [member.adapted(probe_result) for member in self.members]
        if all(new is old for new, old in zip(members, self.members, strict=True)):
            return self
        attack = copy.copy(self)
        attack.members = members
        return attack

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        if not self._has_budget(scene):
            return (yield from self.members[0].search(detector, scene, stats))
        labels = {each.labels for each in self.members if isinstance(each, GradientAttack)}
        target = yield from target_of(scene, "detections" if labels == {"detections"} else "truth")
        if has_nothing_to_hide(self.hiding(), target):
            return scene.unchanged
        judge = judge_for(self.hiding(), scene)
        best_iterate = BestIterate(target, judge=judge, eval_samples=scene.eval_samples)
        for member in self.members:
            if isinstance(member, GradientAttack | Square):
                yield from member.improve(detector, scene, stats, best_iterate)
            else:
                image = yield from member.search(detector, scene, stats)
                yield from best_iterate.evaluate(image)
            if best_iterate.best.defeated:
                break
        assert best_iterate.best.image is not None
        return best_iterate.best.image

    def _has_budget(self, scene: Scene) -> bool:
        if self.threat.radius or self.depth_threat is None:
            return bool(self.threat.radius)
        return bool(self.depth_threat.for_image(scene.annotation).radius)


def _least(settings: Sequence[Setting | None]) -> Setting | None:
    """Give the smallest, where None counts as smaller than all."""
    given = [each for each in settings if each is not None]
    if len(given) < len(settings):
        return None
    return min(given, default=None)
