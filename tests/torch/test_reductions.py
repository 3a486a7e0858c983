"""Reductions on the device whose intermediates leave the range or the precision of their type."""

import math

import pytest
import torch

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]

REDUCTIONS = {
    "std": torch.std,
    "std_mean": lambda x: torch.stack(torch.std_mean(x)),
    "norm": torch.linalg.vector_norm,
    "3-norm": lambda x: torch.linalg.vector_norm(x, 3),
    "-2-norm": lambda x: torch.linalg.vector_norm(x, -2),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_powers_neither_overflow_nor_underflow(name):
    for values in ([3e30, -3e30, 1e30], [3e-25, -3e-25, 1e-25], [2e38, 1.9e38, 1.8e38]):
        x = torch.tensor(values)
        found = REDUCTIONS[name](x.to("ruda")).cpu()
        torch.testing.assert_close(found.double(), REDUCTIONS[name](x.double()), rtol=1e-5, atol=0)


def test_norms_and_logsumexp_of_zeros_infinities_and_nans():
    x = torch.tensor([[0, 0], [0, 3], [math.inf, 1], [math.nan, 1], [-math.inf, -math.inf], [3, -4]])
    for order in (0, 0.5, 1, 2, 3, -2, math.inf, -math.inf):
        torch.testing.assert_close(x.to("ruda").norm(order, 1).cpu(), x.norm(order, 1), equal_nan=True)
    for call in (torch.logsumexp, torch.logcumsumexp):
        torch.testing.assert_close(call(x.to("ruda"), 1).cpu(), call(x, 1), equal_nan=True)


def test_logsumexp_of_halves_is_summed_in_single_precision():
    found = torch.zeros(70_000, dtype=torch.float16, device="ruda").logsumexp(0)
    assert found.item() == torch.tensor(math.log(70_000)).half().item()


def test_logcumsumexp_does_not_stall():
    found = torch.zeros(2**18, 2, device="ruda").logcumsumexp(0)[:, 0].cpu()
    torch.testing.assert_close(found, torch.arange(1, 2**18 + 1).log(), rtol=1e-6, atol=0)


def test_a_norm_of_halves_makes_no_copy():
    x = torch.ones(2**20, dtype=torch.float16, device="ruda")
    torch.ruda.reset_peak_memory_stats()
    before = torch.ruda.memory_allocated()
    assert x.norm().item() == 2**10
    assert torch.ruda.max_memory_allocated() - before < x.nbytes / 8


def test_a_histogram_may_span_the_whole_range():
    x = torch.tensor([-3e38, -1e38, 1e37, 2e38, 3e38])
    assert x.to("ruda").histc(4).tolist() == x.double().histc(4).tolist()
