"""Work on a simulated GPU that refuses what CUDA refuses in torch's deterministic mode.

    MART_SIMULATED_CUDA=FILE python -m tests.deterministic_cuda WORK [OVERRIDE ...]

Each work raises if it fails. It needs a process of its own, because a simulation can't be undone.
"""

import os
import re
import runpy
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import roi_align

import mart
from mart import attacks, detectors
from mart.__main__ import main
from mart.attacks.methods.universal import read_picture
from mart.evaluation.store.fit_files import CheckpointFolder
from mart.pixels import sampled_at
from mart.runtime.freezing import frozen
from tests import families

# The kernels behind the list in the docstring of `torch.use_deterministic_algorithms`.
REFUSED = re.compile(
    r"_?(avg_pool3d|adaptive_(avg|max)_pool.d|fractional_max_pool.d|grid_sampler_.d|ctc_loss"
    r"|upsample_(linear|bilinear|bicubic|trilinear).d(_aa)?|(reflection|replication)_pad.d)_backward"
    r"\..*|(max_unpool.d|nll_loss2d_forward|put_?|histc)\..*|(nan)?median\.dim.*"
    r"|roi_align_backward\..*"
)
DEFENSES = [
    *(detectors.Blur(), detectors.Median(), detectors.RandomResize()),
    *(detectors.Jpeg(), detectors.BitDepth(), detectors.Noise()),
]
PICTURE = families.pictures(1, size=(72, 108))[0]  # which every family resizes
TARGET = {"boxes": torch.tensor([[8.0, 6, 50, 44]]), "labels": torch.tensor([1])}


class Killed(BaseException):
    pass


class Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in args)
        is_asked = torch.are_deterministic_algorithms_enabled()
        if on_gpu and is_asked and REFUSED.fullmatch(func.__name__):
            raise RuntimeError(f"{func} does not have a deterministic implementation")
        return func(*args, **(kwargs or {}))


def value_and_gradient(function, device):
    image = PICTURE.clone().to(device).requires_grad_()
    value = function(image)
    assert value.device == image.device
    weights = torch.rand(value.shape, generator=torch.manual_seed(0))
    (gradient,) = torch.autograd.grad(value, image, weights.to(value))
    assert gradient.any()
    return value.detach().cpu(), gradient.cpu()


def require_torchs_own_values(function):
    found = value_and_gradient(function, "cuda")
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, value_and_gradient(function, "cpu"), atol=1e-4, rtol=1e-4)
    torch.use_deterministic_algorithms(True)


def warp(image):
    grid = 2 * torch.rand(9, 7, 2, generator=torch.manual_seed(0)) - 1
    return sampled_at(image, grid.to(image.device))


def own_operators():
    """They work wherever they are called, as in a training loop of the user's."""
    for function in detectors.Blur(), detectors.Median(), warp:
        require_torchs_own_values(function)


def others_layers():
    def in_an_attack(layer, image):
        with frozen(layer):
            return layer(image[None])

    def class_loss(scores):
        return F.cross_entropy(scores, torch.ones_like(scores[:, 0]).long())

    layers = [
        *(nn.Upsample(scale_factor=0.7, mode=mode) for mode in ("bilinear", "bicubic", "area")),
        partial(F.interpolate, size=(20, 30), mode="bicubic", antialias=True),
        *(nn.ReflectionPad2d(2), nn.ReplicationPad2d(2), nn.AvgPool3d(2)),
        *(nn.AdaptiveAvgPool2d(5), nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(5)),
        *(lambda x: x.median(1).values, lambda x: torch.nanmedian(input=x, dim=1)[0], class_loss),
        lambda x: roi_align(x, [TARGET["boxes"].to(x)], 3),
    ]
    for layer in layers:
        require_torchs_own_values(partial(in_an_attack, layer))
    compiled = torch.compile(layers[3], backend="eager")
    require_torchs_own_values(partial(in_an_attack, compiled))
    half = PICTURE.cuda().half().requires_grad_()
    assert in_an_attack(layers[3], half).dtype == torch.half


