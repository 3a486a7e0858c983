"""The supports and the rare events of the samplers. tests/fuzz/test_samplers.py tries their distributions."""

import math

import pytest
import torch
from scipy import stats

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]


def empty(count, dtype=torch.float32):
    return torch.empty(count, dtype=dtype, device="ruda")


@pytest.mark.parametrize(
    ("dtype", "low", "high", "count"),
    [(torch.bfloat16, 1, 2, 128), (torch.bfloat16, -2, -1, 128), (torch.float32, 1e6, 1e6 + 1, 16)],
)
def test_uniform_numbers_share_out_their_interval_and_stay_below_its_end(dtype, low, high, count):
    values, counts = empty(200_000, dtype).uniform_(low, high).cpu().unique(return_counts=True)
    assert values.tolist() == [low + i * (high - low) / count for i in range(count)]
    assert stats.chisquare(counts).pvalue > 1e-6


def test_an_interval_of_one_number_gives_that_number():
    assert empty(3, torch.bfloat16).uniform_(0.1, 0.1).tolist() == [torch.tensor(0.1).bfloat16().item()] * 3


def test_a_rare_event_is_as_rare_as_asked():
    """With 24 random bits, this many draws would hold eight."""
    mask = empty(2**27, torch.bool)
    before = torch.ruda.memory_allocated()
    torch.ruda.reset_peak_memory_stats()
    assert not mask.bernoulli_(1e-12).any()
    assert torch.ruda.max_memory_allocated() - before < 2**26


def test_the_parts_of_a_large_tensor_get_numbers_of_their_own():
    x = empty((2, 2**21 + 5)).fill_(2).uniform_().cpu()
    assert x.max() < 1
    assert len({tuple(row[start : start + 5].tolist()) for row in x for start in (0, 2**21)}) == 4


def test_exponential_halves_stay_above_zero():
    assert empty(200_000, torch.float16).exponential_(1e4).cpu().min() > 0


def test_large_geometric_counts_have_all_their_digits():
    assert 0.45 < (empty(10_000, torch.int64).geometric_(1e-10).cpu() % 2).double().mean() < 0.55


@pytest.mark.parametrize(("low", "high"), [(0, 3 * 2**61), (-(2**62), 2**63 - 1)])
def test_a_huge_range_of_integers_is_even(low, high):
    drawn = torch.randint(low, high, (10_000,), device="ruda").cpu()
    assert stats.kstest(drawn.double(), stats.uniform(float(low), float(high - low)).cdf).pvalue > 1e-6
    assert 0.45 < (drawn % 2).double().mean() < 0.55


def test_whole_numbers_in_a_float_type_stay_below_the_end():
    assert empty(10_000, torch.bfloat16).random_(1000, 1024).cpu().unique().tolist() == [*range(1000, 1024, 4)]


def test_a_weight_of_zero_is_never_drawn():
    weights = torch.rand(150_000) * (torch.rand(150_000) > 0.7)
    assert weights[torch.multinomial(weights.to("ruda"), 1_000_000, True).cpu()].min() > 0


def test_tiny_weights_after_a_large_one_keep_their_probability():
    weights = torch.full((2**18,), 2.0**-26)
    weights[0] = 1
    drawn = torch.multinomial(weights.to("ruda"), 1_000_000, True).cpu()
    tiny = drawn[drawn > 0]
    assert stats.binomtest(len(tiny), len(drawn), 1 / 257).pvalue > 1e-6
    assert stats.chisquare((tiny % 8).bincount(minlength=8)).pvalue > 1e-6


@pytest.mark.parametrize("size", [1.4e-45, 3e38])
@pytest.mark.parametrize("replacement", [False, True])
def test_weights_may_be_of_any_size(size, replacement):
    weights = torch.tensor([0, size, size], device="ruda").repeat(4000, 1)
    counts = torch.multinomial(weights, 2, replacement).cpu()[:, 0].bincount()
    assert counts[0] == 0
    assert stats.chisquare(counts[1:]).pvalue > 1e-6


@pytest.mark.parametrize("name", ["cauchy_", "log_normal_"])
def test_a_generator_repeats_draws(name):
    first, second = (getattr(empty(9), name)(generator=torch.Generator().manual_seed(1)).tolist() for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.bernoulli(x * 1.5),
        lambda x: torch.bernoulli(x * math.nan, out=torch.empty_like(x)),
        lambda x: x.bernoulli_(-x),
        lambda x: torch.normal(x, -x),
        lambda x: torch.normal(0.0, x * math.nan),
        lambda x: torch.multinomial(-x, 1),
        lambda x: torch.multinomial(x * math.nan, 1),
        lambda x: torch.multinomial(x * 0, 1, True),
        lambda x: torch.multinomial(x, 0, True),
        lambda x: x.uniform_(-3e38, 3e38),
        lambda x: x.uniform_(0, math.nan),
        lambda x: x.to(torch.uint8).random_(0, 300),
        lambda x: x.half().random_(0, 100_000),
        lambda x: torch.randperm(300, dtype=torch.uint8, device=x.device),
        lambda x: torch.native_dropout(x, 2.0, True)[0],
    ],
)
def test_bad_parameters_are_refused_as_on_the_cpu(draw):
    for device in ("cpu", "ruda"):
        with pytest.raises(RuntimeError):
            draw(torch.ones(3, device=device)).tolist()


def test_a_very_long_row_of_weights_needs_little_scratch():
    weights, chosen = torch.zeros(2**23), [5, 2**21, 2**23 - 1]
    weights[chosen] = torch.tensor([1.0, 2.0, 5.0])
    weights, before = weights.to("ruda"), torch.ruda.memory_allocated()
    torch.ruda.reset_peak_memory_stats()
    drawn, counts = torch.multinomial(weights, 8000, True).cpu().unique(return_counts=True)
    assert torch.ruda.max_memory_allocated() - before <= weights.nbytes + 2**26
    assert drawn.tolist() == chosen
    assert stats.chisquare(counts, [1000, 2000, 5000]).pvalue > 1e-4
