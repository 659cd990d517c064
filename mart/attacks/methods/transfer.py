"""An attack that is made on one detector, to be scored on another.

It joins the momentum of MI-FGSM, from Dong et al. (2018), "Boosting Adversarial Attacks with
Momentum", with the random views of DI-FGSM, from Xie et al. (2019), "Improving Transferability of
Adversarial Examples with Input Diversity".
"""

import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Self

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn
from torchvision.ops import box_iou

from mart.attacks.aim import Aim
from mart.attacks.base import Attack, AttackStats, Needs
from mart.attacks.declared import aimed_copy
from mart.attacks.objectives.base import Objective
from mart.attacks.objectives.classic import TrainingLoss
from mart.attacks.objectives.hide import Hide
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import has_nothing_to_hide
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Point, Search
from mart.attacks.steppers import Momentum
from mart.attacks.threats.balls import LinfBall
from mart.boxes import learnable_target
from mart.class_names import match_names
from mart.errors import HOW_TO_GET_A_GRADIENT, UserError, require_int
from mart.storage.results import AttackDescription
from mart.types import Detector, Target, capabilities, look_for_gradient

# Results and the journal's key hold it. Raise it whenever the attack's pixels change.
TRANSFER_REVISION = 1
_LARGEST_ZOOM, _LARGEST_SHIFT = 1.1, 0.025  # the shift is a share of the image's sides
_STEP_SHARE = 0.25  # of the budget


@dataclass(kw_only=True)
class Transfer(Attack):
    """Never asks the detector under test. All its gradients are those of `surrogate`.

    What fools one network at one scale seldom fools another. So each step sees the image under a
    new random zoom and shift, the steps take turns between two objectives, and momentum keeps what
    they have in common. With `hide`, every step follows that objective, and the last is kept.
    """

    threat: LinfBall
    surrogate: Detector
    steps: int
    hide: Hide | None = None
    _copies: dict[torch.device, Detector] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        require_int("steps", self.steps, minimum=1)
        if self.surrogate is None:
            raise UserError("surrogate=None names no detector. Give the one to make the attack on.")

    @property
    def needs(self) -> Needs:
        return Needs(gradients=self.steps, threshold=self.hide is not None)

    def hiding(self) -> Hide | None:
        return self.hide

    def aimed(self, aim: Aim) -> Self:
        if self.hide is None:
            return self
        return aimed_copy(self, aim, hide=self.hide.aimed(aim))

    def describe(self) -> AttackDescription:
        return replace(super().describe(), blind=True, revision=TRANSFER_REVISION)

    def fingerprint(self) -> tuple[object, ...]:
        """What a journal knows it by, which leaves out the surrogate's copies."""
        settings = self.threat, self.surrogate, self.steps, TRANSFER_REVISION
        return settings if self.hide is None else (*settings, self.hide)

    def require_suitable(self, detector: Detector) -> None:
        _objectives_for(self.surrogate, self.hide)

    def dry_run(self, detector: Detector, image: Tensor, target: Target) -> None:
        super().dry_run(detector, image, target)
        surrogate = self._surrogate_on(image.device)
        look_for_gradient(surrogate, image[:3])
        _objectives_for(surrogate, self.hide)

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        if has_nothing_to_hide(self.hide, scene.target):
            return scene.unchanged
        objects = scene.target if self.hide is None else self.hide.objects_in(scene.target)
        surrogate, threat = self._surrogate_on(scene.image.device), self.threat
        look_for_gradient(surrogate, scene.colours)
        change = threat.initialize(scene, random=False)
        target = yield from _in_its_classes(surrogate, detector, scene, objects)
        stepper = Momentum(
            step_size=_STEP_SHARE * threat.radius,
            steps=self.steps,
            direction=threat.direction,
            project=partial(threat.project, scene=scene),
        )

        def show(view: _View, point: Point) -> Tensor:
            return view.of(threat.apply(point[0], scene))

        source = GradientSource(surrogate, gradient=None)
        steps = range(self.steps if threat.radius else 0)
        for index, objective in zip(steps, cycle(_objectives_for(surrogate, self.hide))):
            view = _View.at_random()
            seen = view.target(target, scene.colours)
            request = GradientRequest(
                objective, seen, [change], partial(show, view), change.shape, detector=surrogate
            )
            value, (gradient,), dead = yield from source.ask(request)
            # Later on, a gradient of zero may only mean that the objective is exhausted. At the
            # start it leaves the image unattacked, even if the surrogate merely finds nothing.
            stats.count(value, dead=index == 0 and (dead or not gradient.any()))
            change = stepper.step(change, gradient, value, index)
        return torch.cat([threat.quantize(change, scene), scene.depth])

    def _surrogate_on(self, device: torch.device) -> Detector:
        """Give a copy if it lies elsewhere, since moving it would change the caller's model."""
        if not isinstance(self.surrogate, nn.Module):
            return self.surrogate
        if all(weight.device == device for weight in self.surrogate.parameters()):
            return self.surrogate
        if device not in self._copies:
            self._copies[device] = copy.deepcopy(self.surrogate).to(device)
        return self._copies[device]


