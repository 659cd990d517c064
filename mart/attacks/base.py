"""`Attack`: a search for one image, and the seeding and checking that every search gets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, final

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from mart.attacks.aim import Aim
from mart.attacks.checks import image_checks, verify_budget
from mart.attacks.objectives.base import Objective, needs_of
from mart.attacks.objectives.hide import Hide
from mart.attacks.probe.probing import examine_defenses
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import Search, drawing_from
from mart.attacks.threats.base import ThreatModel
from mart.errors import HOW_TO_GET_A_GRADIENT, UserError
from mart.metrics.diagnosis import DEFAULT_THRESHOLD
from mart.pixels import require_image
from mart.runtime.freezing import frozen
from mart.runtime.randomness import Draws, derive_seed, image_number, seeded
from mart.storage.attack_records import ImageChecks
from mart.storage.results import AttackDescription
from mart.types import (
    Capability,
    Detector,
    Target,
    capabilities,
    follows_detections,
    look_for_gradient,
)

_WHAT_WORKS: dict[Capability, str] = {
    "losses": "attack=pgd and the other attacks with objective=loss",
    "candidates": "attack=pgd with objective=erode, and attack=patch",
    "detections": "attack=standard, attack=square, attack=transfer and the controls",
}


@dataclass(frozen=True)
class Needs:
    """What an attack asks of the detector, and of the machine.

    Attributes:
        objectives: Those that it will evaluate. The detector must give what they read.
        probe: Whether it adapts to a detector that is random or hides its gradient.
        gradients: The most that it computes for one image.
        queries: The most detection passes that it spends on one image in place of gradients.
        image_copies: The float copies of an image that it holds at its peak, at the least.
        threshold: Whether its pixels depend on the test's threshold.
    """

    objectives: Sequence[Objective] = ()
    probe: bool = False
    gradients: int = 0
    image_copies: float = 4
    threshold: bool = False
    queries: int = 0


@dataclass
class AttackedImage:
    """The result for one image, and the self-checks measured on it."""

    image: Tensor  # float (C, H, W), whose colours are exact 8-bit levels
    checks: ImageChecks
    progress: list[float]  # the objective's value at each gradient


@dataclass
class AttackStats:
    """Counts the work that a search spends on one image.

    Attributes:
        on_step: Called after each gradient, as for a progress bar.
        values: The objective's value at each gradient.
        dead_gradients: Those that were all zero, or not finite.
        float32_retries: The passes that failed in half precision.
        queries: The detection passes of a search without gradients.
        on_query: Called after each of those.
    """

    on_step: Callable[[], None] | None = None
    values: list[float] = field(default_factory=list)
    dead_gradients: int = 0
    float32_retries: int = 0
    queries: int = 0
    on_query: Callable[[], None] | None = None

    def count(self, value: float, *, dead: bool) -> None:
        """Count one gradient, at which the objective had this value."""
        self.values.append(value)
        self.dead_gradients += dead
        if self.on_step is not None:
            self.on_step()

    def count_query(self, count: int = 1) -> None:
        self.queries += count
        if self.on_query is not None:
            for _ in range(count):
                self.on_query()

    def count_retry(self) -> None:
        self.float32_retries += 1

    def add(self, other: "AttackStats") -> None:
        self.values += other.values
        self.dead_gradients += other.dead_gradients
        self.queries += other.queries


class Attack(ABC):
    """Changes images within a threat model, so that a detector does worse on them.

    To use an attack, call it on a list of images, or `run` it on one. To write one, set `threat`
    and implement `search`; the other methods have defaults. Each image is searched on its own and
    with its own seed, so that neither batches nor ranks can change a result.

    Attributes:
        threat: What may change in the colours.
        depth_threat: What may change in the depth channel, if anything.
        open_settings: Of a control, the settings that the user left out. A test takes them from
            the attacks beside it.
        aim: What `aimed` has told it, if it depends on that.
    """

    threat: ThreatModel
    depth_threat: ThreatModel | None = None
    open_settings: tuple[str, ...] = ()
    aim: Aim | None = None

    # For those who use an attack.

    @final
    def __call__(
        self,
        detector: Detector,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        *,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[Tensor]:
        """Give the attacked images: float (C, H, W), with colours that are exact 8-bit levels.

        Args:
            batch_size: The images that share a detector pass. By default it is 1 on a CPU, and
                elsewhere as many as fit, up to 8.
        """
        self._require_suitable_on(detector, images)
        searches = [
            self.begin(detector, image, {"index": position, **target}, seed=seed)
            for position, (image, target) in enumerate(zip(images, targets, strict=True))
        ]
        if not searches:
            return []
        batcher = Batcher[AttackedImage](detector, images[0].device, batch_size)
        return [result.image for result in batcher.run(searches)]

    @final
    def run(
        self,
        detector: Detector,
        image: Tensor,
        target: Target,
        *,
        seed: int = 0,
        on_step: Callable[[], None] | None = None,
    ) -> AttackedImage:
        """Attack one image, with random draws that follow from `seed` and its `image_id`.

        Returns:
            The attacked `image`, its self-`checks`, and the objective's `progress`.

        Raises:
            BudgetError: If the result is outside the threat model.
        """
        self._require_suitable_on(detector, [image])
        search = self.begin(detector, image, target, seed=seed, on_step=on_step)
        return Batcher[AttackedImage](detector, image.device).run([search])[0]

    @final
    def begin(
        self,
        detector: Detector,
        image: Tensor,
        target: Target,
        *,
        seed: int = 0,
        on_step: Callable[[], None] | None = None,
        on_query: Callable[[], None] | None = None,
        probe_result: ProbeResult | None = None,
    ) -> Search[AttackedImage]:
        """Seed `search` and check its result, for a `Batcher` to run beside other images."""
        require_image(image)
        scene = Scene(image, target, probe_result=probe_result)
        stats = AttackStats(on_step, on_query=on_query)
        depth_threat = self.depth_threat and self.depth_threat.for_image(target)

        if probe_result is None and self.needs.probe:
            # Without a probe, the declared defences still tell whether they are random.
            is_random = any(each["random"] for each in examine_defenses(detector, image))
            probe_result = ProbeResult(random=is_random, gradient="sound")
        attack = self.aimed_by_default(detector)
        if attack.aim is not None:
            scene.threshold = attack.aim.threshold
        if probe_result is not None:
            attack = attack.adapted(probe_result)
            scene.is_random = probe_result.random

        has_room = bool(attack.threat.region(scene).any())
        if has_room:
            draws = Draws(derive_seed(seed, image_number(target)), image.device)
            search = attack.search(detector, scene, stats)
            attacked = yield from drawing_from(draws, search, stats.count_retry)
        else:
            attacked = scene.unchanged

        verify_budget(attacked, scene, attack.threat, depth_threat)
        return AttackedImage(attacked, image_checks(attacked, scene, stats, has_room), stats.values)

    @final
    def aimed_by_default(self, detector: Detector) -> Self:
        """Unless a test has aimed it, take its own threshold or 0.5, and the detector's classes."""
        if self.aim is not None:
            return self
        hide, names = self.hiding(), getattr(detector, "class_names", None)
        threshold = DEFAULT_THRESHOLD if hide is None else hide.least_score
        return self.aimed(Aim(threshold, () if names is None else names))

    # For those who write one.

    @abstractmethod
    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        """Find the attacked image (C, H, W), whose colours must be exact 8-bit levels.

        This is a generator. It yields a request for each detector pass and is sent the answer, so
        that several images can share that pass. The detector is frozen meanwhile, and the random
        generators are seeded for this image.
        """

    @property
    def needs(self) -> Needs:
        return Needs()

    def describe(self) -> AttackDescription:
        """Give the threat model, as `results.json` has it."""
        threats = [each for each in (self.threat, self.depth_threat) if each is not None]
        kind = ", ".join(each.kind for each in threats if each.kind)
        description = AttackDescription(kind=kind, eps=self.threat.eps, control=False)
        hide = self.hiding()
        if hide is None:
            return description
        names = (self.aim or Aim(DEFAULT_THRESHOLD)).names_of(hide.labels)
        return replace(description, hides=True, classes=names, labels=list(hide.labels))

    def hiding(self) -> Hide | None:
        """Give the objective, if this attack aims to lose objects at the threshold."""
        return None

    def aimed(self, aim: Aim) -> Self:
        """Give this attack at a test's threshold and classes: the very same object if unchanged."""
        return self

    def adapted(self, probe_result: ProbeResult) -> Self:
        """Give this attack as it runs on such a detector: the very same object if unchanged."""
        return self

    def parts(self) -> dict[str, "Attack"]:
        """Give by name the attacks that a test scores one by one in place of this one, if any."""
        return {}

    def controls(self) -> dict[str, "Attack"]:
        """Give the controls that always run beside it, as the rows `<name>/<key>`."""
        return {}

    def require_objects(self, boxes: Tensor, labels: Tensor, where: str) -> None:
        """Refuse a split, named by `where`, by all its objects' boxes (M, 4) and labels (M,)."""
        hide = self.hiding()
        if hide is not None and len(labels) and not hide.is_aimed_at(labels).any():
            names = ", ".join(self.describe().classes)
            raise UserError(f"classes=[{names}] has no object in {where}, so none can be hidden.")

    def require_suitable(self, detector: Detector) -> None:
        """Refuse, without running it, a detector that lacks what the objectives read."""
        objectives, gives = self.needs.objectives, capabilities(detector)
        for objective in objectives:
            lacks = needs_of(objective, detector) - gives
            if lacks:
                works = "; ".join(text for name, text in _WHAT_WORKS.items() if name in gives)
                message = (
                    f"The objective {type(objective).__name__} needs a detector that gives "
                    f"{min(lacks)}, and this one doesn't. These work with it: {works}."
                )
                if gives == {"detections"}:
                    message += f" Its detections carry no gradient. {HOW_TO_GET_A_GRADIENT}"
                raise UserError(message)
        if not objectives or not isinstance(detector, nn.Module):
            return
        if any(weight.is_inference() for weight in detector.parameters()):
            raise UserError(
                "The detector was made under torch.inference_mode(), so no gradient can pass "
                "through it. Make it outside that block."
            )

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        """Raise now, at the cost of a few passes, what would otherwise end the run later."""
        self._require_suitable_on(detector, [image])
        scene = Scene(image, target)
        depth_threat = self.depth_threat and self.depth_threat.for_image(target)
        objectives = self.aimed_by_default(detector).needs.objectives
        distinct_objectives = {repr(each): each for each in objectives}
        with frozen(detector), seeded(0, image.device), torch.no_grad():
            if self.threat.region(scene).any() and depth_threat is not None:
                depth_threat.initialize(scene, random=False)
            for objective in distinct_objectives.values():
                objective(detector, image, scene.target)

    def _require_suitable_on(self, detector: Detector, images: Sequence[Tensor]) -> None:
        look_for_gradients([self], detector, images)
        self.require_suitable(detector)


def look_for_gradients(
    attacks: Iterable[Attack], detector: Detector, images: Iterable[Tensor]
) -> None:
    """If an attack would follow the detector's gradient, try images until it is known to have one.

    Only a detector that shows nothing but its detections needs this, and one image with a
    detection settles it either way. If none has one, the first gradient of such an image does.
    """
    is_needed = any(_follows_gradients(each.needs) for each in attacks)
    if not (is_needed and follows_detections(detector)):
        return
    for image in images:
        require_image(image)
        if look_for_gradient(detector, image):
            return


def _follows_gradients(needs: Needs) -> bool:
    # `standard` names no objective, `square` takes no gradient, and `transfer` needs no probe.
    return bool(needs.objectives or (needs.probe and needs.gradients))
