"""Selection by rank and searches on the device, at sizes that are worked on in batches."""

import pytest
import torch

pytestmark = pytest.mark.host

CALLS = {
    "median": lambda x: x.median(1).indices,
    "kthvalue": lambda x: x.kthvalue(3, 0).values,
    "searchsorted": lambda x: torch.searchsorted(x[:, :3].sort().values, x),
    "histc": lambda x: x.histc(64, 0, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_scratch_memory_stays_near_the_size_of_the_operand(name):
    x = torch.rand(2**12 + 1, 2**10)
    ours = x.to("ruda")
    torch.ruda.reset_peak_memory_stats()
    before = torch.ruda.memory_allocated()
    found = CALLS[name](ours)
    assert torch.ruda.max_memory_allocated() - before - found.nbytes <= x.nbytes + 2 * found.nbytes + 2**24
    assert torch.equal(found.cpu(), CALLS[name](x))
