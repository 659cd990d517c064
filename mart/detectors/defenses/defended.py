"""An input transform in front of a detector, and the gradient that attacks get through it.

A transform such as JPEG has a useless gradient, and a detector behind it would look more robust
than it is. Attacks then use another gradient on the way back: BPDA, from Athalye et al., 2018,
"Obfuscated Gradients Give a False Sense of Security".
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.bpda import BPDA, no_bpda, stop_gradient, straight_through
from mart.detectors.adapter import Settings
from mart.detectors.adapters.any_module import InFront
from mart.detectors.defenses.transforms import Moved
from mart.errors import UserError, require_choice
from mart.pixels import sampled_at
from mart.runtime.determinism import repeatable_kernels
from mart.runtime.randomness import Draws, own_draws, seeded
from mart.storage.fingerprints import named_settings
from mart.types import (
    Candidates,
    DefenseBehaviour,
    Detector,
    DetectorOutput,
    Losses,
    Target,
    candidates_through_proposals,
)

Transform = Callable[[Tensor], Tensor | Moved]
# The gradients that `auto` chooses from. Each one's gain is divided by its number, so that a less
# plain one must be clearly better.
_GRADIENTS = {"straight_through": 1.0, "true": 1.02, "unmasked": 1.2}
_TRIAL_STEP = 4 / 255


class Defended(InFront):
    """A detector that sees the colours only through `transform`.

    Args:
        transform: Gives colours (3, H, W), or `Moved` if the boxes must be mapped back.
        gradient: What attacks get through it: its `true` gradient; `straight_through`, as if it
            were not there; or `unmasked`, the true one but for its roundings and detaches. `auto`
            takes the one that predicts the transform's own response best.
    """

    def __init__(self, detector: Detector, transform: Transform, gradient: str = "auto") -> None:
        super().__init__(detector)
        self.transform = transform
        self.gradient = require_choice("gradient", gradient, ("auto", *_GRADIENTS))
        self._findings: DefenseBehaviour | None = None

    @property
    def undefended(self) -> Detector:
        """The detector behind this defence and any that follow it."""
        bare: Detector = getattr(self.detector, "undefended", self.inner)
        return bare

    def settings(self) -> Settings:
        own = {"transform": named_settings(self.transform), "gradient": self.gradient}
        return {**super().settings(), **own}

    def examine(self, image: Tensor) -> DefenseBehaviour:
        """Choose the gradient and test for randomness, on a made-up picture of this size, once."""
        if self._findings is None:
            device = image.device
            with (
                torch.inference_mode(False),
                torch.autocast(device.type, enabled=False),
                no_bpda(),
                repeatable_kernels(),
            ):
                picture, weights = _trial_picture(image.shape[1], image.shape[2], device)
                self._findings = self._tried(picture, weights)
        return self._findings

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        seen, moves = self._transformed(images)
        moved_targets = None if targets is None else _moved_targets(targets, moves)
        output: DetectorOutput = self.inner(seen, moved_targets, detect=detect)
        if any(moves) and output.detections:
            output.detections = [
                {**found, "boxes": move.move_back(found["boxes"])} if move else found
                for found, move in zip(output.detections, moves, strict=True)
            ]
        return output

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        seen, moves = self._transformed(self.after_pre_hooks(images))
        return _moved_back(self.inner.candidates(seen), moves)

    def candidates_through_proposals(self, images: Sequence[Tensor]) -> list[Candidates]:
        seen, moves = self._transformed(self.after_pre_hooks(images))
        return _moved_back(candidates_through_proposals(self.inner, seen), moves)

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        seen, moves = self._transformed(self.after_pre_hooks(images))
        return self.inner.losses_per_image(seen, _moved_targets(targets, moves))

    def _transformed(self, images: Sequence[Tensor]) -> tuple[list[Tensor], list[Moved | None]]:
        """Give the images as the detector sees them, and for each how it was moved, if at all."""
        seen, moves = [], []
        for index, image in enumerate(images):
            gradient = self.examine(image)["gradient"] if image.requires_grad else "true"
            with own_draws(index):
                colours, move = self._applied(image[:3], gradient)
            if len(image) > 3 and (move or colours.shape[1:] != image.shape[1:]):
                raise UserError("A defence that moves pixels would part them from their depth.")
            seen.append(torch.cat([colours, image[3:]]) if len(image) > 3 else colours)
            moves.append(move)
        return seen, moves

    def _applied(self, colours: Tensor, gradient: str) -> tuple[Tensor, Moved | None]:
        """Transform one image's colours (3, H, W), with this gradient on the way back."""
        # A copy, because a transform may well work in place.
        given = (stop_gradient(colours) if gradient == "straight_through" else colours).clone()
        if gradient == "unmasked":
            with BPDA(colours):
                result = self.transform(given)
        elif self.gradient == "true" and given.requires_grad:
            # The user's choice holds even where an attack applies BPDA to the whole detector.
            with no_bpda():
                result = self.transform(given)
        else:
            result = self.transform(given)
        seen, move = (result.colours, result) if isinstance(result, Moved) else (result, None)
        if move is None and seen.shape != colours.shape:
            raise UserError(
                f"A defence turned colours {tuple(colours.shape)} into {tuple(seen.shape)}. To "
                "resize, give mart.detectors.Moved, so that the boxes can be mapped back."
            )
        if gradient == "straight_through":
            seen = straight_through(seen, _moved_alike(colours, move) if move else colours)
        return seen, move

    def _tried(self, picture: Tensor, weights: Tensor) -> DefenseBehaviour:
        """Test the transform alone, without the detector.

        Its response is the weighted sum of its output. The best gradient is the one along whose
        sign a small step moves that response furthest.
        """

        def response(colours: Tensor, gradient: str, draws: Draws | None = None) -> Tensor:
            with (draws or Draws(0, picture.device)).resumed():
                seen, _ = self._applied(colours, gradient)
            return (seen * F.interpolate(weights[None], seen.shape[1:])[0]).sum()

        def gain(gradient: str) -> float:
            """How far a step along this gradient really moves the response."""
            pixels = picture.clone().requires_grad_()
            try:
                with torch.enable_grad():
                    (direction,) = torch.autograd.grad(response(pixels, gradient), pixels)
            except RuntimeError:  # there is no gradient, or the transform can't take one
                return 0.0
            step = _TRIAL_STEP * direction.nan_to_num(0).sign()
            ends = [response(picture + sign * step, "true") for sign in (1, -1)]
            return max((ends[0] - ends[1]).item(), 0.0)

        with torch.no_grad():
            draws = Draws(1, picture.device)
            varies = bool(response(picture, "true") != response(picture, "true", draws))
            chosen = self.gradient
            if chosen == "auto":
                chosen = max(_GRADIENTS, key=lambda name: gain(name) / _GRADIENTS[name])
        (name,) = named_settings(self.transform)
        return {"name": name, "gradient": chosen, "random": varies or draws.were_used()}


