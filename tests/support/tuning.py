"""Candidates whose time is stated rather than measured, so that no test depends on noise."""

import numpy as np

from ruda.kernels import asarray, empty_like
from ruda.kernels.dsl import Value, global_id, kernel
from ruda.kernels.tune import Tunable, TunableSet

# The name and the stated seconds of every run.
RUNS = []


@kernel
def scale(x, out, factor: Value, count: Value):
    if global_id(0) < count:
        out[global_id(0)] = x[global_id(0)] * factor


def stated_time(call):
    """In place of `runtime.time`."""
    start = len(RUNS)
    call()
    return sum(seconds for _, seconds in RUNS[start:])


def doubling(name, seconds, *, factor=2.0, unwritten=0, accepts=None, first=None):
    """Doubles `x` into `out` or a new tensor, after calling `first`."""

    def run(x, out=None):
        if first is not None:
            first()
        RUNS.append((name, seconds))
        out = empty_like(x) if out is None else out
        scale.launch(x, out, factor, x.size - unwritten, grid=x.size, group=1)
        return out

    return Tunable(name, run, accepts)


def random_like(x):
    return (asarray(np.random.default_rng().normal(size=x.shape), x.dtype),)


def among(*candidates, inputs=random_like, tolerance=None):
    return TunableSet(lambda x, *_: ("double", (x.size - 1).bit_length(), x.dtype), inputs, candidates, tolerance)


def slow_and_fast():
    return among(doubling("plain", 0.02), doubling("fast", 0.01, accepts=lambda x: x.size % 4 == 0))
