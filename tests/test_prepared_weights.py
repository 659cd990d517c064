"""Weights are prepared beside the caller's model, once for as long as it is frozen."""

import copy

import pytest
import torch
from torchvision.models import resnet50
from torchvision.ops import FrozenBatchNorm2d

from mart import attacks
from mart.detectors import small_faster_rcnn
from mart.detectors.adapters.torchvision.two_stage import FasterRCNNDetector
from mart.detectors.adapters.transformers.loading import _FoldedResNet50
from mart.detectors.fast.folding import folded_stages
from mart.runtime.freezing import frozen

TARGET = {"boxes": torch.tensor([[8.0, 6, 30, 34]]), "labels": torch.tensor([1])}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return small_faster_rcnn(num_classes=3, min_size=48, max_size=64, fast_paths=False).model


def with_busy_norms(network):
    for name, buffer in network.named_buffers():
        buffer.add_(torch.rand_like(buffer) * 0.2)
        buffer.mul_(0.25 if name.endswith("bn3.weight") else 1)
    return network


def test_wrapping_and_attacking_leave_the_model_as_it_was(model):
    def described():
        tensors = model.state_dict(keep_vars=True).items()
        layout = {k: (t.data_ptr(), t.stride(), t.requires_grad, t.grad) for k, t in tensors}
        return layout, [(part.training, sorted(vars(part))) for part in model.modules()]

    before, values = described(), copy.deepcopy(model.state_dict())
    detector = FasterRCNNDetector(model)
    for attack in attacks.pgd(steps=1), attacks.standard(max_gradients=1):
        attack(detector, [torch.rand(3, 48, 64)], [TARGET])
    assert described() == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


def test_norms_are_folded_once_while_frozen_and_anew_afterwards(model):
    body, pixels = model.backbone.body, torch.rand(1, 3, 32, 32)
    with frozen(model):
        first = folded_stages(body, pixels)["layer3"]
        body.bn1.weight.mul_(2)
        assert torch.equal(folded_stages(body, pixels)["layer3"], first)
    with frozen(model):
        torch.testing.assert_close(folded_stages(body, pixels)["layer3"], body(pixels)["2"])


def test_each_precision_and_mode_gets_weights_that_suit_it(model):
    body, pixels = with_busy_norms(model.backbone.body), torch.rand(1, 3, 31, 31)
    with frozen(model):
        with torch.autocast("cpu", torch.bfloat16):
            assert folded_stages(body, pixels)["layer3"].dtype == torch.bfloat16
        with torch.inference_mode():
            folded_stages(body, pixels)
        features = folded_stages(body, pixels.requires_grad_())["layer3"]
        torch.testing.assert_close(features, body(pixels)["2"], rtol=1e-4, atol=1e-4)
        assert torch.autograd.grad(features.sum(), pixels)[0].any()


def test_the_folded_resnet_50_gives_the_original_s_stages_and_gradient():
    torch.manual_seed(0)
    original = with_busy_norms(resnet50(norm_layer=FrozenBatchNorm2d))
    original.fc = torch.nn.Identity()
    pixels = torch.rand(1, 3, 64, 96, requires_grad=True)
    x, expected = original.maxpool(original.relu(original.bn1(original.conv1(pixels)))), []
    for stage in original.layer1, original.layer2, original.layer3, original.layer4:
        expected.append(x := stage(x))
    folded = _FoldedResNet50(original)
    assert folded.state_dict().keys() == original.state_dict().keys()
    results = [
        [*stages, *torch.autograd.grad(sum(each.square().mean() for each in stages), pixels)]
        for stages in (folded(pixels), expected)
    ]
    for ours, reference in zip(*results, strict=True):
        assert (ours - reference).norm() <= 2e-3 * reference.norm()
