"""The PyTorch device's samplers at extreme parameters, in every type, beside SciPy's distributions."""

import importlib
import math
import zlib

import numpy as np
import pytest
import torch
from scipy import stats

from ruda.kernels import get_runtime

pytestmark = [pytest.mark.fuzz, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
COUNT = 2**16
# By the inequality of Dvoretzky, Kiefer and Wolfowitz, a right sampler strays further once in 10^9 trials.
STRAY = math.sqrt(math.log(2e9) / (2 * COUNT))


def pick(rng, options):
    chosen = options[rng.integers(len(options))]
    return torch.float32 if chosen is torch.float64 and not get_runtime().limits.float64 else chosen


def blank(rng, dtypes):
    """`COUNT` elements, which may be transposed or have gaps."""
    x = torch.empty(256, 512, dtype=pick(rng, dtypes), device="ruda")
    return pick(rng, [x.view(-1)[:COUNT], x[:128], x[:128].T, x[:, 1::2]])


def magnitude(rng, dtype, margin=1):
    """From anywhere in the type's normal range, and often from one of its ends."""
    low, high = (math.log(end) for end in (torch.finfo(dtype).tiny * margin, torch.finfo(dtype).max / margin))
    return math.exp(low + (high - low) * pick(rng, [1e-9, 1 - 1e-9, rng.random(), rng.random()]))


def probability(rng):
    small = 10 ** -pick(rng, [rng.uniform(0.3, 5), 10, 15])
    return pick(rng, [small, 1 - small])


def assert_follows(x, cdf):
    """Kolmogorov's test, in which a draw may have been rounded to either of its neighbours."""
    values, counts = x.cpu().unique(return_counts=True)
    assert not values.isnan().any()
    if x.is_floating_point():
        below, above = (values.nextafter(values.new_tensor(end)).double().numpy() for end in (-math.inf, math.inf))
    else:
        below, above = values.double().numpy() - 1, values.double().numpy()
    reached = counts.cumsum(0).numpy() / COUNT
    assert (reached - cdf(above)).max() < STRAY
    assert (cdf(below) - (reached - counts.numpy() / COUNT)).max() < STRAY


def uniform(rng):
    x = blank(rng, FLOATS)
    size, eps = magnitude(rng, x.dtype, 2), torch.finfo(x.dtype).eps
    low, high = sorted(size * each for each in (pick(rng, [-1, 1]), pick(rng, [0, -0.9, 0.5, 0.9, 1 - 99 * eps])))
    drawn = x.uniform_(low, high).cpu().double()
    assert low <= drawn.min() <= drawn.max() < high
    low, high = torch.tensor([low, high], dtype=torch.float64).to(x.dtype).tolist()
    assert_follows(x.uniform_(low, high), stats.uniform(low, high - low).cdf)


def normal(rng):
    x = blank(rng, FLOATS)
    std = magnitude(rng, x.dtype, 20)
    mean = std * rng.uniform(-9, 9)
    drawn = x.normal_(mean, std) if rng.random() < 0.5 else torch.normal(x.fill_(mean), std)
    assert_follows(drawn, stats.norm(mean, std).cdf)


def log_normal(rng):
    x = blank(rng, FLOATS)
    mean, std = math.log(magnitude(rng, x.dtype)), rng.uniform(0.1, 9)
    assert x.log_normal_(mean, std).cpu().min() > 0
    assert_follows(x, lambda values: stats.norm(mean, std).cdf(np.log(values)))


def cauchy(rng):
    x = blank(rng, FLOATS)
    sigma = magnitude(rng, x.dtype, 20)
    assert_follows(x.cauchy_(sigma, sigma), lambda values: stats.cauchy(1).cdf(values / sigma))


def exponential(rng):
    x = blank(rng, FLOATS)
    rate = magnitude(rng, x.dtype)
    assert x.exponential_(rate).cpu().min() > 0
    assert_follows(x, stats.expon(scale=1 / rate).cdf)


def geometric(rng):
    x, p = blank(rng, FLOATS + INTEGERS), probability(rng)
    most = math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max
    assert x.geometric_(p).cpu().min() >= 1
    assert_follows(x, lambda values: np.where(values >= most, 1, stats.geom(p).cdf(values)))


def bernoulli(rng):
    x, p = blank(rng, (*FLOATS, *INTEGERS, torch.bool)), probability(rng)
    each = torch.full(x.shape[-1:], p, dtype=pick(rng, FLOATS))
    drawn, p = (x.bernoulli_(p), p) if rng.random() < 0.5 else (x.bernoulli_(each.to("ruda")), float(each[0]))
    assert set(drawn.cpu().unique().tolist()) <= {0, 1}
    assert stats.binomtest(int(drawn.cpu().count_nonzero()), COUNT, p).pvalue > 1e-9


def dropout(rng):
    x, p = blank(rng, FLOATS), probability(rng)
    kept = torch.nn.functional.dropout(x.fill_(1), p).cpu()
    assert stats.binomtest(int(kept.count_nonzero()), COUNT, 1 - p).pvalue > 1e-9
    assert torch.allclose(kept[kept != 0], torch.tensor(1 / (1 - p), dtype=torch.float64).to(x.dtype))


def random(rng):
    x = blank(rng, INTEGERS + FLOATS)
    most = int(min((torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype).max, 2**63 - 1))
    low, high = pick(rng, [0, -most, -most // 2]) * (x.dtype != torch.uint8), pick(rng, [most, most // 4 * 3, 3])
    drawn = x.random_(low, high).cpu()
    assert low <= drawn.min().item() <= drawn.max().item() < high
    assert_follows(x, lambda values: np.clip((np.floor(values) + 1 - low) / float(high - low), 0, 1))


def multinomial(rng):
    """The first draw has the same distribution with and without replacement."""
    dtype, has_replacement = pick(rng, FLOATS), rng.random() < 0.5
    shares = rng.random(pick(rng, [3, 1000, 200_000] if has_replacement else [3, 40])) ** pick(rng, [1, 30])
    shares[rng.random(len(shares)) < pick(rng, [0, 0.7])] = 0
    shares[rng.integers(len(shares))] = 1
    weights = torch.from_numpy(shares * magnitude(rng, dtype)).to(dtype)
    if has_replacement:
        drawn = torch.multinomial(weights.to("ruda"), COUNT, True).cpu()
    else:
        drawn = torch.multinomial(weights.to("ruda").expand(COUNT, -1), 2).cpu()[:, 0]
    assert weights[drawn].min() > 0
    ends = np.cumsum([0, *(weights.double() / weights.max()).tolist()])
    assert_follows(drawn, lambda values: ends[values.astype(int) + 1] / ends[-1])


CASES = [uniform, normal, log_normal, cauchy, exponential, geometric, bernoulli, dropout, random, multinomial]


@pytest.mark.parametrize("case", CASES)
def test_a_sampler_keeps_its_support_and_its_distribution(case, trials):
    importlib.import_module("ruda.torch")
    for number in trials(1):
        torch.manual_seed(number)
        try:
            case(np.random.default_rng([zlib.crc32(case.__name__.encode()), number]))
        except Exception as error:
            error.add_note(f"--fuzz 1 --fuzz-from {number}")
            raise


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError):
        assert_follows(torch.linspace(0, 1, COUNT) ** 1.1, stats.uniform().cdf)
