"""The optimizer that hardens trained weights.

Muon is from Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks". Its
steps are sized to match Adam's, as in Liu et al. (2025), "Muon is Scalable for LLM Training". That
of torch takes no convolutions, and computes in bfloat16, which many CPUs only emulate.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the polynomial's coefficients
_ADAMS_STEP = 0.2  # the usual root mean square of its step, at a rate of 1
# A layer with fewer outputs mostly gives scores or coordinates, and is left to Adam.
_LEAST_OUTPUTS = 16
# Root mean squares of a layer's weights. At the usual one, the layer learns at the given rate.
_USUAL_SIZE, _LEAST_SIZE = 0.05, 0.01
# An attack's noise enters there, so that layer has the most to unlearn.
_FIRST_LAYER_GAIN = 5
_MOST_PICTURE_CHANNELS = 4


class Muon(torch.optim.AdamW):
    """Orthogonal steps for the weights of convolutions and linear layers, and AdamW for the rest.

    Each such layer learns at a rate in proportion to the size of its weights at the start. A
    pretrained backbone's may be twenty times those of the head, and one rate would suit neither.
    """

    def __init__(self, network: nn.Module, groups: list[dict[str, Any]], **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self._first_weights = {
            layer.weight
            for layer in network.modules()
            if isinstance(layer, nn.Conv2d) and layer.in_channels <= _MOST_PICTURE_CHANNELS
        }

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and len(weight) >= _LEAST_OUTPUTS:
                    self._move(weight, weight.grad, group)
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, decay = self.state[weight], group["betas"][0]
        if not state:
            size = weight.square().mean().sqrt().clamp(min=_LEAST_SIZE)
            gain = _FIRST_LAYER_GAIN if weight in self._first_weights else 1
            state["scale"] = gain * size / _USUAL_SIZE
            state["momentum"] = torch.zeros_like(weight)
            state["step"] = torch.zeros(())  # AdamW looks for it when a state is loaded
        state["momentum"].lerp_(gradient, 1 - decay)
        heading = gradient.lerp(state["momentum"], decay).flatten(1)  # Nesterov's
        update = orthogonalized(heading).reshape(weight.shape)
        rate = group["lr"] * _ADAMS_STEP * math.sqrt(max(heading.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcmul_(update, state["scale"], value=-rate)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Keep a matrix's singular vectors, and bring all but its tiniest singular values near 1.

    The iteration runs on the small Gram matrix, so a wide matrix is multiplied only twice.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    # The iteration would blow up the rounding errors of TF32, which a user's code may turn on.
    is_rounded = torch.backends.cuda.matmul.fp32_precision == "tf32" and not matrix.is_mps
    matrix = matrix.double() if is_rounded else matrix.float()
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    gram = matrix @ matrix.T
    constant, linear, square = _NEWTON_SCHULZ
    product = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.addmm(gram, gram, gram, beta=linear, alpha=square)
        factor.diagonal().add_(constant)
        product = factor @ product
        gram = factor @ gram @ factor
    return product @ matrix
