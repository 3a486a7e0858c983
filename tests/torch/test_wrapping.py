"""Scalar operands that ruda refuses, and that PyTorch casts."""

import operator

import pytest
import torch

pytestmark = pytest.mark.host


@pytest.mark.parametrize("op", [operator.add, operator.iadd, operator.mul, operator.mod, operator.lt])
@pytest.mark.parametrize(("dtype", "number"), [(torch.uint8, 300), (torch.uint8, -2), (torch.float32, 1e60)], ids=str)
def test_a_scalar_that_does_not_fit_is_cast_as_on_the_cpu(op, dtype, number):
    x = torch.tensor([1, 2, 100], dtype=dtype)
    torch.testing.assert_close(op(x.to("ruda"), number).cpu(), op(x, number), equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda device: torch.arange(300, dtype=torch.uint8, device=device),
        lambda device: torch.searchsorted(torch.tensor([1, 50, 100], dtype=torch.uint8, device=device), 300),
        lambda device: torch.searchsorted(torch.tensor([1, 50, 100], dtype=torch.float16, device=device), 1e9),
        lambda device: torch.tensor([1, torch.inf, torch.nan], device=device).nan_to_num(-1e60, posinf=1e60),
        lambda device: torch.addmm(*torch.full((3, 2, 2), 0.125, dtype=torch.float16, device=device), alpha=70000),
    ],
)
def test_a_parameter_that_does_not_fit_is_taken_as_on_the_cpu(call):
    torch.testing.assert_close(call("ruda").cpu(), call("cpu"))
