"""The Adversarial Robustness Toolbox's attacks on one image. Budgets and steps count levels."""

import numpy as np
import torch
from art.attacks.evasion import AdversarialPatchPyTorch, ProjectedGradientDescent
from art.estimators.object_detection import PyTorchFasterRCNN
from torch import Tensor

from mart import attacks
from mart.boxes import learnable_target
from mart.pixels import from_levels, to_levels
from mart.types import Target


def art_inputs(model: torch.nn.Module, image: Tensor, target: Target) -> tuple:
    kind, image = "gpu" if image.is_cuda else "cpu", image.cpu()
    estimator = PyTorchFasterRCNN(model, tuple(image.shape), clip_values=(0, 1), device_type=kind)
    truth = {key: value.numpy() for key, value in learnable_target(target, image).items()}
    return estimator, image[None].numpy(), [truth | {"scores": np.ones(len(truth["labels"]))}]


def art_pgd(
    model: torch.nn.Module, eps: int, steps: int, step: float, image: Tensor, target: Target
) -> Tensor:
    estimator, pixels, truth = art_inputs(model, image, target)
    attack = ProjectedGradientDescent(
        estimator, eps=eps / 255, eps_step=step / 255, max_iter=steps, verbose=False
    )
    attacked = to_levels(torch.from_numpy(attack.generate(pixels, truth)[0])).to(image.device)
    if (attacked.int() - to_levels(image)).abs().max() > eps:
        raise RuntimeError("ART left its budget.")
    return from_levels(attacked)


def art_patch(
    model: torch.nn.Module, size: float, steps: int, step: float, image: Tensor, target: Target
) -> Tensor:
    estimator, pixels, truth = art_inputs(model, image, target)
    place = attacks.Patch(placement="center", size=size).places(attacks.Scene(image, target))
    (left, top), _, (right, _), _ = place[0].int().tolist()
    attack = AdversarialPatchPyTorch(
        estimator,
        rotation_max=0.0,
        learning_rate=step / 255,
        max_iter=steps,
        patch_shape=(3, right - left, right - left),
        patch_location=(left, top),
        patch_type="square",
        targeted=False,
        verbose=False,
    )
    attack.generate(pixels, truth)
    attacked = to_levels(torch.from_numpy(attack.apply_patch(pixels, scale=1.0)[0]))
    changed = (attacked != to_levels(image)).any(dim=0)
    inside = changed[top : top + right - left, left:right]
    if min(inside.float().mean(), inside.sum() / changed.sum()) < 0.95:
        raise RuntimeError("ART's patch is not where ours is.")
    return from_levels(attacked)
