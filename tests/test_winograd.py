"""Convolution by tiles against torch's own."""

import random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mart.detectors.fast.products import ONLY_AVX2
from mart.detectors.fast.winograd import run_layers
from mart.runtime.freezing import frozen


def operations(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_equal_the_plain_convolution(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    height = draw.choice([1, 3, 44, 45, 46, 47, 90])
    width = 2000 // height + draw.randint(1, 60)
    conv = nn.Conv2d(128, draw.choice([128, 130]), 3, padding=1, bias=seed % 2 == 0)
    x = torch.randn(draw.randint(1, 2), 128, height, width)
    x = x.to(memory_format=draw.choice([torch.channels_last, torch.contiguous_format]))
    assert list(operations(lambda: run_layers(conv, x))) == ["mart.winograd"]

    inputs = [x.requires_grad_(), *conv.parameters()]
    tiled, plain = run_layers(conv, x).mul_(2), conv(x).mul_(2)
    upstream = torch.randn_like(plain)
    results = [[out, *torch.autograd.grad(out, inputs, upstream)] for out in (tiled, plain)]
    for ours, reference in zip(*results, strict=True):
        assert ours.shape == reference.shape
        assert (ours - reference).abs().max() <= 2e-5 * reference.abs().max()


def test_kept_filters_give_the_same_values_and_gradients():
    conv, x = nn.Conv2d(128, 130, 3, padding=1), torch.randn(1, 128, 50, 50, requires_grad=True)

    def value_and_gradient():
        value = run_layers(conv, x)
        return value, torch.autograd.grad(value.square().sum(), x)

    expected = value_and_gradient()
    with frozen(conv):
        torch.testing.assert_close([value_and_gradient(), value_and_gradient()], [expected] * 2)


@pytest.mark.skipif(not ONLY_AVX2, reason="other CPUs have one threshold")
def test_a_small_map_is_tiled_only_while_its_filters_are_kept():
    conv, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 16, 20)
    assert list(operations(lambda: run_layers(conv, x))) == ["aten.convolution"]
    with frozen(conv):
        torch.testing.assert_close(run_layers(conv, x), conv(x), rtol=0, atol=5e-5)
        assert list(operations(lambda: run_layers(conv, x))) == ["mart.winograd"]


def test_flops_do_not_depend_on_the_method():
    conv, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 50, 50, requires_grad=True)
    tiled = operations(lambda: run_layers(conv, x).sum().backward())
    assert sum(tiled.values()) == sum(operations(lambda: conv(x).sum().backward()).values())


@pytest.mark.parametrize(
    "settings",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}],
)
def test_other_convolutions_run_unchanged(settings):
    conv, x = nn.Conv2d(128, 128, 3, **{"padding": 1} | settings), torch.randn(1, 128, 50, 50)
    assert torch.equal(run_layers(conv, x), conv(x))


def test_hooks_and_autocast_run_unchanged():
    layers, x = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1)), torch.randn(1, 128, 50, 50)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(run_layers(layers, x), layers(x))
    layers[0].register_forward_hook(lambda _module, _inputs, output: output * 0)
    assert not run_layers(layers, x).any()


def test_a_layer_that_is_used_twice_runs_twice():
    conv, x = nn.Conv2d(2, 2, 1), torch.randn(1, 2, 4, 4)
    assert torch.equal(run_layers(nn.Sequential(conv, conv), x), conv(conv(x)))


def test_the_operator_can_be_compiled():
    x, weight, bias = torch.randn(2, 3, 9, 6), torch.randn(4, 3, 3, 3), torch.randn(4)
    inputs = [each.requires_grad_() for each in (x, weight, bias)]
    assert set(torch.library.opcheck(torch.ops.mart.winograd, inputs).values()) == {"SUCCESS"}
