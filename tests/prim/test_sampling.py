"""The rejection samplers in single precision, by their moments."""

import numpy as np
import pytest

from ruda.core import float32, int64
from ruda.kernels import asarray, empty
from ruda.prim import sampling

N = 1000
MEANS = np.array([0, 0.5, 30, 1e10])
CHANCES = np.array([0, 0.002, 0.5, 0.9, 1])
SHAPES = np.array([0.3, 1, 500])


@pytest.mark.parametrize(
    ("name", "parameters", "mean", "variance"),
    [
        ("POISSON", [MEANS], MEANS, MEANS),
        ("BINOMIAL", [1000.0, CHANCES], 1000 * CHANCES, 1000 * CHANCES * (1 - CHANCES)),
        ("LOG_GAMMA", [SHAPES], SHAPES, SHAPES),
    ],
    ids=["poisson", "binomial", "gamma"],
)
def test_a_rejection_sampler_has_its_moments(name, parameters, mean, variance):
    out = empty((N, len(mean)), float32 if name == "LOG_GAMMA" else int64)
    given = [asarray(x, float32) if np.ndim(x) else x for x in parameters]
    drawn = getattr(sampling, name).draw(out, float32, *given, seed=asarray([7], np.uint64)).numpy()
    drawn = np.exp(drawn) if name == "LOG_GAMMA" else drawn
    assert (abs(drawn.mean(0) - mean) <= 4 * np.sqrt(variance / N)).all()
    np.testing.assert_allclose(drawn.var(0), variance, rtol=0.35)
