"""Several attacks in a row, each on the images that the earlier ones left standing."""

from collections.abc import Sequence

from torch import Tensor

from mart.attacks.base import Attack, Effort
from mart.attacks.loop import Best, GradientAttack, draw_seed
from mart.attacks.scene import Scene
from mart.types import Detector


class Cascade(Attack):
    """Keeps each image's most damaging result, and stops once the image is defeated.

    The members share one threat model and have `keep="damage"`. A member without `random_start`
    goes on from the best result so far.
    """

    def __init__(self, members: Sequence[GradientAttack]) -> None:
        if not members or any(m.keep != "damage" or m.threat != members[0].threat for m in members):
            raise ValueError('A cascade needs members with one threat model and keep="damage".')
        self.members = list(members)
        self.threat, self.depth_threat = members[0].threat, members[0].depth_threat

    @property
    def gradient_budget(self) -> int:
        return sum(member.steps for member in self.members)

    def search(self, detector: Detector, scene: Scene, effort: Effort) -> Tensor:
        first = self.members[0]
        if not self.threat.radius:
            return first.search(detector, scene, effort)
        best, sampling_seed = Best(), draw_seed()
        for member in self.members:
            goes_on = best.variables and not member.random_start
            start = best.variables if goes_on else member.start(scene, random=member.random_start)
            member.climb(detector, scene, scene.target, start, best, effort, sampling_seed)
            if best.defeated:
                break
        return first.render(best.variables, scene)
