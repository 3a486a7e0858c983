"""Attention and norms on the device, for data far from 1."""

import pytest
import torch
from torch.nn import functional

from tests.support.modules import assert_near, moved

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]


def check(function, *operands, tolerance=1e-5, floor=0.0):
    ours, theirs = ([x.requires_grad_() for x in side] for side in moved(operands))
    got, expected = function(*ours), function(*theirs)
    assert_near(got, expected, tolerance)
    grad = torch.randn(expected.shape).to(got.dtype)
    torch.autograd.backward([got, expected], [grad.to(got), grad.to(expected)])
    for mine, other in zip(ours, theirs, strict=True):
        assert_near(mine.grad, other.grad, tolerance, floor=floor)


@pytest.mark.parametrize("largest", [3e5, 3e7, 3e9])
def test_attention_with_huge_scores(largest):
    query, key, value = torch.randn(3, 2, 40, 32, generator=torch.Generator().manual_seed(0))
    growth = (largest / 4) ** 0.5
    check(functional.scaled_dot_product_attention, query * growth, key * growth, value, floor=1)


def test_weight_norm_of_a_huge_direction():
    check(lambda v, g: torch._weight_norm(v, g, 0), torch.randn(3, 20) * 3e30, torch.randn(3, 1))


def test_a_float32_bias_beside_halves_has_a_float32_gradient():
    x, bias = torch.randn(3, 2).half().to("ruda"), torch.zeros(2, device="ruda", requires_grad=True)
    functional.layer_norm(x, (2,), None, bias).backward(torch.full_like(x, 6e4))
    assert bias.grad.tolist() == [18e4] * 2


def test_attention_weights_of_halves_are_scaled_before_they_can_overflow():
    x, identity = torch.full((1, 2, 64), 40.0).half().to("ruda"), torch.eye(64).half().to("ruda")
    projections = identity.repeat(3, 1), 0 * identity[0].repeat(3), identity, 0 * identity[0]
    _, weights = torch._native_multi_head_attention(x, x, x, 64, 1, *projections)
    assert weights.flatten().tolist() == [0.5] * 4
