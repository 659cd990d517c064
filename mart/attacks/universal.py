"""One patch or perturbation for all images, fitted on images that it is not scored on."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mart.attacks.base import Attack, Effort
from mart.attacks.gradients import value_and_gradients
from mart.attacks.objectives import Objective
from mart.attacks.patches import Patch, jitter, paste
from mart.attacks.scene import Scene
from mart.attacks.steppers import Stepper
from mart.attacks.threats import LinfBall
from mart.errors import UserError, require_int, require_number
from mart.isolation import frozen, seeded
from mart.pixels import encode_png, from_levels, on_device, require_image, to_levels
from mart.types import Batch, Detector

_ZERO = 128 / 255  # the grey that stands for no change in a perturbation's picture


class NotFitted(UserError, RuntimeError):
    pass


@dataclass(kw_only=True)
class UniversalAttack(Attack):
    """`fit` or `load` gives it its `picture`, uint8 (3, h, w); attacking then takes no gradient."""

    objective: Objective
    stepper: type[Stepper]
    steps: int
    step_size: float | None
    resolution: int
    picture: Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_int("steps", self.steps, minimum=0)
        require_int("resolution", self.resolution, minimum=1)

    @property
    def gradient_budget(self) -> int:
        return 0

    @property
    def objectives(self) -> list[Objective]:
        return [self.objective] if self.picture is None else []

    @property
    def is_control(self) -> bool:
        return self.steps == 0

    @abstractmethod
    def bounds(self) -> tuple[float, float]:
        """The range of the picture's values."""

    @abstractmethod
    def show_randomly(self, picture: Tensor, scene: Scene) -> Tensor:
        """Give the scene's colours under one random view of the picture, differentiably."""

    @abstractmethod
    def show(self, picture: Tensor, scene: Scene) -> Tensor:
        """Give the scene's final colours."""

    def search(self, detector: Detector, scene: Scene, effort: Effort) -> Tensor:
        if self.picture is None:
            raise NotFitted(
                "A universal attack has no picture yet. Give it a file=, or first call its fit() "
                "on other images than those it is scored on."
            )
        picture = from_levels(self.picture).to(scene.image.device)
        return torch.cat([self.show(picture, scene), scene.depth])

    def fit(
        self,
        detector: Detector,
        batches: Iterator[Batch],
        *,
        device: torch.device,
        seed: int = 0,
        on_step: Callable[[], None] | None = None,
    ) -> Effort:
        """Take one step on each of the next `steps` batches."""
        low, high = self.bounds()
        default_size = self.stepper.default_step_size((high - low) / 2, self.steps) / 4
        stepper = self.stepper(
            step_size=default_size if self.step_size is None else self.step_size,
            steps=self.steps,
            direction=torch.sign,
            project=partial(torch.clamp, min=low, max=high),
        )
        effort = Effort(on_step)
        self.require_suitable(detector)
        with torch.inference_mode(False), torch.no_grad(), frozen(detector), seeded(seed, device):
            picture = torch.empty(3, self.resolution, self.resolution, device=device)
            picture.uniform_(low, high)
            for index, (images, targets) in zip(range(self.steps), batches, strict=False):
                total, direction, all_dead = 0.0, torch.zeros_like(picture), True
                for image, target in zip(images, targets, strict=True):
                    image = on_device(image, device)
                    require_image(image)
                    evaluate = partial(self._evaluate, detector, Scene(image, target))
                    value, (gradient,), dead = value_and_gradients(evaluate, [picture])
                    total, direction, all_dead = (
                        total + value,
                        direction + gradient,
                        all_dead and dead,
                    )
                picture = stepper.step(picture, direction, total, index)
                effort.count(total, dead=all_dead)
        self.picture = to_levels(picture).cpu()
        return effort

    def to_png(self) -> bytes:
        assert self.picture is not None
        return encode_png(self.picture)

    def load(self, path: Path) -> None:
        try:
            with Image.open(path) as file:
                self.picture = torch.from_numpy(np.array(file.convert("RGB"))).permute(2, 0, 1)
        except OSError as error:
            raise UserError(f"file={path} can't be read as a picture ({error}).") from error

    def _evaluate(self, detector: Detector, scene: Scene, variables: Sequence[Tensor]) -> Tensor:
        image = torch.cat([self.show_randomly(variables[0], scene), scene.depth])
        return self.objective(detector, image, scene.target)


@dataclass(kw_only=True)
class UniversalPatch(UniversalAttack):
    """Fitted under random placement, scale, rotation and brightness; scored where `threat` puts it.

    Attributes:
        scale, brightness: The largest random change, as a share.
        rotation: The largest random turn, in degrees.
    """

    threat: Patch
    scale: float = 0.2
    rotation: float = 10
    brightness: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("scale", self.scale, maximum=0.9)
        require_number("rotation", self.rotation, maximum=180)
        require_number("brightness", self.brightness, maximum=1)

    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def show_randomly(self, picture: Tensor, scene: Scene) -> Tensor:
        places = self.threat.places(scene)
        extent = places.amax(dim=1) - places.amin(dim=1)
        shift = extent / 4
        if self.threat.placement != "objects" and "patch_corners" not in scene.annotation:
            shift = (torch.tensor(scene.image.shape[:0:-1]) - extent) / 2  # anywhere in the image
        places = jitter(places, shift=shift, scale=self.scale, degrees=self.rotation)
        lit = picture * (1 + self.brightness * (2 * torch.rand(()).item() - 1))
        return paste(lit.clamp(0, 1), scene.colours, places)

    def show(self, picture: Tensor, scene: Scene) -> Tensor:
        return self.threat.quantize(picture, scene)


@dataclass(kw_only=True)
class UniversalPerturbation(UniversalAttack):
    """A tile that repeats over the image, fitted under random shifts. Grey 128 is no change."""

    threat: LinfBall

    def bounds(self) -> tuple[float, float]:
        return max(_ZERO - self.threat.radius, 0.0), min(_ZERO + self.threat.radius, 1.0)

    def show_randomly(self, picture: Tensor, scene: Scene) -> Tensor:
        shifted = picture.roll(torch.randint(self.resolution, (2,)).tolist(), dims=(1, 2))
        return self.threat.apply(self._tiled(shifted, scene), scene)

    def show(self, picture: Tensor, scene: Scene) -> Tensor:
        return self.threat.quantize(self._tiled(picture, scene), scene)

    def _tiled(self, picture: Tensor, scene: Scene) -> Tensor:
        height, width = scene.image.shape[-2:]
        tiles = picture.repeat(1, height // picture.shape[1] + 1, width // picture.shape[2] + 1)
        return (scene.colours + tiles[:, :height, :width] - _ZERO).clamp(0, 1) - scene.colours
