"""Training images, mirrored where the sampler says so."""

from torch import Tensor

from mart.types import Target


def mirrored(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    width = image.shape[-1]
    boxes, bbox = target["boxes"].clone(), target["bbox"].clone()
    boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    bbox[:, 0] = width - bbox[:, 0] - bbox[:, 2]
    target = {**target, "boxes": boxes, "bbox": bbox}
    if "perturbable_mask" in target:
        target["perturbable_mask"] = target["perturbable_mask"].flip(-1)
    if "patch_corners" in target:
        corners = target["patch_corners"][[1, 0, 3, 2]]  # still clockwise from the top left
        corners[:, 0] = width - corners[:, 0]
        target["patch_corners"] = corners
    return image.flip(-1), target
