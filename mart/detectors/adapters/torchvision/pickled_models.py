"""The settings of a torchvision detector that was pickled whole, which no state dict holds.

The file's layers arrive as placeholders. mart builds the detector anew, copies attributes such as
thresholds and anchor sizes onto it, and refuses the file if the two would still differ.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

from mart.detectors.adapter import Blueprint
from mart.errors import UserError
from mart.storage.checkpoints import MOST_SIDE, Checkpoint, checked_checkpoint, require_type
from mart.storage.unpickling import layers_of, require_plain

_WAY_OUT = "Load this model yourself, and give it as model=python or to mart.evaluate."
_Side = Annotated[int, msgspec.Meta(ge=1, le=MOST_SIDE)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=100_000)]
_Few = Annotated[list[float], msgspec.Meta(max_length=100)]
_Levels = Annotated[list[_Few], msgspec.Meta(max_length=100)]


class _Attributes(TypedDict, total=False):
    """What mart sets on its own build of a layer, under torchvision's names."""

    image_mean: _Few
    image_std: _Few
    size_divisible: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    fixed_size: tuple[_Side, _Side] | None
    sizes: _Levels
    aspect_ratios: _Levels
    scales: _Few | None
    steps: _Few | None
    clip: bool
    _pre_nms_top_n: dict[str, _Count]
    _post_nms_top_n: dict[str, _Count]
    topk_candidates: _Count
    score_thresh: float
    nms_thresh: float
    featmap_names: list[str]
    sampling_ratio: Annotated[int, msgspec.Meta(le=16)]
    canonical_scale: float
    canonical_level: float
    eps: float


# Attributes by name, under the path of their layer.
LayerAttributes = dict[str, dict[str, object]]

_SET = tuple(_Attributes.__annotations__)
# These shape a layer, so they must be those of our build.
_COMPARED = ("stride", "padding", "dilation", "padding_mode", "kernel_size", "ceil_mode", "coding")
_WITHOUT_EFFECT = ("Identity", "Dropout", "Dropout2d", "StochasticDepth")


def read_settings(content: object, checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Add what a pickled detector in `content` says of itself to the checkpoint of its weights."""
    holders = [content]
    if isinstance(content, Mapping):
        holders = [content.get(key) for key in ("state_dict", "model", "model_state_dict")]
    models = (layer for holder in holders for _, layer in layers_of(holder) if _is_detector(layer))
    model = next(models, None)
    if model is None:
        return checkpoint
    layers = dict(layers_of(model))
    for place, layer in layers.items():
        if any(
            vars(layer).get(name) for name in ("_forward_hooks", "_forward_pre_hooks", "forward")
        ):
            raise UserError(
                f"The {place or 'model'} in {path} has a hook or a forward of its own, and a file "
                f"never runs code. {_WAY_OUT}"
            )
    blueprint = describe_layers(layers)
    require_plain(blueprint, str(path))
    stored = {"state_dict": checkpoint.state_dict, "blueprint": blueprint}
    return checked_checkpoint(stored | {"model_settings": _model_settings(layers)}, path)


def describe_layers(layers: Mapping[str, object]) -> Blueprint:
    """Give what `differences` compares, for the layers of a model or for their placeholders."""
    return {
        "attributes": {place: _attributes_of(layer) for place, layer in layers.items()},
        "kinds": {
            place: type(layer).__name__
            for place, layer in layers.items()
            if not any(vars(layer).get(group) for group in ("_modules", "_parameters", "_buffers"))
        },
    }


def differences(
    network: nn.Module, checkpoint: Checkpoint, path: Path, *, keep_eps: bool
) -> LayerAttributes:
    """Give, by layer, the attributes that make our build the same as the pickled detector.

    Args:
        keep_eps: The command has chosen the epsilon of the norms.
    """
    blueprint, layers = checkpoint.blueprint or {}, dict(network.named_modules())
    stored, kinds = blueprint.get("attributes", {}), blueprint.get("kinds", {})
    require_type(stored, dict[str, _Attributes], path)
    require_type(kinds, dict[str, str], path)
    _require_same_kinds(layers, kinds, path)
    changed: LayerAttributes = {}
    for place in sorted(stored.keys() & layers.keys()):
        own = _attributes_of(layers[place])
        for name, value in stored[place].items():
            if name not in own or value == own[name] or (name == "eps" and keep_eps):
                continue
            if name not in _SET:
                raise UserError(
                    f"The {place or 'model'} in {path} has {name}={value}, where mart builds "
                    f"{own[name]}. {_WAY_OUT}"
                )
            changed.setdefault(place, {})[name] = value
    return changed


def apply_settings(network: nn.Module, attributes: LayerAttributes) -> None:
    for place, values in attributes.items():
        layer = network.get_submodule(place)
        vars(layer).update(values)
        _renew_anchors(layer)


def _require_same_kinds(
    layers: Mapping[str, nn.Module], kinds: Mapping[str, str], path: Path
) -> None:
    """Compare the layers without weights, which a state dict doesn't show."""
    anywhere = {type(layer).__name__ for layer in layers.values()} | {*_WITHOUT_EFFECT}
    for place, kind in kinds.items():
        # Older releases of torchvision keep some layers in other places.
        allowed = anywhere
        if place in layers and not layers[place]._modules:
            allowed = {type(layers[place]).__name__}
        if kind not in allowed:
            raise UserError(
                f"The {place} in {path} is a {kind}, which mart doesn't build there. {_WAY_OUT}"
            )


def _is_detector(layer: Any) -> bool:
    return type(layer._modules.get("transform")).__name__ == "GeneralizedRCNNTransform"


def _attributes_of(layer: object) -> dict[str, object]:
    own = dict(vars(layer))
    if "featmap_names" in own:
        own.pop("scales", None)  # RoI pooling works them out in its first pass
    coder_weights = getattr(own.get("box_coder"), "weights", None)
    if coder_weights is not None:
        own["coding"] = coder_weights
    return {name: _as_lists(own[name]) for name in (*_SET, *_COMPARED) if name in own}


def _as_lists(value: Any) -> Any:
    require_plain(value, "A setting of the pickled model")
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") and value.numel() <= 100 else value


def _model_settings(layers: Mapping[str, object]) -> dict[str, object]:
    """Those that are keys of the `model` config, which a command may override."""
    transform, head = vars(layers["transform"]), vars(layers.get("roi_heads", layers[""]))
    settings = {"detections_per_image": head.get("detections_per_img")}
    if transform.get("fixed_size") is None:
        sizes = transform.get("min_size")  # training draws one, and a test takes the last
        settings["min_size"] = sizes[-1] if isinstance(sizes, list | tuple) and sizes else sizes
        settings["max_size"] = transform.get("max_size")
    return {key: value for key, value in settings.items() if value is not None}


def _renew_anchors(layer: nn.Module) -> None:
    """Anchor generators work out their base anchors when they are made."""
    if isinstance(layer, AnchorGenerator):
        layer.cell_anchors = AnchorGenerator(layer.sizes, layer.aspect_ratios).cell_anchors
    elif isinstance(layer, DefaultBoxGenerator):
        layer._wh_pairs = layer._generate_wh_pairs(len(layer.aspect_ratios))
