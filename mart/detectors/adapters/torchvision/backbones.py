"""ResNets with frozen norms, and where their ImageNet weights come from."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from mart.errors import UserError, require_int, require_number
from mart.storage.checkpoints import load_checkpoint, load_weights

_STAGES_FROM_THE_TOP = ("layer4", "layer3", "layer2", "layer1", "conv1")


def resnet(name: str, *, weights: str | None, trainable_layers: int, channels: int = 3) -> ResNet:
    """Build `resnet18` or `resnet50`. Its norms are frozen, whatever the weights.

    Args:
        weights: `torchvision`, `hf:<repo>`, a file, or None for random weights.
        trainable_layers: How many of the five stages learn, counted from the top.
        channels: Those beyond the first three start with zero weights, and always learn.
    """
    if require_int("trainable_backbone_layers", trainable_layers, minimum=0) > 5:
        raise UserError(f"trainable_backbone_layers={trainable_layers} must be from 0 to 5.")
    network: ResNet = models.get_model(name, norm_layer=FrozenBatchNorm2d)
    network.fc = nn.Identity()
    if weights is None:
        _damp_residual_branches(network)
    else:
        state = {k: v for k, v in _fetch(name, str(weights)).items() if not k.startswith("fc.")}
        load_weights(network, state, mismatch=f"backbone_weights={weights} is no {name}")
    for key, parameter in network.named_parameters():
        parameter.requires_grad_(key.startswith(_STAGES_FROM_THE_TOP[:trainable_layers]))
    if channels > 3:
        colour_weights = network.conv1.weight.detach()
        network.conv1 = nn.Conv2d(channels, 64, kernel_size=7, stride=2, padding=3, bias=False)
        with torch.no_grad():
            network.conv1.weight.zero_()[:, :3] = colour_weights
    return network


def set_frozen_eps(network: nn.Module, eps: float | None) -> None:
    """None leaves the frozen norms as they are."""
    for norm in network.modules():
        if eps is not None and isinstance(norm, FrozenBatchNorm2d):
            norm.eps = require_number("norm_eps", eps)


def _damp_residual_branches(network: ResNet) -> None:
    # Frozen norms don't normalise random weights: each block would double the variance.
    for block in network.modules():
        if isinstance(block, BasicBlock):
            block.bn2.weight.fill_(0.25)
        elif isinstance(block, Bottleneck):
            block.bn3.weight.fill_(0.25)


def _fetch(name: str, source: str) -> dict[str, Tensor]:
    choices = f"torchvision, hf:timm/{name}.a1_in1k, a file, or null for random weights"
    if source != "torchvision" and not source.startswith("hf:"):
        if not Path(source).is_file():
            raise UserError(f"backbone_weights={source} is no file. Choose {choices}.")
        return load_checkpoint(Path(source)).state_dict
    try:
        if source == "torchvision":
            # V1 is what torchvision's detection recipes start from.
            imagenet = models.get_model_weights(name)["IMAGENET1K_V1"]
            return dict(imagenet.get_state_dict(check_hash=True, weights_only=True))
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(source.removeprefix("hf:"), "model.safetensors")
    except Exception as error:  # each client has its own kinds
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"backbone_weights={source} could not be downloaded ({cause}). "
            f"Set model.backbone_weights to another source: {choices}."
        ) from error
    return load_checkpoint(Path(path)).state_dict
