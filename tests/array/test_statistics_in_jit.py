"""Statistics whose size is known are recorded by `jit`. Nothing here asks for float64, so any device runs it."""

import numpy as np
import pytest

import ruda.array as xp
from ruda.kernels import jit

pytestmark = pytest.mark.host


def _summary(xp, x, q):
    counts, edges = xp.histogram(x, 4, density=True)
    within = xp.histogram(x, 4, (-1, 1))[0]
    return [counts, edges, within, xp.nanquantile(x, q, 1), xp.mean(x > 0), xp.corrcoef(x)]


def test_summaries_follow_their_arguments(rng, caplog):
    summary = jit(lambda x, q: _summary(xp, x, q))
    for q in (0.3, 0.9):
        x = rng.normal(size=(3, 5)).astype(np.float32)
        for got, expected in zip(summary(xp.asarray(x), q), _summary(np, x, q), strict=True):
            np.testing.assert_allclose(got.numpy(), expected, rtol=1e-5, atol=1e-6)
    assert "is not replayed" not in caplog.text


def test_samples_are_those_of_plain_calls(caplog):
    def sample(rng, p):
        return rng.choice(3, 50, p=p), rng.integers(9, size=50), rng.binomial(40, p), rng.beta(2, 3, 50)

    p, found = xp.asarray([0.25, 0.5, 0.25]), []
    for function in (sample, jit(sample)):
        rng = xp.random.default_rng(0)
        found.append(np.concatenate([x.numpy() for _ in range(2) for x in function(rng, p)]))
    np.testing.assert_allclose(*found, rtol=1e-5)
    assert "is not replayed" not in caplog.text
