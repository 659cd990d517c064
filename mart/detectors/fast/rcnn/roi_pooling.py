"""RoIAlign as weighted sums of channels-last pixels.

torchvision's kernel takes one level at a time, which makes a GPU wait for each level's share of the
regions, and on a CPU it walks one channel at a time on one thread. `embedding_bag` does the same
sums for all levels at once, on whole pixel vectors. It also has a gradient for the regions.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign

from mart.detectors.fast.box_coding import Size
from mart.detectors.fast.prepared import constant
from mart.detectors.fast.rcnn.feature_table import FeatureTable


def can_pool(pooler: Any) -> bool:
    return type(pooler) is MultiScaleRoIAlign and pooler.sampling_ratio > 0


def settle_scales(
    pooler: MultiScaleRoIAlign, features: dict[str, Tensor], image_sizes: Sequence[Size]
) -> None:
    """A pooler works out its levels' scales from the first batch that it sees, and keeps them."""
    if pooler.scales is None or pooler.map_levels is None:
        first = next(iter(features.values()))
        with torch.no_grad():
            pooler(features, [first.new_empty(0, 4)], list(image_sizes))


def pool_regions(
    pooler: MultiScaleRoIAlign,
    features: dict[str, Tensor],
    regions: list[Tensor],
    image_sizes: list[Size],
) -> Tensor:
    """Give what `pooler(features, regions, image_sizes)` would: (N, C, height, width)."""
    table = FeatureTable(
        {name: features[name] for name in features if name in pooler.featmap_names}
    )
    first_rows = table.first_rows([len(each) for each in regions])
    settle_scales(pooler, features, image_sizes)
    pool = Pooling(pooler, table)
    return pool(table.values, torch.cat(regions), first_rows).permute(0, 3, 1, 2)


class Pooling:
    """What `pooler` does at its settled scales, for tables that are laid out like this one."""

    def __init__(self, pooler: MultiScaleRoIAlign, table: FeatureTable) -> None:
        device, dtype = table.values.device, table.values.dtype
        sizes = {name: size for name, size in table.sizes.items() if name in pooler.featmap_names}
        mapper = pooler.map_levels
        smallest_sides = [
            mapper.s0 * 2 ** (level - mapper.lvl0 - mapper.eps)
            for level in range(mapper.k_min + 1, mapper.k_max + 1)
        ]
        self._smallest_areas = constant(tuple(side**2 for side in smallest_sides), device, dtype)
        # For each level, as (x, y): its scale, its size and its last pixel.
        extents = tuple(
            ((scale, scale), (width, height), (width - 1, height - 1))
            for scale, (height, width) in zip(pooler.scales, sizes.values(), strict=False)
        )
        self._extents = constant(extents, device, dtype)
        strides = tuple((table.starts[name], width) for name, (_, width) in sizes.items())
        self._starts_and_widths = constant(strides, device, torch.int64)
        (self._rows, self._columns), self._samples = pooler.output_size, pooler.sampling_ratio
        points = range(max(pooler.output_size) * self._samples)
        centres = tuple(
            tuple((point + 0.5) / (bins * self._samples) for point in points)
            for bins in (self._columns, self._rows)
        )
        self._centres = constant(centres, device, dtype)

    def __call__(self, values: Tensor, regions: Tensor, first_rows: Tensor) -> Tensor:
        """Pool (N, 4) regions, each of the image at its first row, into (N, height, width, C)."""
        starts, ends = regions.chunk(2, dim=1)
        sides = ends - starts
        level = torch.bucketize(sides.detach().prod(dim=1), self._smallest_areas, right=True)
        has_features = None
        if len(self._smallest_areas) >= len(self._extents):  # the pooler's levels have gaps
            has_features = level < len(self._extents)
            level = level * has_features
        pixels, weights = self._taps(starts, sides, level)
        if has_features is not None:  # torchvision pools zeros for the other regions
            weights = weights * has_features[:, None, None, None]
        x, y = pixels[:, 0, : self._columns], pixels[:, 1, : self._rows]
        level_starts, widths = self._starts_and_widths[level].unbind(1)
        line_starts = (first_rows + level_starts)[:, None, None].addcmul(y, widths[:, None, None])
        x_weights, y_weights = weights.unbind(1)
        weights = (
            y_weights[:, : self._rows, None, :, None] * x_weights[:, None, : self._columns, None]
        )
        taps = (2 * self._samples) ** 2
        sums = F.embedding_bag(
            (line_starts[:, :, None, :, None] + x[:, None, :, None]).view(-1, taps),
            values,
            per_sample_weights=weights.view(-1, taps),
            mode="sum",
        )
        return sums.view(len(regions), self._rows, self._columns, values.shape[1])

    def _taps(self, starts: Tensor, sides: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """Along x and y, give each bin's pixels and their weights: (N, 2, bins, 2 * samples)."""
        device, share = starts.device, 1 / self._samples
        scale, size, last = self._extents[level][..., None].unbind(1)
        spans = (sides[..., None] * scale).clamp(min=1)
        points = (starts[..., None] * scale).addcmul(spans, self._centres)
        is_near = points == points.detach().clamp(constant(-1, device), size)
        points = points.nan_to_num().clamp(constant(0, device), last)[..., None]
        below = points.detach().floor()
        pixels = (below + constant((0, 1), device)).minimum(last[..., None]).long()
        at_below, slope = constant(((share, 0), (-share, share)), device, points.dtype)
        weights = at_below.addcmul(points - below, slope) * is_near[..., None]
        shape = *starts.shape, max(self._rows, self._columns), 2 * self._samples
        return pixels.view(shape), weights.view(shape)
