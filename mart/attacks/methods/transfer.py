"""An attack that is made on one detector, to be scored on another."""

import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou

from mart.attacks.base import AttackStats, SharedAttack
from mart.attacks.objectives.classic import Objective, TrainingLoss
from mart.attacks.objectives.set_ap import SetAPLoss
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.scene import Scene
from mart.attacks.search.gradients import Point
from mart.attacks.search.requests import DetectionRequest, GradientRequest, Search
from mart.attacks.steppers import Momentum
from mart.attacks.threats.base import LinfBall
from mart.boxes import learnable_target
from mart.errors import UserError, require_int
from mart.types import Detector, Target, capabilities

_LARGEST_ZOOM, _LARGEST_SHIFT = 1.1, 0.025  # the shift is a share of the image's sides
_STEP_SHARE = 0.25


@dataclass(kw_only=True)
class Transfer(SharedAttack):
    """Never asks the detector under test. All its gradients are those of `surrogate`.

    What fools one network at one scale seldom fools another. So each step sees the image under a
    new random zoom and shift, the steps take turns between two objectives, and momentum keeps what
    they have in common.
    """

    threat: LinfBall
    surrogate: Any
    steps: int
    _copies: dict[torch.device, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        require_int("steps", self.steps, minimum=1)
        if self.surrogate is None:
            raise UserError("surrogate=None names no detector. Give the one to make the attack on.")

    @property
    def gradient_budget(self) -> int:
        return self.steps

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "blind": True}

    def fingerprint(self) -> Any:
        return self.threat, self.surrogate, self.steps

    def require_suitable(self, detector: Detector) -> None:
        if not self._objectives():
            raise UserError(
                f"The surrogate, a {type(self.surrogate).__name__}, gives no gradients. Give a "
                "detector that does, from mart.as_detector(model) or mart.load_detector(RUN)."
            )

    def requests(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        surrogate, threat = self._surrogate_on(scene.image.device), self.threat
        change = threat.initialize(scene, random=False)
        target = yield from _in_its_classes(surrogate, detector, scene)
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
        for index, objective in zip(steps, cycle(self._objectives())):
            view = _View.at_random()
            seen = view.target(target, scene.colours)
            request = GradientRequest(
                objective, seen, [change], partial(show, view), change.shape, detector=surrogate
            )
            value, (gradient,), dead = yield from source.ask(request)
            # Only the loss always has something left to gain.
            stats.count(value, dead=dead and index == 0)
            change = stepper.step(change, gradient, value, index)
        return torch.cat([threat.quantize(change, scene), scene.depth])

    def _objectives(self) -> list[Objective]:
        needs: dict[str, Objective] = {"losses": TrainingLoss(), "candidates": SetAPLoss()}
        return [each for need, each in needs.items() if need in capabilities(self.surrogate)]

    def _surrogate_on(self, device: torch.device) -> Any:
        """A copy, where moving it would change the caller's model."""
        weights = self.surrogate.parameters() if isinstance(self.surrogate, nn.Module) else ()
        if all(weight.device == device for weight in weights):
            return self.surrogate
        if device not in self._copies:
            self._copies[device] = copy.deepcopy(self.surrogate).to(device)
        return self._copies[device]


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


def _in_its_classes(surrogate: Any, detector: Any, scene: Scene) -> Search[Target]:
    """Give the truth, on the CPU, in the surrogate's labels: by name, or as it sees an object."""
    boxes, labels = scene.target["boxes"].cpu(), scene.target["labels"].tolist()
    ours, theirs = (getattr(each, "class_names", None) or [] for each in (detector, surrogate))
    places = {name.casefold(): label for label, name in enumerate(theirs, start=1) if name}
    by_name = {n: places.get((name or "").casefold(), 0) for n, name in enumerate(ours, start=1)}
    named = torch.tensor([by_name.get(label, 0) for label in labels], dtype=torch.int64)
    if not named.all():
        found = yield DetectionRequest(scene.colours, detector=surrogate)
        fits = box_iou(boxes, found["boxes"].float().reshape(-1, 4)) * found["scores"]
        # An object that it doesn't see at all takes the first label.
        seen = F.pad(found["labels"], (1, 0), value=1)[F.pad(fits, (1, 0)).argmax(dim=1)]
        named = torch.where(named > 0, named, seen)
    return {"boxes": boxes, "labels": named}
