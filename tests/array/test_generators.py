"""`ruda.array.random`: its distributions against SciPy's, and its state with and without `jit`."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

import ruda.array as xp
from ruda.kernels import jit

pytestmark = [pytest.mark.host, pytest.mark.float64]

N = 20_000
# The seeds are fixed. With others, a right sampler would fail a test this seldom.
UNLUCKY = 1e-4


@pytest.mark.parametrize(
    ("name", "parameters", "expected"),
    [
        ("random", (), stats.uniform()),
        ("uniform", (-2, 3), stats.uniform(-2, 5)),
        ("normal", (1, 2), stats.norm(1, 2)),
        ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
        ("exponential", (3,), stats.expon(scale=3)),
        ("laplace", (1, 2), stats.laplace(1, 2)),
        ("logistic", (1, 2), stats.logistic(1, 2)),
        ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
        ("rayleigh", (2,), stats.rayleigh(scale=2)),
        ("weibull", (1.5,), stats.weibull_min(1.5)),
        ("pareto", (3,), stats.lomax(3)),
        ("triangular", (-1, 0, 3), stats.triang(0.25, -1, 4)),
        ("standard_cauchy", (), stats.cauchy()),
        ("gamma", (0.2, 2), stats.gamma(0.2, scale=2)),
        ("gamma", (1e6, 2), stats.gamma(1e6, scale=2)),
        ("chisquare", (3,), stats.chi2(3)),
        ("standard_t", (3,), stats.t(3)),
        ("beta", (0.5, 4), stats.beta(0.5, 4)),
        ("integers", (-3, 4), stats.randint(-3, 4)),
        ("integers", (0, 3 * 2**61), stats.uniform(0, 3 * 2.0**61)),
        ("geometric", (0.2,), stats.geom(0.2)),
        *[("poisson", (mean,), stats.poisson(mean)) for mean in (0.3, 9.9, 10.0, 1e9)],
        *[("binomial", each, stats.binom(*each)) for each in [(5, 0.3), (21, 0.5), (100, 0.97), (10**9, 0.7)]],
    ],
)
def test_distributions(name, parameters, expected):
    drawn = getattr(xp.random.default_rng(0), name)(*parameters, size=N).numpy()
    shares = expected.cdf(drawn)
    if hasattr(expected, "pmf"):
        shares -= expected.pmf(drawn) * np.random.default_rng(0).random(N)
    assert stats.kstest(shares, "uniform").pvalue > UNLUCKY


def test_vectors_have_their_moments():
    rng, cov = xp.random.default_rng(1), np.array([[2.0, -1.0], [-1.0, 1.0]])
    normal = rng.multivariate_normal([1, 5], cov, N).numpy()
    np.testing.assert_allclose([normal.mean(0), *np.cov(normal.T)], [[1, 5], *cov], atol=0.1)
    counts = rng.multinomial(50, [0.2, 0.5, 0.3], N).numpy()
    assert (counts.sum(1) == 50).all()
    np.testing.assert_allclose(counts.mean(0), [10, 25, 15], atol=0.15)


def test_draws_of_different_kinds_and_of_children_are_independent():
    rng = xp.random.default_rng(2)
    drawn = [rng.random(N), rng.standard_normal(N), rng.exponential(size=N), *(x.random(N) for x in rng.spawn(2))]
    ranks = stats.rankdata([abs(x.numpy()) for x in (*drawn, xp.random.default_rng(3).random(N))], axis=1)
    assert abs(np.corrcoef(ranks) - np.eye(6)).max() < 5 / N**0.5


def test_choices():
    rng, p = xp.random.default_rng(4), [0.2, 0.0, 0.7, 0.1, 0.0]
    counts = np.bincount(rng.choice(5, N, p=p).numpy())
    assert (len(counts), counts[1]) == (4, 0)
    np.testing.assert_allclose(counts / N, p[:4], atol=0.015)
    assert sorted(rng.choice(5, 3, replace=False, p=p).numpy()) == [0, 2, 3]
    few = rng.choice(10**4, 500, replace=False).numpy()
    assert len(set(few)) == 500
    assert stats.kstest(few / 10**4, "uniform").pvalue > UNLUCKY
    rng.shuffle(deck := xp.asarray(np.arange(52)))
    assert sorted(deck.numpy()) == list(range(52)) != list(deck.numpy())


def test_a_copy_goes_on_from_the_same_place():
    rng = xp.random.default_rng()
    rng.random(N)
    generators = [rng, copy.copy(rng), copy.deepcopy(rng), pickle.loads(pickle.dumps(rng)), xp.random.default_rng()]
    *same, other = (each.random(N).numpy().tobytes() for each in generators)
    assert len(set(same)) == 1
    assert other not in same


def test_jit_replays_a_generator_with_the_numbers_of_plain_calls():
    calls = []

    def draw(passed, scale):
        calls.append(None)
        return captured.random(N), passed.normal(0, scale, N), xp.random.rand(N), captured.random(N)

    found = []
    for function in (jit(draw), draw):
        captured, passed = xp.random.default_rng(5), xp.random.default_rng(6)
        xp.random.seed(7)
        found.append([[x.numpy() for x in function(passed, scale)] for scale in (1.0, 2.0, 3.0)])
    np.testing.assert_allclose(*found, rtol=1e-14)
    assert len(calls) == 1 + 3


def test_a_generator_that_a_jitted_function_makes_starts_afresh():
    draw = jit(lambda: (xp.random.default_rng(8).random(N), xp.random.default_rng().random(N)))
    seeded, fresh = zip(*[[x.numpy().tobytes() for x in draw()] for _ in range(3)], strict=True)
    assert set(seeded) == {xp.random.default_rng(8).random(N).numpy().tobytes()}
    assert len(set(fresh)) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rng: rng.normal(0, -1), "scale must not be negative"),
        (lambda rng: rng.poisson(xp.asarray([1.0, np.nan])).numpy(), "lam must be"),
        (lambda rng: rng.normal([0, 1], size=3), "do not broadcast"),
        (lambda rng: rng.integers(3, 3), "low must be below high"),
        (lambda rng: rng.integers(257, dtype=np.uint8), "fit uint8"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "add up to 1"),
        (lambda rng: rng.choice(2, 3, replace=False), "cannot take 3"),
        (lambda rng: xp.random.default_rng(-1), "seed must be"),
    ],
)
def test_bad_parameters_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(xp.random.default_rng(0))
