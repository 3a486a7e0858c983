"""A weight gradient by Winograd gives each tap the sum over its own positions."""

import numpy as np
import pytest

from ruda import dnn
from ruda.core import ConvSetupError
from ruda.core.dtypes import bfloat16, float32, float64
from ruda.dnn.convolution._winograd import cpu_weights
from ruda.kernels.plan import plans
from tests.support.convolutions import FIRST, LAST, Problem

LAYER = Problem((3, 2 * 37, 13, 38), (2 * 34, 37, 3, 3), {"padding": 1, "groups": 2})


@pytest.fixture
def short_slices(runtime, monkeypatch):
    if runtime.schedule != "cpu" or runtime.limits.local_bytes < 2**16:
        pytest.skip("it needs the CPU schedule, and room for a panel's sums")
    monkeypatch.setattr(cpu_weights, "_MOST_TILES", 50)
    plans.clear()
    yield
    plans.clear()


@pytest.mark.large
@pytest.mark.usefixtures("short_slices")
@pytest.mark.parametrize(
    ("problem", "layouts", "dtype"),
    [
        (LAYER, (LAST, FIRST, LAST), float32),
        (Problem((1, 32, 3, 2), (48, 32, 3, 3), {"padding": 4}), (LAST, FIRST, LAST), float32),
        (Problem((2, 33, 5, 6), (33, 32, 3, 3), {}, transposed=True), (LAST, FIRST, LAST), float32),
        (Problem((2, 32, 11, 9), (35, 32, 3, 3), {"padding": ((0, 3), (2, 1)), "dilation": 2}), (FIRST,) * 3, float64),
        (LAYER, (LAST, LAST, LAST), bfloat16),
    ],
)
def test_any_layout_padding_and_dilation(problem, layouts, dtype, rng):
    problem.check(rng, "weight", "winograd", layouts, dtype)


def _outliers_in_corners(x, grad):
    x[0, 3, 0, 0], x[2, 40, -1, -1], x[1, 70, 0, 9], grad[1, 5, 0, -1], grad[0, 60, -1, 3] = 1e4, 1e7, 1e30, 1e6, 1e9


def _inputs_that_are_not_finite(x, grad):
    x[0, 3, 0, 0], x[2, 73, -1, 20] = np.nan, np.inf


def _sparse(x, grad):
    x[x < 2] = grad[abs(grad) < 2.5] = 0


def _outliers_that_cancel(x, grad):
    x[0, :, 0], x[1, :, 0], grad[1] = 1e7, -1e7, grad[0]


def _equal_terms_and_modest_outliers(x, grad):
    x[...] = grad[...] = 0.1
    x[0, :, 0, 0] = np.geomspace(10, 1e6, x.shape[1])


def _stripes_that_cancel(x, grad):
    x[...] = grad[...] = 0
    x[..., ::2, :], grad[0, :, ::2], grad[1, :, ::2] = 0.7, 0.3, -0.3


def _near_overflow(x, grad):
    x *= 5e37
    grad *= 1e-5


def _denormal(x, grad):
    x *= 1e-43
    grad *= 1e20


@pytest.mark.large
@pytest.mark.usefixtures("short_slices")
@pytest.mark.parametrize(
    "change",
    [
        _outliers_in_corners,
        _inputs_that_are_not_finite,
        _sparse,
        _outliers_that_cancel,
        _equal_terms_and_modest_outliers,
        _stripes_that_cancel,
        _near_overflow,
        _denormal,
    ],
)
def test_data_of_a_wide_range(change, rng):
    operands = LAYER.operands(rng)
    change(operands["x"], operands["grad"])
    LAYER.check_windows(operands, "weight", "winograd")


@pytest.mark.host
@pytest.mark.parametrize(("channels", "stride"), [(64, 2), (1, 1)])
def test_it_refuses_a_stride_and_narrow_groups(channels, stride):
    x, weight = np.ones((1, channels, 3, 3), float32), np.ones((64, channels, 3, 3), float32)
    with pytest.raises(ConvSetupError, match=r"winograd.* for a weight gradient it needs"):
        dnn.conv2d_weight_backward(x, weight, np.ones((1, 64, 1, 1), float32), stride=stride, strategy="winograd")
