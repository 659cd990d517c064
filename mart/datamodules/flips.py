"""Training images, mirrored where the sampler says so."""

from torch import Tensor
from torch.utils.data import Dataset

from mart.data import CocoDetection
from mart.datamodules.samplers import Draw
from mart.evaluation.splits import Split
from mart.types import Target


class DrawnImages(Dataset[tuple[Tensor, Target]]):
    def __init__(self, dataset: CocoDetection | Split) -> None:
        self.dataset = dataset

    def __getitem__(self, draw: Draw) -> tuple[Tensor, Target]:
        image, target = self.dataset[draw.image]
        # The metrics count an id once, and an image may come twice within one training mAP.
        target["image_id"] = draw.position
        return mirrored(image, target) if draw.flip else (image, target)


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
