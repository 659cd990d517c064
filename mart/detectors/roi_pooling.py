"""RoIAlign as weighted sums of channels-last pixels.

torchvision's CPU kernel walks one channel at a time on one thread. `embedding_bag` does the same
sums on whole pixel vectors and on every thread, forwards and backwards. It also has a gradient for
the regions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper


def can_pool(pooler: MultiScaleRoIAlign) -> bool:
    return type(pooler) is MultiScaleRoIAlign and pooler.sampling_ratio > 0


def pool_regions(
    pooler: MultiScaleRoIAlign,
    features: dict[str, Tensor],
    regions: list[Tensor],
    image_sizes: list[tuple[int, int]],
) -> Tensor:
    """Give what `pooler(features, regions, image_sizes)` would: (N, C, height, width)."""
    levels = [level for name, level in features.items() if name in pooler.featmap_names]
    tallest = max(height for height, _ in image_sizes)
    powers = [round(math.log2(tallest / level.shape[-2])) for level in levels]
    mapper = LevelMapper(powers[0], powers[-1], pooler.canonical_scale, pooler.canonical_level)
    boxes, level_of_box = torch.cat(regions), mapper(regions)
    image_of_box = torch.repeat_interleave(torch.tensor([len(each) for each in regions])).to(
        boxes.device
    )

    pooled, order = [], []
    for index, (level, power) in enumerate(zip(levels, powers, strict=True)):
        here = torch.where(level_of_box == index)[0]
        pooled.append(_align(pooler, level, boxes[here] / 2**power, image_of_box[here]))
        order.append(here)
    return torch.cat(pooled).index_select(0, torch.cat(order).argsort()).permute(0, 3, 1, 2)


def _align(pooler: MultiScaleRoIAlign, level: Tensor, boxes: Tensor, image: Tensor) -> Tensor:
    _, channels, height, width = level.shape
    (rows, columns), samples = pooler.output_size, pooler.sampling_ratio
    y, y_weights = _taps(boxes[:, 1], boxes[:, 3], rows, samples, height)
    x, x_weights = _taps(boxes[:, 0], boxes[:, 2], columns, samples, width)
    row_starts = (image[:, None, None] * height + y) * width
    pixels = row_starts[:, :, None, :, None] + x[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    taps = (2 * samples) ** 2
    sums = F.embedding_bag(
        pixels.reshape(-1, taps),
        level.permute(0, 2, 3, 1).reshape(-1, channels).float(),
        per_sample_weights=weights.reshape(-1, taps),
        mode="sum",
    )
    return sums.reshape(len(boxes), rows, columns, channels)


def _taps(start: Tensor, end: Tensor, bins: int, samples: int, size: int) -> tuple[Tensor, Tensor]:
    """Along one axis, give each bin's pixels and their weights, both (N, bins, 2 * samples)."""
    centres = (torch.arange(bins * samples, device=start.device) + 0.5).reshape(bins, samples) / (
        bins * samples
    )
    points = start[:, None, None] + (end - start).clamp(min=1)[:, None, None] * centres
    share = ((points >= -1) & (points <= size)) / samples
    points = points.nan_to_num().clamp(0, size - 1)
    low = points.long()
    fraction = points - low
    pixels = torch.cat([low, (low + 1).clamp(max=size - 1)], dim=2)
    return pixels, torch.cat([(1 - fraction) * share, fraction * share], dim=2)
