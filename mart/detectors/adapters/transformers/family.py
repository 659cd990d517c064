"""The family of transformers: adapt a model or a pipeline, or build one from its repository."""

from typing import Any

from mart.detectors.adapter import Adapter, require_colours
from mart.detectors.adapters.transformers.adapter import HuggingFaceDetector
from mart.detectors.adapters.transformers.inputs import (
    ChosenSides,
    Preprocessing,
    is_stored,
    prepares_as_detr,
    saved_processor,
    set_sides,
    sides_of,
    usual_processor,
)
from mart.detectors.adapters.transformers.loading import load_model, require_detr_outputs
from mart.detectors.adapters.transformers.saving import export
from mart.detectors.registry import Family
from mart.errors import UserError, warn


def _adapt(model: Any) -> Adapter | None:
    """Take a model, with the processor that was saved beside it, or a pipeline with its own."""
    kinds = {kind.__name__ for kind in type(model).__mro__ if "transformers." in kind.__module__}
    if "ObjectDetectionPipeline" in kinds:
        model, processor = model.model, model.image_processor
    elif any(name.endswith("ForObjectDetection") for name in kinds):
        processor = saved_processor(model.name_or_path) if is_stored(model.name_or_path) else None
    else:
        return None
    require_detr_outputs(model.config)
    return _with_processor(model, processor, (None, None), None)


def _with_processor(
    model: Any, saved: Any, sides: ChosenSides, limit: int | None
) -> HuggingFaceDetector:
    """Adapt the model with its `saved` processor, or if that is None with the usual one."""
    processor = saved or usual_processor(model.config)
    set_sides(processor, sides)
    detector = HuggingFaceDetector(model, processor=processor, detections_per_image=limit)
    detector.guesses_size = saved is None and sides == (None, None)
    if saved is None and model.name_or_path:
        warn(
            f"{model.name_or_path} has no image processor, so it gets the usual one of its kind. "
            f"{detector.preprocessing}"
        )
    return detector


def hugging_face(
    *,
    repo: str = "facebook/detr-resnet-50",
    num_classes: int | None = None,
    pretrained: bool = True,
    channels: int = 3,
    min_size: int | None = None,
    max_size: int | None = None,
    detections_per_image: int = 100,
    trainable_backbone_layers: int | None = None,
    fast_paths: bool = True,
) -> HuggingFaceDetector:
    """Load a DETR from the hub or a folder. Another `num_classes` gives it a new class head.

    Args:
        min_size: With `max_size`, None for that of its processor, or else DETR's 800 and 1333.
        trainable_backbone_layers: 5 lets all learn, and None those that transformers chooses.
    """
    require_colours("hf_detr", channels)
    model = load_model(
        repo,
        num_classes=num_classes,
        pretrained=pretrained,
        trainable_backbone_layers=trainable_backbone_layers,
        fast_paths=fast_paths,
    )
    if model.config.model_type != "detr":
        raise UserError(f"repo={repo} is a {model.config.model_type}, not a DETR. Use model=hf.")
    model.config.auxiliary_loss = False
    saved, sides = saved_processor(str(repo)), (min_size, max_size)
    if saved is not None and not prepares_as_detr(saved):
        return _with_processor(model, saved, sides, detections_per_image)
    own = Preprocessing().sides if saved is None else sides_of(saved)
    detector = HuggingFaceDetector(
        model,
        min_size=own[0] if min_size is None else min_size,
        max_size=own[1] if max_size is None else max_size,
        detections_per_image=detections_per_image,
    )
    detector.guesses_size = saved is None and sides == (None, None)
    return detector


def transformers_model(
    *,
    repo: str,
    num_classes: int | None = None,
    pretrained: bool = True,
    channels: int = 3,
    min_size: int | None = None,
    max_size: int | None = None,
    detections_per_image: int | None = None,
    trainable_backbone_layers: int | None = None,
    fast_paths: bool = True,
) -> HuggingFaceDetector:
    """Load any `AutoModelForObjectDetection` with its processor. None keeps its own setting."""
    require_colours("hf", channels)
    model = load_model(
        repo,
        num_classes=num_classes,
        pretrained=pretrained,
        trainable_backbone_layers=trainable_backbone_layers,
        fast_paths=fast_paths,
    )
    saved = saved_processor(str(repo))
    return _with_processor(model, saved, (min_size, max_size), detections_per_image)


TRANSFORMERS = Family(library="transformers", adapt=_adapt, export=export)
