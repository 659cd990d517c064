"""One patch or perturbation for all images, fitted on images that it is not scored on.

The patch follows Brown et al. (2017, arXiv:1712.09665), and the perturbation Moosavi-Dezfooli et
al. (2017, arXiv:1610.08401) in its aim. Both are fitted by gradient steps under random views.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from mart.attacks.base import AttackStats, Needs
from mart.attacks.fitting import FitContext, FittedAttack, State
from mart.attacks.methods.fit_batches import Sample, going_round, under_labels_of, useful_batches
from mart.attacks.objectives.hide import Hide
from mart.attacks.probe.bpda import GradientSource
from mart.attacks.probe.following import FollowsGradients
from mart.attacks.probe.probing import probe
from mart.attacks.probe.result import ProbeResult
from mart.attacks.scene import Scene
from mart.attacks.search.batching import Batcher
from mart.attacks.search.requests import GradientRequest, Point, Search, ValueAndGradient
from mart.attacks.steppers import Stepper
from mart.attacks.threats.balls import LinfBall
from mart.attacks.threats.patches import Patch
from mart.errors import UserError, require_int
from mart.pixels import encode_png, from_levels, on_device, require_image, to_levels
from mart.runtime.devices import asked_device, placed
from mart.runtime.randomness import seeded
from mart.storage.results import AttackDescription
from mart.types import Batch, Detector

_ZERO_LEVEL = 128  # the grey that stands for no change in a perturbation's picture
_ZERO = _ZERO_LEVEL / 255
_OPAQUE = 255


class NotFitted(UserError, RuntimeError):
    pass


@dataclass(kw_only=True)
class UniversalAttack(FollowsGradients, FittedAttack):
    """Puts the same `picture` on every image, which takes no gradient. `fit` or `load` gives it.

    Attributes:
        steps: Those of the fit, each on one batch. With 0 the picture stays random, as a control.
        step_size: On the images' scale; by default it follows the picture's range and `steps`.
        resolution: The side of a fitted picture, in pixels.
        picture: uint8 (3, h, w). A patch that is partly transparent has a fourth channel.
        dead_steps: Those of its fit whose gradient was zero or not finite.
    """

    stepper: type[Stepper]
    steps: int
    step_size: float | None
    resolution: int
    picture: Tensor | None = field(default=None, repr=False)
    dead_steps: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("steps", self.steps, minimum=0)
        require_int("resolution", self.resolution, minimum=1)

    @property
    def needs(self) -> Needs:
        if self.is_fitted:
            return Needs()
        return Needs(
            objectives=(self.objective,), probe=True, threshold=isinstance(self.objective, Hide)
        )

    @property
    def is_fitted(self) -> bool:
        return self.picture is not None

    def describe(self) -> AttackDescription:
        dead = (self.dead_steps, self.steps) if self.dead_steps else None
        return replace(super().describe(), control=self.steps == 0, dead_in_fit=dead)

    @abstractmethod
    def bounds(self) -> tuple[float, float]:
        """The range of the picture's values."""

    @abstractmethod
    def random_view(self, scene: Scene) -> Callable[[Tensor], Tensor]:
        """Draw a view. Give what shows a picture in the scene's colours so, differentiably."""

    @abstractmethod
    def show(self, picture: Tensor, scene: Scene) -> Tensor:
        """Give the scene's final colours."""

    def start(self, device: torch.device) -> Tensor:
        """Give the picture that the fit starts from."""
        picture = torch.empty(3, self.resolution, self.resolution, device=device)
        return picture.uniform_(*self.bounds())

    def default_step_size(self) -> float:
        low, high = self.bounds()
        return self.stepper.default_step_size((high - low) / 2, self.steps) / 4

    def heading(self, gradient: Tensor) -> Tensor:
        """Give what the stepper follows in place of the picture's gradient."""
        return gradient

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        yield from ()
        picture = from_levels(self._fitted_picture()).to(scene.image.device)
        return torch.cat([self.show(picture, scene), scene.depth])

    def fit(
        self,
        detector: Detector,
        data: Iterable[Batch] | Iterable[Sample] | Dataset[Sample],
        *,
        device: str | torch.device | None = None,
        seed: int = 0,
        on_step: Callable[[], None] | None = None,
        probe_result: ProbeResult | None = None,
    ) -> AttackStats:
        """Fit the picture anew, and go round the data until the `steps` are done.

        Args:
            data: A data set, loader, list or generator. A step takes one `(images, targets)` batch
                of it, or two `(image, target)` samples.
            device: By default the detector's.
            probe_result: By default the detector is probed on the first image.
        """
        self.picture = None
        self.require_suitable(detector)
        attack, stats = self.aimed_by_default(detector), AttackStats(on_step)
        rounds = going_round(under_labels_of(detector, data), seed)
        with placed(detector, asked_device(device)) as used:
            self.picture = attack._fit(detector, rounds, used, seed, stats, probe_result)
        self.dead_steps = stats.dead_gradients
        return stats

    def fit_on(self, context: FitContext) -> None:
        count = self.steps
        if count and self._needs_objects:
            images = context.training_set
            if not any(self._learns_from(images.labels(index)) for index in range(len(images))):
                raise self._nothing_to_fit_on()
            count *= len(images)  # enough even if only one is useful; the rest is never loaded
        with context.progress(self.steps) as on_step:
            stats = AttackStats(on_step)
            self.picture = self._fit(
                context.detector,
                [context.training_batches(count)],
                context.device,
                context.seed,
                stats,
                context.probe_result,
                context.batch_size,
            )
        self.dead_steps = stats.dead_gradients

    def state_dict(self) -> State:
        return {"picture": self._fitted_picture(), "dead_steps": torch.tensor(self.dead_steps)}

    def load_state_dict(self, state: State) -> None:
        # The state of an older release has no count.
        self.picture, self.dead_steps = state["picture"], int(state.get("dead_steps", 0))

    def artifacts(self) -> dict[str, Callable[[], bytes]]:
        return {"picture.png": self.to_png}

    def to_png(self) -> bytes:
        return encode_png(self._fitted_picture())

    def load(self, path: Path) -> None:
        """Take the picture from an image file, in place of a fit."""
        self.picture, self.dead_steps = read_picture(path), 0

    def _fitted_picture(self) -> Tensor:
        if self.picture is None:
            raise NotFitted(
                "A universal attack has no picture yet. Give it a file=, or first call its fit() "
                "on other images than those it is scored on."
            )
        return self.picture

    def _stored(self, picture: Tensor) -> Tensor:
        return to_levels(picture)

    def _fit(
        self,
        detector: Detector,
        rounds: Iterable[Iterable[Batch | Sample]],
        device: torch.device,
        seed: int,
        stats: AttackStats,
        probe_result: ProbeResult | None,
        batch_size: int | None = None,
    ) -> Tensor:
        low, high = self.bounds()
        stepper = self.stepper(
            step_size=self.default_step_size() if self.step_size is None else self.step_size,
            steps=self.steps,
            direction=torch.sign,
            project=partial(torch.clamp, min=low, max=high),
        )
        batches = useful_batches(rounds, self._is_useful)
        shared = Batcher[Any](detector, device, batch_size)
        alone = Batcher[Any](detector, device, batch_size=1)
        with torch.inference_mode(False), torch.no_grad(), seeded(seed, device):
            picture = self.start(device)
            for index in range(self.steps):
                batch = next(batches, None)
                if batch is None:
                    raise self._nothing_to_fit_on()
                scenes = [Scene(on_device(image, device), target) for image, target in batch]
                for scene in scenes:
                    require_image(scene.image)
                    if probe_result is None or probe_result.is_untried:
                        (probe_result,) = alone.run([probe(detector, scene)])
                assert probe_result is not None
                attack = self.adapted(probe_result)
                # A random detector draws from the views' stream, so the order of the two matters.
                answers = (alone if probe_result.random else shared).run(
                    attack._gradient(detector, scene, picture)
                    for scene in scenes
                    for _ in range(attack.draws or 1)
                )
                total = sum(each.value for each in answers)
                gradient = torch.stack([each.gradients[0] for each in answers]).sum(dim=0)
                picture = stepper.step(picture, self.heading(gradient), total, index)
                stats.count(total, dead=all(each.dead for each in answers))
        return self._stored(picture).cpu()

    def _gradient(
        self, detector: Detector, scene: Scene, picture: Tensor
    ) -> Search[ValueAndGradient]:
        view = self.random_view(scene)

        def show(point: Point) -> Tensor:
            return torch.cat([view(point[0]), scene.depth])

        request = GradientRequest(self.objective, scene.target, [picture], show, scene.image.shape)
        # The probe has settled whether BPDA is needed.
        source = GradientSource(detector, self.gradient or "true", self.logit_scale)
        return (yield from source.ask(request))

    @property
    def _needs_objects(self) -> bool:
        """Whether an image without objects gives no gradient."""
        is_on_objects = isinstance(self.threat, Patch) and self.threat.placement == "objects"
        return is_on_objects or isinstance(self.objective, Hide)

    def _learns_from(self, labels: Tensor) -> bool:
        if isinstance(self.objective, Hide):
            return bool(self.objective.is_aimed_at(labels).any())
        return len(labels) > 0

    def _is_useful(self, sample: Sample) -> bool:
        return not self._needs_objects or self._learns_from(Scene(*sample).target["labels"])

    def _nothing_to_fit_on(self) -> UserError:
        wanted = " with an object that the attack aims at" if self._needs_objects else ""
        return UserError(f"The data that a universal attack is fitted on has no image{wanted}.")