def _trial_picture(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Give a picture (3, H, W) with smooth shapes and some grain, and random weights like it."""

    def pattern(cell: int) -> Tensor:
        coarse = torch.rand(1, 3, height // cell + 1, width // cell + 1) - 0.5
        return F.interpolate(coarse, (height, width), mode="bilinear")[0].to(device)

    with seeded(0, torch.device("cpu")):
        return 0.5 + 0.7 * pattern(16) + 0.05 * pattern(1), pattern(1) + pattern(4)


def _moved_alike(colours: Tensor, move: Moved) -> Tensor:
    """Only move the colours as the transform did: the stand-in for a straight-through gradient."""
    axes = []
    for axis in 0, 1:
        places = torch.arange(move.colours.shape[2 - axis], device=colours.device) + 0.5
        origins = (places - move.shift[axis]) / move.scale[axis]
        axes.append(2 * origins / colours.shape[2 - axis] - 1)
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1).to(colours)
    return sampled_at(colours, grid)


def _moved_targets(targets: Sequence[Target], moves: Sequence[Moved | None]) -> list[Target]:
    return [
        {**target, "boxes": move.move(target["boxes"])} if move else target
        for target, move in zip(targets, moves, strict=True)
    ]


def _moved_back(found: Sequence[Candidates], moves: Sequence[Moved | None]) -> list[Candidates]:
    return [
        replace(each, boxes=move.move_back(each.boxes)) if move else each
        for each, move in zip(found, moves, strict=True)
    ]