def _objectives_for(surrogate: Detector, hide: Hide | None) -> list[Objective]:
    if hide is not None and "candidates" in capabilities(surrogate):
        return [Hide(threshold=hide.threshold)]  # it is given only the objects to hide
    by_output: dict[str, Objective] = {"losses": TrainingLoss(), "candidates": SetAPLoss()}
    objectives = [each for name, each in by_output.items() if name in capabilities(surrogate)]
    if not objectives:
        raise UserError(
            "The surrogate gives no gradients. Give a detector that does, from "
            f"mart.as_detector(model) or mart.load_detector(RUN). {HOW_TO_GET_A_GRADIENT}"
        )
    return objectives


def _names_of(detector: Detector) -> list[str | None]:
    return getattr(detector, "class_names", None) or []


@dataclass
class _View:
    """The image zoomed about its middle, and shifted by shares of its width and height."""

    zoom: float
    across: float
    down: float

    @classmethod
    def at_random(cls) -> "_View":
        zoom, across, down = (2 * torch.rand(3) - 1).tolist()
        return cls(_LARGEST_ZOOM**zoom, _LARGEST_SHIFT * across, _LARGEST_SHIFT * down)

    def of(self, colours: Tensor) -> Tensor:
        def origins(size: int, shift: float) -> Tensor:
            places = (torch.arange(size, device=colours.device) + 0.5) / size
            return 2 * (places - 0.5 - shift) / self.zoom

        axes = origins(colours.shape[2], self.across), origins(colours.shape[1], self.down)
        # Indexing, because grid_sample's backward pass is not deterministic on CUDA.
        return _resampled(_resampled(colours, axes[0], dim=2), axes[1], dim=1)

    def target(self, target: Target, colours: Tensor) -> Target:
        height, width = colours.shape[1:]
        shifts = [(0.5 - self.zoom / 2 + each) for each in (self.across, self.down)]
        shift = torch.tensor([shifts[0] * width, shifts[1] * height] * 2)
        return learnable_target({**target, "boxes": target["boxes"] * self.zoom + shift}, colours)


def _resampled(colours: Tensor, origins: Tensor, dim: int) -> Tensor:
    """Interpolate along `dim` at places from -1 to 1. Beyond them the border goes on."""
    last = colours.shape[dim] - 1
    places = ((origins + 1) * (last + 1) / 2 - 0.5).clamp(0, last)
    below = places.long()
    start, end = (colours.index_select(dim, n) for n in (below, (below + 1).clamp(max=last)))
    return start.lerp(end, (places - below).reshape(-1, *[1] * (2 - dim)))


def _in_its_classes(
    surrogate: Detector, detector: Detector, scene: Scene, objects: Target
) -> Search[Target]:
    """Give the objects, on the CPU, in the surrogate's labels.

    Classes match by name. An object of any other class takes the label that the surrogate gives it.
    """
    boxes, labels = objects["boxes"].cpu(), objects["labels"].tolist()
    translated = dict(enumerate(match_names(_names_of(detector), _names_of(surrogate)), start=1))
    named = torch.tensor([translated.get(label, 0) for label in labels], dtype=torch.int64)
    if not named.all():
        found = yield DetectionRequest(scene.colours, detector=surrogate)
        fits = box_iou(boxes, found["boxes"].float().reshape(-1, 4)) * found["scores"]
        # An object that it doesn't see at all takes the first label.
        seen = F.pad(found["labels"], (1, 0), value=1)[F.pad(fits, (1, 0)).argmax(dim=1)]
        named = torch.where(named > 0, named, seen)
    return {"boxes": boxes, "labels": named}
