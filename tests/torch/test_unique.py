import pytest
import torch

from ruda.kernels import get_runtime

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]


@pytest.mark.parametrize("dim", [0, 1])
def test_long_slices_are_told_apart_in_few_launches(dim):
    x = torch.zeros(100, 3000)
    x[:, [5, 700, 2999]] = torch.randint(3, (100, 3)).float()
    ours, before = x.to("ruda"), get_runtime().stats().launches
    found = ours.unique(return_inverse=True, return_counts=True, dim=dim)
    assert get_runtime().stats().launches - before < 300
    for got, expected in zip(found, x.unique(return_inverse=True, return_counts=True, dim=dim), strict=True):
        assert torch.equal(got.cpu(), expected)


@pytest.mark.host
def test_the_inverse_of_many_elements_takes_no_more_scratch_memory_than_operand_and_results():
    x = torch.arange(2**23 + 3).mul(7).remainder(100).float()
    ours = x.to("ruda")
    torch.ruda.reset_peak_memory_stats()
    before = torch.ruda.memory_allocated()
    _, inverse = ours.unique(return_inverse=True)
    assert torch.ruda.max_memory_allocated() - before <= x.nbytes + 2 * inverse.nbytes + 2**25
    assert torch.equal(inverse.cpu(), x.long())
