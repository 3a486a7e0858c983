"""Images of any size share a few kernels, since each costs a compile."""

import dataclasses
import functools

import pytest

import ruda.kernels as rk
from ruda import dnn
from tests.support.runtimes import H100, Planner

LIMITS = {"gpu": H100, "cpu": dataclasses.replace(H100, compute_units=4, vector_bytes=64, local_bytes=2**20)}


@pytest.mark.host
@pytest.mark.parametrize(
    ("operator", "schedule", "channels_last", "most"),
    [
        (functools.partial(dnn.adaptive_avg_pool2d, output_size=7), "cpu", False, 6),
        (functools.partial(dnn.adaptive_avg_pool2d, output_size=7), "cpu", True, 3),
        (functools.partial(dnn.adaptive_max_pool2d, output_size=5), "gpu", False, 5),
        (functools.partial(dnn.max_pool2d, kernel_size=3, stride=2, padding=1), "cpu", False, 5),
        (functools.partial(dnn.interpolate, size=(32, 32), mode="bilinear"), "cpu", False, 11),
    ],
    ids=lambda each: each.func.__name__ if callable(each) else None,
)
def test_three_hundred_sizes_need_a_handful_of_kernels(operator, schedule, channels_last, most, rng):
    with rk.use(Planner(schedule, limits=LIMITS[schedule])) as planner:
        for n, h, w in rng.integers((1, 4, 4), (5, 80, 80), (300, 3)).tolist():
            operator(rk.empty((n, h, w, 64)).permute(0, 3, 1, 2) if channels_last else rk.empty((n, 64, h, w)))
    compiles = len(planner.functions)
    assert 0 < compiles <= most
