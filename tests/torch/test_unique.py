import pytest
import torch

from ruda.kernels import get_runtime

pytestmark = pytest.mark.host


@pytest.mark.parametrize("dim", [0, 1])
def test_long_slices_are_told_apart_in_few_launches(dim):
    x = torch.zeros(100, 3000)
    x[:, [5, 700, 2999]] = torch.randint(3, (100, 3)).float()
    ours, before = x.to("ruda"), get_runtime().stats().launches
    found = ours.unique(return_inverse=True, return_counts=True, dim=dim)
    assert get_runtime().stats().launches - before < 300
    for got, expected in zip(found, x.unique(return_inverse=True, return_counts=True, dim=dim), strict=True):
        assert torch.equal(got.cpu(), expected)
