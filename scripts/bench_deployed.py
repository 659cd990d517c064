"""Attack a YOLO behind tiles, a flip and NMS: by its detections, and by written `candidates`.

    python -m scripts.bench_deployed best.pt --root IMAGES --annotations FILE --limit 30

The sides of the pictures must be multiples of 32, because the network sees its tiles as they are.
"""

import argparse
import math
import os
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert

import mart
from mart.data import CocoDetection
from mart.types import Candidates, Detections

TILE_SHARE = 0.6  # of the picture's width


class Tiled(nn.Module):
    """Detects in a left and a right tile and in their mirror images, and merges the boxes."""

    def __init__(self, network: nn.Module, threshold: float, overlap: float) -> None:
        super().__init__()
        self.network, self.threshold, self.overlap = network, threshold, overlap

    def predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Give the boxes (N, 4) and scores (N, K) of all four views, before NMS."""
        width = image.shape[-1]
        side = 32 * math.ceil(TILE_SHARE * width / 32)
        tiles = torch.stack([image[..., :side], image[..., -side:]])
        rows = self.network(torch.cat([tiles, tiles.flip(-1)]))[0].transpose(1, 2)
        across, others = rows[..., :1], rows[..., 1:4]
        across = torch.cat([across[:2], side - across[2:]])
        across = across + rows.new_tensor([0, width - side] * 2)[:, None, None]
        boxes = box_convert(torch.cat([across, others], dim=-1), "cxcywh", "xyxy")
        return boxes.flatten(0, 1), rows[..., 4:].flatten(0, 1)

    def forward(self, images: Sequence[Tensor]) -> list[Detections]:
        found = []
        for image in images:
            boxes, scores = self.predict(image)
            scores, classes = scores.max(dim=1)
            (kept,) = torch.where(scores > self.threshold)
            kept = kept[batched_nms(boxes[kept], scores[kept], classes[kept], self.overlap)[:300]]
            found.append(
                {"boxes": boxes[kept], "scores": scores[kept], "labels": classes[kept] + 1}
            )
        return found


class TiledWithCandidates(Tiled):
    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        found = []
        for image in images:
            boxes, scores = self.predict(image)
            best = scores.amax(dim=1).topk(min(2000, len(scores))).indices
            boxes = boxes[best, None].expand(-1, scores.shape[1], -1)
            found.append(Candidates(boxes=boxes, logits=scores[best].logit(eps=1e-9)))
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--root", required=True)
    parser.add_argument("--annotations", required=True)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--eps", type=int, default=2)
    parser.add_argument("--max-gradients", type=int)
    parser.add_argument("--threshold", type=float, default=0.001)
    parser.add_argument("--overlap", type=float, default=0.7, help="the IoU of NMS")
    options = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"
    data = CocoDetection(options.root, options.annotations, limit=options.limit)
    yolo = mart.load_detector(options.weights)
    attack = mart.attacks.standard(eps=options.eps, max_gradients=options.max_gradients)
    for kind in (Tiled, TiledWithCandidates):
        start = time.perf_counter()
        model = kind(yolo.network, options.threshold, options.overlap)
        results = mart.evaluate(model, data, {"standard": attack}, class_names=yolo.class_names)
        seconds = time.perf_counter() - start
        clean, left = (results.metrics[f"test_metrics/{key}"] for key in ("map", "standard/map"))
        gradients = results.content["attacks"]["standard"]["checks"]["gradients"]
        print(
            f"{kind.__name__}: map {clean:.3f} clean and {left:.3f} attacked, "
            f"from {gradients} gradients in {seconds:.0f} s"
        )


if __name__ == "__main__":
    main()
