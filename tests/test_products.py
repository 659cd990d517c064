"""Matrix products through oneDNN against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from mart.detectors.fast import products
from mart.detectors.fast.products import linear, paired_products


@pytest.fixture(autouse=True)
def through_onednn_on_any_cpu(monkeypatch):
    monkeypatch.setattr(products, "ONLY_AVX2", False)


def test_paired_products_equal_torch_s():
    first, second = torch.randn(3, 5, 7), torch.randn(3, 7, 2)
    torch.testing.assert_close(paired_products(first, second), first @ second)


@pytest.mark.parametrize("rows", [0, 1, 37])
@pytest.mark.parametrize("learning", ["nothing", "weight", "bias"])
def test_values_gradients_and_flops_equal_torch_s(rows, learning):
    torch.manual_seed(0)
    x = torch.randn(50, rows).T.requires_grad_()
    weight = torch.randn(20, 50, requires_grad=learning == "weight")
    bias = torch.randn(20, requires_grad=learning == "bias")
    leaves, results = [each for each in (x, weight, bias) if each.requires_grad], []
    for layer in linear, F.linear:
        with FlopCounterMode(display=False) as counter:
            value = layer(x, weight, bias).relu_()
            gradients = torch.autograd.grad(value.sum(), leaves)
        results.append([value, gradients, counter.get_total_flops()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_autocast_and_float64_keep_their_types():
    x, weight = torch.randn(3, 5), torch.randn(4, 5)
    assert linear(x.double(), weight.double()).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(x, weight).dtype == torch.bfloat16


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only beside MKL")
def test_the_operator_can_be_compiled():
    inputs = torch.randn(3, 5, requires_grad=True), torch.randn(4, 5), torch.randn(4)
    assert set(torch.library.opcheck(torch.ops.mart.linear, inputs).values()) == {"SUCCESS"}
