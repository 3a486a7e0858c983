"""Fused steps at the ends of their types' ranges, beside the CPU's unfused ones."""

import math

import pytest
import torch
from torch import optim

pytestmark = pytest.mark.host


def trained(device, kind, dtype, slopes, scale=None, **options):
    """A parameter of ones, after a step for each of its gradients."""
    p = torch.ones(3, dtype=dtype, device=device, requires_grad=True)
    optimizer = kind([p], fused=device == "ruda", **options)
    scaler = torch.amp.GradScaler(device, scale or 1, enabled=scale is not None)
    for slope in slopes:
        optimizer.zero_grad()
        scaler.scale((p * torch.tensor(slope, dtype=dtype, device=device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return p.detach().cpu()


@pytest.mark.parametrize(
    ("kind", "dtype", "slopes", "options"),
    [
        (optim.AdamW, torch.float16, [1e4, 1], {"eps": 1e-4}),
        (optim.Adam, torch.float16, [1, 1e4, 1], {"eps": 1e-4, "amsgrad": True, "maximize": True}),
        (optim.AdamW, torch.float32, [1e20, 1], {"lr": torch.tensor(0.5)}),
        (optim.AdamW, torch.float32, [1e30, 1], {}),
        (optim.AdamW, torch.float32, [1e15, 1], {"betas": (0.0, 0.0)}),
        (optim.AdamW, torch.float64, [0.3, -0.7, 0.1], {"weight_decay": 0.3, "eps": 0.1}),
    ],
)
def test_adam_takes_the_unfused_step_whatever_the_size_of_a_gradient(kind, dtype, slopes, options):
    got, expected = (trained(device, kind, dtype, slopes, **{"lr": 0.01, **options}) for device in ("ruda", "cpu"))
    torch.testing.assert_close(got, expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


def test_a_skipped_first_step_leaves_no_garbage_in_the_momentum():
    got = trained("ruda", optim.SGD, torch.float32, [math.inf, 1, 1], 4, lr=0.1, momentum=0.9)
    assert got.tolist() == pytest.approx([0.71] * 3)


@pytest.mark.parametrize("options", [{"dampening": 0.5}, {"nesterov": True, "maximize": True, "weight_decay": 0.1}])
@pytest.mark.parametrize("slopes", [[math.inf, math.nan, 1, math.inf, 2], [-0.0, 1]])
def test_the_first_step_that_is_taken_starts_the_momentum(options, slopes):
    got, expected = (
        trained(device, optim.SGD, torch.float32, slopes, 4, lr=0.1, momentum=0.9, **options)
        for device in ("ruda", "cpu")
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("scale", "streak"), [(3e38, 1), (4, 5)])
def test_a_scale_is_updated_as_on_the_cpu(scale, streak):
    def updated(device):
        state = torch.tensor([float(scale)], device=device), torch.tensor([streak], dtype=torch.int32, device=device)
        torch._amp_update_scale_(*state, torch.zeros(1, device=device), 2.0, 0.5, 2)
        return [each.item() for each in state]

    assert updated("ruda") == updated("cpu")
