"""A defence against patches, which darkens the parts of a picture that are full of sharp edges.

See Naseer et al., 2019, "Local Gradients Smoothing: Defense against localized adversarial attacks".
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mart.errors import UserError, require_int, require_number

# Magnitudes that differ by less, a quarter of an 8-bit level, are not stretched to 0 to 1.
_LEAST_SPREAD = 1e-3


@dataclass
class LocalGradientSmoothing:
    """Multiply each pixel by 1 - `strength` times its gradient magnitude, clipped to 0 to 1.

    The magnitude is that of the differences to the next pixel across and down, over all colours,
    stretched to 0 to 1 within the picture.

    Attributes:
        window, overlap: In pixels: the side of the square windows, and what two neighbours share.
        threshold: Only the windows whose mean magnitude is above this are changed.
    """

    strength: float = 2.3
    window: int = 15
    overlap: int = 5
    threshold: float = 0.1

    def __post_init__(self) -> None:
        require_number("strength", self.strength)
        require_number("threshold", self.threshold, maximum=1)
        require_int("window", self.window, minimum=1)
        if require_int("overlap", self.overlap, minimum=0) >= self.window:
            raise UserError(f"overlap={self.overlap} must be less than window={self.window}.")

    def __call__(self, colours: Tensor) -> Tensor:
        # In half precision, the squares of small differences would be lost.
        exact = colours.to(torch.promote_types(colours.dtype, torch.float32))
        magnitude = _normalised_magnitude(exact)
        darkening = self.strength * magnitude * self._in_busy_windows(magnitude)
        return (exact * (1 - darkening).clamp(0, 1)).to(colours.dtype)

    def _in_busy_windows(self, magnitude: Tensor) -> Tensor:
        """Give (H, W) bool: the pixels of every window whose mean is above the threshold."""
        rows, columns = (self._windows(size, magnitude.device) for size in magnitude.shape)
        means = magnitude[rows].mean(dim=1)[:, columns].mean(dim=2)
        is_busy = means > self.threshold
        by_row = _spread_over(rows, is_busy, size=magnitude.shape[0])
        return _spread_over(columns, by_row.T, size=magnitude.shape[1]).T

    def _windows(self, size: int, device: torch.device) -> Tensor:
        """Give (windows, side): each window's pixels along one axis. The last ends at the edge."""
        side, stride = min(self.window, size), self.window - self.overlap
        starts = torch.arange(0, size - side + stride, stride, device=device).clamp(max=size - side)
        return starts[:, None] + torch.arange(side, device=device)


def _normalised_magnitude(colours: Tensor) -> Tensor:
    down, across = _differences(colours, dim=1), _differences(colours, dim=2)
    squares = (down.square() + across.square()).sum(dim=0)
    # The root's slope is infinite at 0, which would make the gradient of a flat area NaN.
    is_flat = squares == 0
    magnitude = squares.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
    least, most = magnitude.min(), magnitude.max()
    return (magnitude - least) / (most - least).clamp(min=_LEAST_SPREAD)


def _differences(colours: Tensor, dim: int) -> Tensor:
    """Give each pixel's difference to the next along `dim`. The last has that of the one before."""
    if colours.shape[dim] == 1:
        return torch.zeros_like(colours)
    differences = colours.diff(dim=dim)
    return torch.cat([differences, differences.narrow(dim, -1, 1)], dim=dim)


def _spread_over(windows: Tensor, flags: Tensor, size: int) -> Tensor:
    """From flags (windows, n), give (size, n): whether a flagged window holds the pixel."""
    each_pixel = flags.float()[:, None].expand(-1, windows.shape[1], -1).flatten(0, 1)
    counts = each_pixel.new_zeros(size, flags.shape[1])
    return counts.index_add(0, windows.flatten(), each_pixel) > 0
