"""A detector that needs no training, and pictures for it. Neither depends on the CPU."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import batched_nms, box_iou

from mart.types import Candidates, DetectorOutput

CELL = 8
CLASSES = ["red", "green"]


class Tiny(torch.nn.Module):
    """Finds red and green cells, in float64. Its loss samples cells at random, as real ones do."""

    def __init__(self):
        super().__init__()
        weight = np.random.default_rng(0).uniform(-0.25, 0.25, (6, 3, CELL, CELL))
        weight -= weight.mean(axis=(2, 3), keepdims=True)
        for colour in (0, 1):
            weight[colour, colour] += 0.4
            weight[colour, 2] -= 0.4
        self.weight = torch.nn.Parameter(torch.from_numpy(weight))

    def candidates(self, images):
        found = []
        for image in images:
            maps = F.conv2d(image.double(), self.weight, stride=CELL)
            cells = torch.cartesian_prod(*map(torch.arange, maps.shape[1:])).flip(1).to(maps)
            outputs = maps.flatten(1).T
            boxes = CELL * torch.cat([cells, cells + 1], dim=1) + 3 * outputs[:, 2:].tanh()
            found.append(Candidates(boxes[:, None].expand(-1, 2, -1), outputs[:, :2] - 3))
        return found

    def forward(self, images, targets=None, *, detect=True):
        found, output = self.candidates(images), DetectorOutput()
        if targets is not None:
            output.losses = {"loss": sum(map(self.loss, found, targets))}
        if detect:
            output.detections = [self.detect(each) for each in found]
        return output

    def loss(self, found, target):
        overlaps = box_iou(found.boxes[:, 0], target["boxes"].double())
        wanted = ((overlaps > 0.3)[..., None] * F.one_hot(target["labels"] - 1, 2)).any(dim=1)
        sample = torch.randperm(len(wanted))[:9]
        scores = F.binary_cross_entropy_with_logits(found.logits[sample], wanted[sample].double())
        return scores - overlaps.sum() / 4

    def detect(self, found):
        scores, classes = found.scores.detach().max(dim=1)
        boxes = found.boxes.detach()[:, 0]
        kept = batched_nms(boxes, scores, classes, 0.5)
        kept = kept[scores[kept] > 0.05]
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": classes[kept] + 1}


def picture(number, width=32, height=24):
    """Give a float image with one red and one green cell, and its target."""
    rng = np.random.default_rng(number)
    levels = rng.integers(90, 110, (3, height, width))
    cells = rng.permutation(width // CELL * (height // CELL))[:2]
    boxes = []
    for colour, cell in enumerate(cells.tolist()):
        top, left = (CELL * place for place in divmod(cell, width // CELL))
        levels[colour, top : top + CELL, left : left + CELL] += int(rng.integers(45, 70))
        boxes.append([left, top, left + CELL, top + CELL])
    target = {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor([1, 2])}
    return torch.from_numpy(levels) / 255, {**target, "image_id": number}


def write_pictures(folder, numbers):
    """Save these pictures as a COCO data set, and give its root and annotations."""
    folder.mkdir(parents=True, exist_ok=True)
    images, boxes = [], []
    for number in numbers:
        image, target = picture(number)
        levels = (image * 255).round().byte().permute(1, 2, 0)
        Image.fromarray(levels.numpy()).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 32, "height": 24})
        boxes += [
            {"image_id": number, "category_id": label, "bbox": [*box[:2], CELL, CELL]}
            for box, label in zip(target["boxes"].tolist(), (1, 2), strict=True)
        ]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, start=1)]
    content = {"images": images, "annotations": boxes, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder, folder / "annotations.json"
