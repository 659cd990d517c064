"""Hugging Face's object detectors, DETR and its descendants, as a `Detector`.

See Carion et al., 2020, "End-to-End Object Detection with Transformers". Such a model gives, for
each of its Q queries, class logits and one box, as cxcywh in shares of the input's sides. An
image's `extent` (4,) is the width, height, width and height by which those shares become pixels.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchvision.ops import box_convert

from mart.detectors.adapter import Adapter, InputSize, Settings, Sides
from mart.detectors.adapters.candidates import best_pairs, not_finite, softmax_log_odds
from mart.detectors.adapters.temporary import with_attributes
from mart.detectors.adapters.transformers.inputs import (
    OwnPreprocessing,
    Preprocessing,
    padded,
    side_step,
)
from mart.detectors.adapters.transformers.losses import (
    Labels,
    Predictions,
    all_losses,
    as_labels,
    final_losses,
    read_predictions,
)
from mart.detectors.adapters.true_gradients import past_no_grad, true_gradients
from mart.detectors.fast.prepared import constant, widened
from mart.errors import UserError, require_int
from mart.runtime.determinism import repeatable_kernels
from mart.types import Candidates, Detections, DetectorOutput, Losses, Target


class HuggingFaceDetector(Adapter):
    """Holds a transformers `...ForObjectDetection` as `.model`. Its class i is label i + 1.

    Args:
        processor: Its image processor, which then decides in place of `min_size` and `max_size`.
        detections_per_image: None for as many as the processor would give.
    """

    def __init__(
        self,
        model: Any,
        *,
        processor: Any = None,
        min_size: int = 800,
        max_size: int = 1333,
        detections_per_image: int | None = 100,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.training = model.training
        config = model.config
        self._side_step = side_step(config)
        own = None if processor is None else OwnPreprocessing(processor)
        self.preprocessing = own or Preprocessing(min_size=min_size, max_size=max_size)
        if detections_per_image is None:
            detections_per_image = self.limit_of_processor
        self.limit = require_int("detections_per_image", detections_per_image, minimum=1)
        names = [config.id2label.get(index) for index in range(config.num_labels)]
        if not all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names):
            self.class_names = [None if name == "N/A" else name for name in names]

    @property
    def class_count(self) -> int:
        return int(self.model.config.num_labels)

    @property
    def detection_limit(self) -> int:
        return self.limit

    @property
    def limit_of_processor(self) -> int:
        """How many detections the processor's own post-processing keeps."""
        config = self.model.config
        queries = getattr(config, "num_queries", None) or config.num_detection_tokens
        return self.preprocessing.top_k or int(queries)

    @property
    def input_size(self) -> InputSize:
        return InputSize(sides=self.preprocessing.sides, changed_to=self._at_sides)

    @contextmanager
    def _at_sides(self, sides: Sides) -> Iterator[None]:
        # A size that is only tried is no mistake of the user's.
        with with_attributes(self.preprocessing, sides=sides), with_attributes(self, _side_step=1):
            yield

    @property
    def preprocessing_note(self) -> str:
        return str(self.preprocessing)

    @property
    def _has_auxiliary_loss(self) -> bool:
        """A YOLOS's config has this setting too, but transformers fails to compute that loss."""
        return self.model.config.auxiliary_loss and self.model.config.model_type != "yolos"

    @property
    def _takes_mask(self) -> bool:
        """Whether the model takes a `pixel_mask`, also through a subclass's `**kwargs`."""
        own = inspect.signature(self.model.forward).parameters
        if "pixel_mask" in own or all(each.kind is not each.VAR_KEYWORD for each in own.values()):
            return "pixel_mask" in own
        return any(
            "pixel_mask" in inspect.signature(vars(kind)["forward"]).parameters
            for kind in type(self.model).__mro__
            if "forward" in vars(kind)
        )

    def settings(self) -> Settings:
        config = self.model.config.to_json_string()
        return {**self.preprocessing.settings(), "limit": self.limit, "config": config}

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target] | None = None,
        *,
        detect: bool = True,
    ) -> DetectorOutput:
        inputs, extents = self._inputs(images)
        labels = None if targets is None else list(map(as_labels, targets, extents))
        # The inner layers' losses and the denoising queries serve training alone.
        trains_inner_layers = labels and self.training and self._has_auxiliary_loss
        predictions, outputs = self._predict(inputs, labels if trains_inner_layers else None)
        output = DetectorOutput()
        if trains_inner_layers:
            output.losses = all_losses(self.model.config, outputs)
        elif labels is not None:
            output.losses = final_losses(self.model, predictions, labels)
        if detect:
            logits, boxes = self._first_group(predictions)
            with torch.no_grad():
                output.detections = list(map(self._detect, logits, boxes, extents))
            output.overflowed = not_finite(logits, boxes)
        return output

    def losses_per_image(self, images: Sequence[Tensor], targets: Sequence[Target]) -> list[Losses]:
        inputs, extents = self._inputs(self.after_pre_hooks(images))
        predictions, _ = self._predict(inputs)
        return [
            final_losses(self.model, predictions.of_image(index), [labels])
            for index, labels in enumerate(map(as_labels, targets, extents))
        ]

    def candidates(self, images: Sequence[Tensor]) -> list[Candidates]:
        inputs, extents = self._inputs(self.after_pre_hooks(images))
        predictions, _ = self._predict(inputs)
        logits, boxes = self._first_group(predictions)
        return list(map(self._as_candidates, logits, boxes, extents))

    def _inputs(self, images: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Give the model's arguments, and each image's extent."""
        with repeatable_kernels():
            resized = [self.preprocessing(image) for image in images]
        canvas = self.preprocessing.canvas
        pixels, mask = padded(resized, canvas)
        takes_mask = self._takes_mask
        extents = []
        for image, seen in zip(images, resized, strict=True):
            # A model that is told where the padding lies gives shares of the picture without it.
            frame = seen if takes_mask and not canvas else pixels
            sides = tuple(image.shape[n] * frame.shape[n] / seen.shape[n] for n in (-1, -2))
            extents.append(constant(sides * 2, image.device))
        masks = {"pixel_mask": mask} if takes_mask else {}
        return {"pixel_values": pixels, **masks}, extents

    def _predict(
        self, inputs: dict[str, Tensor], labels: list[Labels] | None = None
    ) -> tuple[Predictions, Any]:
        """Run the model. Gives its predictions, and its whole output."""
        pixels = inputs["pixel_values"]
        is_halved = torch.is_autocast_enabled(pixels.device.type)
        with (
            true_gradients(self.model, pixels, "transformers"),
            _WideBoxes() if is_halved else nullcontext(),
            repeatable_kernels(),
            self._explaining_size(pixels),
            with_attributes(self.model.config, return_dict=True),  # its inner parts read this too
        ):
            given = inputs if labels is None else {**inputs, "labels": labels}
            outputs = past_no_grad(lambda: self.model(**given), pixels, lambda out: out.logits)
        return read_predictions(self.model, outputs), outputs

    @contextmanager
    def _explaining_size(self, pixels: Tensor) -> Iterator[None]:
        """Name the cause where the model fails at a size that it can't divide evenly."""
        try:
            yield
        except RuntimeError as error:
            height, width = pixels.shape[2:]
            fits = height % self._side_step == width % self._side_step == 0
            if fits or not re.search("shape|size of tensor|Sizes of tensors", str(error)):
                raise
            raise UserError(
                f"This {self.model.config.model_type} takes sides that are multiples of "
                f"{self._side_step}, and a picture came to it {height} high and {width} wide. "
                f"{self.preprocessing} Give its processor one such height and width, which "
                "model.min_size and model.max_size then change."
            ) from error

    def _first_group(self, predictions: Predictions) -> tuple[Tensor, Tensor]:
        """Give the logits and boxes of the queries that detect.

        LW-DETR and RF-DETR train further groups of queries, each of which finds every object.
        """
        count = self.model.config.num_queries if predictions.proposals else None
        return predictions.logits[:, :count], predictions.boxes[:, :count]

    def _as_candidates(self, logits: Tensor, boxes: Tensor, extent: Tensor) -> Candidates:
        if logits.shape[1] > self.class_count:  # a softmax, whose last output is "no object"
            logits = softmax_log_odds(logits)[:, :-1]
        pixels = box_convert(boxes, "cxcywh", "xyxy") * extent
        return Candidates(boxes=pixels[:, None].expand(-1, logits.shape[1], -1), logits=logits)

    def _detect(self, logits: Tensor, boxes: Tensor, extent: Tensor) -> Detections:
        found = self._as_candidates(logits, boxes, extent)
        if logits.shape[1] > self.class_count:  # a query has one class
            best, columns = found.logits.max(dim=1)
            order = best.argsort(descending=True, stable=True)[: self.limit]
            boxes, best, columns = found.boxes[order, 0], best[order], columns[order]
        else:
            boxes, best, columns = best_pairs(found.boxes[:, 0], logits, self.limit)
        return {"boxes": boxes, "scores": best.sigmoid(), "labels": columns + 1}


class _WideBoxes(TorchFunctionMode):
    """Keeps the layers that give coordinates in float32: bfloat16 would round them by pixels."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and (args[1].ndim == 1 or len(args[1]) <= 4):
            with torch.autocast(args[0].device.type, enabled=False):
                wide = [None if each is None else widened(each) for each in args]
                return func(*wide, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
