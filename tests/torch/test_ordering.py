"""Selection by rank and searches on the device, at sizes that are worked on in batches."""

import pytest
import torch

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]

CALLS = {
    "median": lambda x: x.median(1).indices,
    "kthvalue": lambda x: x.kthvalue(3, 0).values,
    "searchsorted": lambda x: torch.searchsorted(x[:, :3].sort().values, x),
    "histc": lambda x: x.histc(64, 0, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_scratch_memory_stays_near_the_size_of_the_operand(name):
    x = torch.rand(2**13 + 1, 2**10)
    ours = x.to("ruda")
    torch.ruda.reset_peak_memory_stats()
    before = torch.ruda.memory_allocated()
    found = CALLS[name](ours)
    assert torch.ruda.max_memory_allocated() - before - found.nbytes <= x.nbytes + 2 * found.nbytes + 2**24
    assert torch.equal(found.cpu(), CALLS[name](x))


ON_ONE_LINE = {
    "median": lambda x: x.median(),
    "nanmedian": lambda x: x.nanmedian(0).values,
    "kthvalue": lambda x: x[None].kthvalue(len(x) // 3).values,
    "topk": lambda x: x.topk(len(x) // 8).values,
}


@pytest.mark.parametrize("name", ON_ONE_LINE)
def test_selecting_from_one_long_line_takes_less_scratch_memory_than_the_line(name):
    x = torch.randn(2**23 + 5)
    x[77] = torch.nan if name == "nanmedian" else 0
    ours = x.to("ruda")
    torch.ruda.reset_peak_memory_stats()
    before = torch.ruda.memory_allocated()
    found = ON_ONE_LINE[name](ours)
    assert torch.ruda.max_memory_allocated() - before <= x.nbytes + 6 * found.nbytes
    assert torch.equal(found.cpu(), ON_ONE_LINE[name](x))
