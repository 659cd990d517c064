"""Ready defences: transforms of the colours (3, H, W)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur, jpeg

from mart.errors import UserError, require_int, require_number
from mart.pixels import from_levels, to_levels
from mart.runtime.determinism import repeatable_kernels


@dataclass
class Moved:
    """What a transform gives if it moves pixels: `(x, y)` went to `(x, y) * scale + shift`."""

    colours: Tensor
    scale: tuple[float, float] = (1.0, 1.0)
    shift: tuple[float, float] = (0.0, 0.0)

    def move(self, boxes: Tensor) -> Tensor:
        scale, shift = self._along(boxes)
        return self._ordered(boxes * scale + shift)

    def move_back(self, boxes: Tensor) -> Tensor:
        scale, shift = self._along(boxes)
        return self._ordered((boxes - shift) / scale)

    def _along(self, boxes: Tensor) -> Tensor:
        """Give (2, 4): the scale and the shift for each of a box's four numbers."""
        values = torch.tensor([2 * self.scale, 2 * self.shift], dtype=boxes.dtype)
        return values.to(boxes.device, non_blocking=boxes.is_cuda)

    def _ordered(self, boxes: Tensor) -> Tensor:
        """Put left before right and top before bottom again, which a mirror has swapped."""
        x, y = (2 * (factor < 0) for factor in self.scale)
        return boxes[..., [x, 1 + y, 2 - x, 3 - y]] if x or y else boxes


@dataclass
class Jpeg:
    """Compress and decode again, at a `quality` from 1 to 100.

    See Dziugaite et al., 2016, "A study of the effect of JPG compression on adversarial images".
    """

    quality: int = 75

    def __post_init__(self) -> None:
        require_number("quality", require_int("quality", self.quality, minimum=1), maximum=100)

    def __call__(self, colours: Tensor) -> Tensor:
        return from_levels(jpeg(to_levels(colours).cpu(), self.quality)).to(colours.device)


@dataclass
class BitDepth:
    """Round each colour to `bits` bits.

    See Xu et al., 2018, "Feature Squeezing", arXiv:1704.01155.
    """

    bits: int = 4

    def __post_init__(self) -> None:
        require_number("bits", require_int("bits", self.bits, minimum=1), maximum=8)

    def __call__(self, colours: Tensor) -> Tensor:
        top: int = 2**self.bits - 1
        return (colours * top).round() / top


@dataclass
class Noise:
    """Add Gaussian noise of `sigma` 8-bit levels."""

    sigma: float = 8

    def __post_init__(self) -> None:
        require_number("sigma", self.sigma, maximum=255)

    def __call__(self, colours: Tensor) -> Tensor:
        noise = torch.randn(colours.shape, device=colours.device)
        return (colours + self.sigma / 255 * noise).clamp(0, 1)


@dataclass
class Blur:
    """A Gaussian blur of `sigma` pixels."""

    sigma: float = 1

    def __post_init__(self) -> None:
        require_number("sigma", self.sigma, maximum=100)

    def __call__(self, colours: Tensor) -> Tensor:
        if not self.sigma:
            return colours
        reach = min(math.ceil(3 * self.sigma), min(colours.shape[1:]) - 1)
        with torch.autocast(colours.device.type, enabled=False), repeatable_kernels():
            blurred: Tensor = gaussian_blur(colours, [2 * reach + 1] * 2, [self.sigma] * 2)
        return blurred


@dataclass
class Median:
    """Give each value the median of the `size` by `size` pixels around it.

    See Xu et al., 2018, "Feature Squeezing", arXiv:1704.01155.
    """

    size: int = 3

    def __post_init__(self) -> None:
        if require_int("size", self.size, minimum=1) % 2 == 0:
            raise UserError(f"size={self.size} must be odd, so that the window has a middle.")

    def __call__(self, colours: Tensor) -> Tensor:
        padded = F.pad(colours, [self.size // 2] * 4, mode="replicate")
        windows = padded.unfold(1, self.size, 1).unfold(2, self.size, 1).flatten(3)
        with repeatable_kernels():
            return windows.median(dim=3).values


@dataclass
class RandomResize:
    """Shrink to between `smallest` and 1 of the size, and pad back at a random place.

    After Xie et al., 2018, "Mitigating Adversarial Effects Through Randomization".
    """

    smallest: float = 0.8

    def __post_init__(self) -> None:
        require_number("smallest", self.smallest, maximum=1)

    def __call__(self, colours: Tensor) -> Moved:
        height, width = colours.shape[1:]
        size, across, down = torch.rand(3).tolist()
        factor = self.smallest + (1 - self.smallest) * size
        rows, columns = max(round(factor * height), 1), max(round(factor * width), 1)
        left, top = int(across * (width - columns + 1)), int(down * (height - rows + 1))
        shrunk = F.interpolate(colours[None], (rows, columns), mode="bilinear")[0]
        padded = F.pad(shrunk, (left, width - columns - left, top, height - rows - top))
        return Moved(padded, (columns / width, rows / height), (left, top))