def evaluate(model, chosen, **settings):
    results = mart.evaluate(model, [(PICTURE, TARGET)], chosen, device="cuda", **settings)
    assert results.content["numerics"]["deterministic"]
    for name in chosen:
        assert not results.content["attacks"][name]["checks"]["dead_gradient_images"], name
    return results


def every_family():
    chosen = {"fgsm": attacks.fgsm(), "erode": attacks.fgsm(objective="erode")}
    evaluate(families.torchvision_model("fasterrcnn_mobilenet_v3_large_320_fpn"), chosen)
    for kind in "detr", "rt_detr":
        with tempfile.TemporaryDirectory() as folder:
            for part in families.transformers_model(kind):
                part.save_pretrained(folder)
            detector = detectors.transformers_model(repo=folder)
        evaluate(detector, chosen, precision=16 if kind == "detr" else 32)
        # Outside an attack too, as in a training loop of the user's.
        image = PICTURE.cuda().requires_grad_()
        target = {key: value.cuda() for key, value in TARGET.items()}
        sum(detector.cuda()([image], [target]).losses.values()).backward()
        assert image.grad.any()


def every_defense_and_attack():
    model = families.yolo_model("yolov8n")
    chosen = {
        "patch": attacks.patch(steps=1),
        "standard": attacks.standard(max_gradients=3),
        "square": attacks.square(queries=2),
        "transfer": attacks.transfer(surrogate=model, steps=2),
        "universal_patch": attacks.universal_patch(steps=1, resolution=8),
        "universal_perturbation": attacks.universal_perturbation(steps=1, resolution=8),
    }
    detector = mart.as_detector(model.cuda())
    for name in "universal_patch", "universal_perturbation":
        chosen[name].fit(detector, [([PICTURE.cuda()], [TARGET])], device=detector.device)
    evaluate(model, chosen)
    results = evaluate(model, {"pgd": attacks.pgd(steps=1, draws=1)}, defense=DEFENSES)
    # A refused backward pass would be taken for a defence that has no gradient.
    on_cpu = [detectors.Defended(detector, each).examine(PICTURE) for each in DEFENSES]
    assert results.content["probe"]["defenses"] == on_cpu, on_cpu


def fitted_patches():
    """The fit of `standard_patch` is killed at its second checkpoint, and then goes on."""
    model = families.yolo_model("yolov8n")
    train = [(PICTURE.flip(-1), TARGET)]

    def picture_in(folder, chosen, precision):
        settings = {"fit_data": train, "precision": precision, "resamples": 0, "threshold": 0.01}
        results = evaluate(model, chosen, output_dir=folder, **settings)
        for name in chosen:
            assert "dead_in_fit" not in results.content["attacks"][name]["threat"], name
        return read_picture(folder / "attacks/sticker/picture.png")

    sticker = {"sticker": attacks.standard_patch(max_gradients=5)}
    universal = {"universal": attacks.universal_patch(placement="objects", steps=1)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        assert picture_in(folder / "32", sticker | universal, 32).float().std() > 5
        whole = picture_in(folder / "16", sticker | universal, 16)
        assert whole.float().std() > 5

        write, written = CheckpointFolder.write, []

        def killed_once(*arguments):
            written.append(1)
            if len(written) == 2:
                raise Killed
            write(*arguments)

        with mock.patch.object(CheckpointFolder, "write", killed_once):
            with suppress(Killed):
                picture_in(folder / "killed", sticker, 16)
            assert torch.equal(picture_in(folder / "killed", sticker, 16), whole)
        assert len(written) == 3


def operators():
    own_operators()
    others_layers()


def evaluations():
    every_family()
    every_defense_and_attack()


def command(*overrides):
    torch.use_deterministic_algorithms(False)
    assert main([*overrides, "trainer=gpu", "+trainer.deterministic=true"]) == 0


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    runpy.run_path(os.environ["MART_SIMULATED_CUDA"])["install"]()
    # The simulation has no cuDNN, and is like a card that is too old for Triton.
    torch.backends.cudnn.enabled = False
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=6, minor=0)
    torch.use_deterministic_algorithms(True)
    with Refusing():
        globals()[sys.argv[1]](*sys.argv[2:])
