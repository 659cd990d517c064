"""`standard_patch`: can one sticker hide the objects of some classes, at the user's threshold?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from msgspec import structs
from torch import Tensor

from mart.attacks.aim import Aim, Classes, as_class_list
from mart.attacks.base import Attack, Needs
from mart.attacks.declared import aimed_copy, declare
from mart.attacks.fitting import FitContext, FittedAttack, State
from mart.attacks.methods.standard_patch.fit import fit_picture
from mart.attacks.methods.standard_patch.views import STANDARD_PATCH_VERSION, ShownPatch
from mart.attacks.methods.universal import read_picture
from mart.attacks.objectives.hide import Hide
from mart.attacks.threats.stickers import Stickers, checked_size
from mart.errors import HOW_TO_GET_A_GRADIENT, UserError, require_int, require_number
from mart.pixels import encode_png
from mart.storage.results import AttackDescription
from mart.types import Detector, capabilities

_DEFAULT_GRADIENTS = 1000
_WIDEST_CM = 490  # PDF readers open no page of more than 200 inches


def standard_patch(
    classes: Classes = None,
    size: float = 0.2,
    max_gradients: int | None = None,
    file: str | Path | None = None,
    width_cm: float | None = None,
) -> "StandardPatch":
    """One patch for all objects of these classes, scored beside a grey and a random square.

    Args:
        classes: Names or labels; by default all.
        size: The patch's side, as a share of the diagonal of the object's box.
        max_gradients: Those of the whole fit, each of one image; by default 1,000.
        file: A picture to test in place of a fit. It needs no gradient of the detector.
        width_cm: The patch's side in `print.pdf`. No figure depends on it.
    """
    listed = as_class_list(classes) or None
    if max_gradients is not None:
        require_int("max_gradients", max_gradients, minimum=1)
    if width_cm is not None and not require_number("width_cm", width_cm, maximum=_WIDEST_CM):
        raise UserError("width_cm=0 can't be printed. Give the patch's side in centimetres.")
    attack = StandardPatch(
        threat=Stickers(size=checked_size(size)),
        picture=None if file is None else read_picture(Path(file)),
        classes=listed,
        max_gradients=max_gradients or _DEFAULT_GRADIENTS,
        width_cm=width_cm,
    )
    return declare(
        attack,
        "standard_patch",
        classes=listed,
        size=size,
        max_gradients=max_gradients,
        version=STANDARD_PATCH_VERSION,
    )


@dataclass(kw_only=True)
class StandardPatch(ShownPatch, FittedAttack):
    """A `ShownPatch` that fits its own picture, and brings its controls."""

    classes: Classes
    max_gradients: int
    dead_gradients: int = 0  # those of its fit that were zero or not finite

    @property
    def needs(self) -> Needs:
        if self.is_fitted:
            return Needs()
        return Needs(objectives=[self._objective()], probe=True, threshold=True)

    @property
    def is_fitted(self) -> bool:
        return self.picture is not None

    def describe(self) -> AttackDescription:
        dead = (self.dead_gradients, self.gradients) if self.dead_gradients else None
        return structs.replace(super().describe(), dead_in_fit=dead)

    def aimed(self, aim: Aim) -> Self:
        return aimed_copy(
            self, aim, threat=replace(self.threat, labels=aim.labels_of(self.classes))
        )

    def require_suitable(self, detector: Detector) -> None:
        if not self.is_fitted and "candidates" not in capabilities(detector):
            raise UserError(
                "standard_patch is fitted along the gradient of the detector's scores, and this "
                "one has none. Fit it on the model that this one was exported from, and give that "
                f"run's picture.png as file=. {HOW_TO_GET_A_GRADIENT}"
            )
        super().require_suitable(detector)

    def controls(self) -> dict[str, Attack]:
        return {"grey": self._variant("grey", None), "random": self._variant("random", None)}

    def require_objects(self, boxes: Tensor, labels: Tensor, where: str) -> None:
        self.threat.require_objects(boxes, labels, where, self.classes)

    def fit_on(self, context: FitContext) -> None:
        objective = replace(self._objective(), logit_scale=context.probe_result.logit_scale)
        self.picture, dead = fit_picture(context, self.threat, objective, self.max_gradients)
        self.gradients, self.dead_gradients = self.max_gradients, dead

    def state_dict(self) -> State:
        counts = torch.tensor([self.gradients, self.dead_gradients])
        return {"picture": self._fitted_picture(), "counts": counts}

    def load_state_dict(self, state: State) -> None:
        self.gradients, self.dead_gradients = state["counts"].tolist()
        self.picture = state["picture"]

    def artifacts(self) -> dict[str, Callable[[], bytes]]:
        return {"picture.png": lambda: encode_png(self._fitted_picture()), "print.pdf": self._pdf}

    def _pdf(self) -> bytes:
        # Imported here, since matplotlib takes most of a second.
        from mart.attacks.methods.standard_patch.printing import print_pdf

        picture, classes = self._fitted_picture(), self.describe().classes
        return print_pdf(picture, size=self.threat.size, width_cm=self.width_cm, classes=classes)

    def _objective(self) -> Hide:
        return Hide(self.threat.labels, self.aim.threshold if self.aim else None)
