"""A feature pyramid as one table, so that one lookup serves all its levels and images.

torchvision keeps a (B, C, H, W) tensor for each level, and loops over them. Here each cell of each
level is a row of C numbers. RoIAlign and the RPN's 3x3 windows then only compute row numbers.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from mart.detectors.fast.box_coding import Size
from mart.detectors.fast.prepared import constant, widened


class FeatureTable:
    """Each image has a row for each cell, level after level, and then a row of zeros.

    The zeros stand for the padding around each level.

    Attributes:
        values: (rows, channels), in float32 also under autocast.
        sizes: Each level's height and width.
        starts: Each level's first row, among those of one image.
    """

    def __init__(self, features: Mapping[str, Tensor]) -> None:
        levels = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in features.values()]
        images, _, channels = levels[0].shape
        zeros = constant(0, levels[0].device, levels[0].dtype).expand(images, 1, channels)
        self.values = widened(torch.cat([*levels, zeros], dim=1)).flatten(0, 1)
        self.sizes = {name: (level.shape[2], level.shape[3]) for name, level in features.items()}
        starts = accumulate((level.shape[1] for level in levels), initial=0)
        self.starts = dict(zip(features, starts, strict=False))
        self._rows_per_image = len(self.values) // images

    def first_rows(self, counts: Sequence[int]) -> Tensor:
        """Give (sum(counts),): the first row of image i, repeated `counts[i]` times."""
        device = self.values.device
        if len(counts) == 1:
            return constant(0, device, torch.int64).expand(counts[0])
        rows = torch.repeat_interleave(torch.tensor(counts)) * self._rows_per_image
        return rows.to(device, non_blocking=device.type == "cuda")

    def windows(self, cells: Tensor, counts: Sequence[int]) -> Tensor:
        """Give the zero-padded 3x3 windows around some cells, as (N, 9 * C).

        Args:
            cells: (N,) row numbers within an image, image after image.
            counts: How many of them belong to each image.
        """
        rows = _neighbours(tuple(self.sizes.values()), cells.device)[cells]
        if len(counts) > 1:
            rows += self.first_rows(counts)[:, None]
        return F.embedding(rows, self.values).flatten(1)


@lru_cache(maxsize=4)
def _neighbours(sizes: tuple[Size, ...], device: torch.device) -> Tensor:
    """Give (cells, 9): the row numbers in the window around each cell of one image."""
    counts = [height * width for height, width in sizes]
    row_of_zeros = sum(counts)
    with torch.inference_mode(False):
        levels = torch.arange(sum(counts), device=device).split(counts)
        padded = [
            F.pad(rows.view(size), (1, 1, 1, 1), value=row_of_zeros)
            for rows, size in zip(levels, sizes, strict=True)
        ]
        return torch.cat([rows.unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9) for rows in padded])
