"""A finished picture as an attack: on the objects, under views that no fit has seen."""

from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.attacks.base import Attack, AttackStats
from mart.attacks.declared import declare
from mart.attacks.scene import Scene
from mart.attacks.search.best_iterate import draw_seed
from mart.attacks.search.requests import Search
from mart.attacks.threats.stickers import RESOLUTION, Stickers
from mart.errors import UserError
from mart.pixels import from_levels, resized
from mart.runtime.randomness import derive_seed, seeded
from mart.storage.results import AttackDescription, PatchDescription
from mart.types import Detector

# Results and the journal's key hold it. Raise it whenever the fit or the views change.
STANDARD_PATCH_VERSION = 1
VIEWS = 4


@dataclass(kw_only=True)
class ShownPatch(Attack):
    """A test scores it in parts, one for each view. Called directly, it shows the first view.

    Attributes:
        picture: uint8 (3, h, w), or (4, h, w) with its opacity. None until it is fitted.
        control: Paint the picture's shape grey, or in random colours, under the same views.
        view: The number of the one view that this part shows.
        gradients: Those that its fit spent.
    """

    threat: Stickers
    picture: Tensor | None = field(default=None, repr=False)
    control: Literal["grey", "random"] | None = None
    view: int | None = None
    gradients: int = 0
    width_cm: float | None = None

    def describe(self) -> AttackDescription:
        labels = list(self.threat.labels)
        return AttackDescription(
            kind=self.threat.kind,
            eps=None,
            control=self.control is not None,
            version=STANDARD_PATCH_VERSION,
            classes=self.aim.names_of(labels) if self.aim else [],
            labels=labels,
            patch=PatchDescription(
                size=self.threat.size, views=VIEWS, gradients=self.gradients, width_cm=self.width_cm
            ),
        )

    def parts(self) -> dict[str, Attack]:
        if self.view is not None:
            return {}
        return {f"view{view}": self._variant(self.control, view) for view in range(1, VIEWS + 1)}

    def search(self, detector: Detector, scene: Scene, stats: AttackStats) -> Search[Tensor]:
        yield from ()  # it asks nothing of the detector
        # The image's own stream is the same for a patch and for its controls.
        with seeded(derive_seed(draw_seed(), self.view or 1), scene.image.device):
            self.threat.draw_view(scene)
            picture = self._painted(scene)
        return torch.cat([self.threat.quantize(picture, scene), scene.depth])

    def _variant(self, control: Literal["grey", "random"] | None, view: int | None) -> "ShownPatch":
        variant = ShownPatch(
            threat=self.threat,
            picture=self.picture,
            control=control,
            view=view,
            gradients=0 if control else self.gradients,
            width_cm=self.width_cm,
        )
        variant.aim = self.aim
        if control and self.picture is not None and _is_opaque_square(self.picture):
            variant.picture = None  # so that its journal serves every such picture
        settings = {"size": self.threat.size, "control": control, "view": view}
        return declare(variant, "standard_patch", **settings, version=STANDARD_PATCH_VERSION)

    def _fitted_picture(self) -> Tensor:
        if self.picture is None:
            raise UserError(
                "standard_patch has no picture yet. Give it a file=, or let mart.evaluate fit it "
                "on fit_data=."
            )
        return self.picture

    def _painted(self, scene: Scene) -> Tensor:
        """Give the float picture that is shown, as a square."""
        if self.control is None:
            return _as_square(from_levels(self._fitted_picture())).to(scene.image.device)
        colours = self.threat.initialize(scene, random=self.control == "random")
        if self.picture is None:
            return colours
        opacity = _as_square(from_levels(self.picture))[3:]
        return torch.cat([colours, resized(opacity, RESOLUTION, RESOLUTION).to(colours.device)])


def _is_opaque_square(picture: Tensor) -> bool:
    channels, height, width = picture.shape
    return channels == 3 and height == width


def _as_square(picture: Tensor) -> Tensor:
    """Keep an oblong picture's proportions, by transparent margins along its longer sides."""
    if _is_opaque_square(picture):
        return picture
    if len(picture) == 3:
        picture = torch.cat([picture, torch.ones_like(picture[:1])])
    side = max(picture.shape[1:])
    rows, columns = side - picture.shape[1], side - picture.shape[2]
    return F.pad(picture, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
