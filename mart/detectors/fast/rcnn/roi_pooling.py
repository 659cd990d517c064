"""RoIAlign (He et al., 2017, "Mask R-CNN") as weighted sums of a `FeatureTable`'s rows.

RoIAlign cuts a region into bins, samples a few points in each bin by bilinear interpolation, and
averages them. So each bin is a weighted sum of the cells around its points: 16 for 2x2 points.

torchvision's kernel takes one level at a time, which costs a GPU a sync for each level, and on a
CPU it walks one channel at a time on one thread. We compute the same cells and weights, and
`embedding_bag` does the sums for all levels at once, on whole rows. The weights are differentiable,
so this also has a gradient for the regions, which torchvision's kernel lacks.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign

from mart.bpda import stop_gradient
from mart.detectors.fast.box_coding import Size
from mart.detectors.fast.prepared import constant
from mart.detectors.fast.rcnn.feature_table import FeatureTable


def can_pool(pooler: MultiScaleRoIAlign) -> bool:
    """Whether this is the stock pooler, with a fixed number of points in each bin."""
    return type(pooler) is MultiScaleRoIAlign and pooler.sampling_ratio > 0


def settle_scales(
    pooler: MultiScaleRoIAlign, features: dict[str, Tensor], image_sizes: Sequence[Size]
) -> None:
    """Let the pooler work out its levels' scales, as it does on its first call, to keep them."""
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
    used = {name: level for name, level in features.items() if name in pooler.featmap_names}
    table = FeatureTable(used)
    first_rows = table.first_rows([len(each) for each in regions])
    settle_scales(pooler, features, image_sizes)
    pool = RoIAlign(pooler, table)
    return pool(table.values, torch.cat(regions), first_rows).permute(0, 3, 1, 2)


class RoIAlign:
    """Does what `pooler` does after `settle_scales`, for tables that are laid out like this one."""

    def __init__(self, pooler: MultiScaleRoIAlign, table: FeatureTable) -> None:
        device, dtype = table.values.device, table.values.dtype
        sizes = {name: size for name, size in table.sizes.items() if name in pooler.featmap_names}
        self._rows, self._columns = pooler.output_size  # of bins
        self._samples = pooler.sampling_ratio  # points along each side of a bin

        # A region's level is floor(lvl0 + log2(sqrt(area) / s0) + eps), as in the FPN paper. Solved
        # for the area, that gives the one at which each level after the first begins.
        mapper = pooler.map_levels
        smallest_sides = [
            mapper.s0 * 2 ** (level - mapper.lvl0 - mapper.eps)
            for level in range(mapper.k_min + 1, mapper.k_max + 1)
        ]
        self._smallest_areas = constant(tuple(side**2 for side in smallest_sides), device, dtype)

        # (levels, 3, 2): each level's scale, size and last cell, as (x, y).
        extents = tuple(
            ((scale, scale), (width, height), (width - 1, height - 1))
            for scale, (height, width) in zip(pooler.scales, sizes.values(), strict=False)
        )
        self._extents = constant(extents, device, dtype)
        strides = tuple((table.starts[name], width) for name, (_, width) in sizes.items())
        self._starts_and_widths = constant(strides, device, torch.int64)

        # (2, points): where the points lie along x and y, as shares of the region's side.
        points = range(max(pooler.output_size) * self._samples)
        positions = tuple(
            tuple((point + 0.5) / (bins * self._samples) for point in points)
            for bins in (self._columns, self._rows)
        )
        self._positions = constant(positions, device, dtype)

    def __call__(self, values: Tensor, regions: Tensor, first_rows: Tensor) -> Tensor:
        """Pool (N, 4) regions into (N, rows, columns, C).

        Args:
            values: The table's (rows, C) values.
            first_rows: (N,): the row at which each region's image begins.
        """
        starts, ends = regions.chunk(2, dim=1)
        sides = ends - starts
        level = torch.bucketize(sides.detach().prod(dim=1), self._smallest_areas, right=True)
        has_features = None
        if len(self._smallest_areas) >= len(self._extents):  # the pooler's levels have gaps
            has_features = level < len(self._extents)
            level = level * has_features
        cells, weights = self._along_axes(starts, sides, level)
        if has_features is not None:  # torchvision pools zeros for the other regions
            weights = weights * has_features[:, None, None, None]

        # Bilinear weights are products of one along y and one along x. So the rows and the weights
        # are both broadcast to (N, rows, columns, cells along y, cells along x).
        x, y = cells[:, 0, : self._columns], cells[:, 1, : self._rows]
        level_starts, widths = self._starts_and_widths[level].unbind(1)
        line_starts = (first_rows + level_starts)[:, None, None].addcmul(y, widths[:, None, None])
        x_weights, y_weights = weights.unbind(1)
        weights = (
            y_weights[:, : self._rows, None, :, None] * x_weights[:, None, : self._columns, None]
        )
        table_rows = line_starts[:, :, None, :, None] + x[:, None, :, None]
        per_bin = (2 * self._samples) ** 2
        sums = F.embedding_bag(
            table_rows.view(-1, per_bin),
            values,
            per_sample_weights=weights.view(-1, per_bin),
            mode="sum",
        )
        return sums.view(len(regions), self._rows, self._columns, values.shape[1])

    def _along_axes(self, starts: Tensor, sides: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """Give the two cells beside each point, and their weights, along x and along y.

        Both are (N, 2 axes, bins, 2 * samples). The rules at the edges are those of torchvision's
        kernel with `aligned=False`: a region spans at least one cell, a point up to one cell
        outside the level is moved onto its edge, and a point further out counts as zero.
        """
        device = starts.device
        scale, size, last = self._extents[level][..., None].unbind(1)
        spans = (sides[..., None] * scale).clamp(min=1)
        points = (starts[..., None] * scale).addcmul(spans, self._positions)  # in cells
        is_inside = points == points.detach().clamp(constant(-1, device), size)
        points = points.nan_to_num().clamp(constant(0, device), last)[..., None]
        below = stop_gradient(points).floor()
        cells = (below + constant((0, 1), device)).minimum(last[..., None]).long()
        # At a fraction f past the lower cell, the weights are (1 - f, f) times the point's share.
        share = 1 / self._samples
        at_below, slope = constant(((share, 0), (-share, share)), device, points.dtype)
        weights = at_below.addcmul(points - below, slope) * is_inside[..., None]
        shape = *starts.shape, max(self._rows, self._columns), 2 * self._samples
        return cells.view(shape), weights.view(shape)