@dataclass(kw_only=True)
class UniversalPerturbation(UniversalAttack):
    """A tile that repeats over the image, fitted under random shifts. Grey 128 is no change."""

    threat: LinfBall

    def bounds(self) -> tuple[float, float]:
        return max(_ZERO - self.threat.radius, 0.0), min(_ZERO + self.threat.radius, 1.0)

    def random_view(self, scene: Scene) -> Callable[[Tensor], Tensor]:
        shifts = torch.randint(self.resolution, (2,)).tolist()

        def show(picture: Tensor) -> Tensor:
            return self.threat.apply(self._tiled(picture.roll(shifts, dims=(1, 2)), scene), scene)

        return show

    def show(self, picture: Tensor, scene: Scene) -> Tensor:
        return self.threat.quantize(self._tiled(picture, scene), scene)

    def load(self, path: Path) -> None:
        picture = read_picture(path).float()
        change = picture[:3] - _ZERO_LEVEL
        if len(picture) > 3:  # what is transparent changes nothing
            change = (change * picture[3] / _OPAQUE).round()
        needed = int(change.abs().max())
        if needed > self.threat.eps:
            raise UserError(
                f"eps={self.threat.eps:g} is less than file={path} needs: it changes a value by "
                f"{needed} levels, where grey {_ZERO_LEVEL} is no change. Set eps={needed}."
            )
        self.picture, self.dead_steps = (change + _ZERO_LEVEL).byte(), 0

    def _stored(self, picture: Tensor) -> Tensor:
        whole = math.floor(self.threat.eps)  # rounding may leave a budget such as 2.6
        return to_levels(picture.clamp(_ZERO - whole / 255, _ZERO + whole / 255))

    def _tiled(self, picture: Tensor, scene: Scene) -> Tensor:
        height, width = scene.image.shape[-2:]
        tiles = picture.repeat(1, height // picture.shape[1] + 1, width // picture.shape[2] + 1)
        return (scene.colours + tiles[:, :height, :width] - _ZERO).clamp(0, 1) - scene.colours


def read_picture(path: Path) -> Tensor:
    """Give uint8 (3, h, w) as a viewer shows it, or (4, h, w) if it is partly transparent."""
    try:
        with Image.open(path) as file:
            upright = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"file={path} can't be read as a picture ({error}).") from error
    if upright.mode.startswith(("I", "F")):  # Pillow would clip these to white
        raise UserError(f"file={path} has more than 8 bits a value. Save it as an 8-bit PNG.")
    picture = torch.from_numpy(np.array(upright.convert("RGBA"))).permute(2, 0, 1)
    if not picture[3].any():
        raise UserError(f"file={path} is transparent all over, so it would change nothing.")
    return picture[:3] if (picture[3] == _OPAQUE).all() else picture
