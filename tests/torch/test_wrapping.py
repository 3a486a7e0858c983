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
