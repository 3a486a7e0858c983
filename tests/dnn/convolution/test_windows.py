"""An output follows from its own window alone, whatever lies outside it."""

import numpy as np
import pytest

from ruda import dnn
from ruda.dnn.convolution._winograd import plan as winograd
from ruda.kernels.plan import plans
from tests.support.convolutions import FIRST, LAST, Problem

LAYER = Problem((1, 64, 32, 32), (64, 64, 3, 3), {"padding": 1})
SPECIALS = [np.nan, np.inf, 1e3, 1e6, 1e20]


@pytest.mark.large
def test_a_nan_reaches_nine_outputs_of_each_plane(rng):
    x, weight, _ = LAYER.operands(rng).values()
    x[0, 5, 12, 12] = np.nan
    expected = np.zeros((1, 64, 32, 32), bool)
    expected[..., 11:14, 11:14] = True
    np.testing.assert_array_equal(np.isnan(dnn.conv2d(x, weight, padding=1).numpy()), expected)


@pytest.mark.large
@pytest.mark.parametrize("value", SPECIALS)
@pytest.mark.parametrize("name", ["x", "grad"])
def test_an_outlier_stays_in_its_windows(name, value, rng):
    operands = LAYER.operands(rng)
    operands[name][0, 5, ::5, ::7] = value
    operands[name][0, :, 13, 31] = value
    LAYER.check_windows(operands, "forward" if name == "x" else "x", layout=FIRST)


def _beside_zeros(x, weight):
    x[..., 3:8, 2:7] = 0


def _sparse(x, weight):
    x[abs(x) < 3.3] = 0


def _near_overflow(x, weight):
    x *= 5e37
    weight *= 1e-3


def _tiny_with_an_outlier(x, weight):
    x *= 1e-30
    x[0, 1, 4, 4] = 1e-24


def _denormal(x, weight):
    x *= 1e-43
    weight *= 1e20


def _outliers_that_cancel(x, weight):
    x[0, 0, 4, 5], x[0, -1, 4, 5] = 1e7, -1e7
    weight[:, -1] = weight[:, 0]


def _an_outlier_in_a_faint_channel(x, weight):
    x[:, 2] *= 1e-8
    weight[:, 2] *= 1e8
    x[0, 2, 5, 5] = 1e-2


def _equal_terms_and_modest_outliers(x, weight):
    x[...] = weight[...] = 1
    x[:, 0, 2::5, 3::5] = np.geomspace(700, 9000, 8).reshape(2, 2, 2)


def _a_huge_weight(x, weight):
    x[x < 0] = 0
    weight[3, 2, 0, 1] = 1e6


def _weights_that_are_not_finite(x, weight):
    weight[3, 2, 0, 1], weight[-1, -1, 2, 2] = np.inf, np.nan


def _identity(x, weight):
    x[x < 0] = 0
    weight[...] = 0
    weight[..., 1, 1] = np.eye(*weight.shape[:2])


@pytest.fixture(params=winograd.TILES)
def one_size_of_tile(request, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", (request.param,))
    plans.clear()
    yield
    plans.clear()


@pytest.mark.large
@pytest.mark.usefixtures("one_size_of_tile")
@pytest.mark.parametrize(
    "change",
    [
        _beside_zeros,
        _sparse,
        _near_overflow,
        _tiny_with_an_outlier,
        _denormal,
        _outliers_that_cancel,
        _an_outlier_in_a_faint_channel,
        _equal_terms_and_modest_outliers,
        _a_huge_weight,
        _weights_that_are_not_finite,
        _identity,
    ],
)
def test_winograd_on_data_of_a_wide_range(change, rng):
    problem = Problem((2, 139, 10, 11), (21, 139, 3, 3), {"padding": 1})
    operands = problem.operands(rng)
    change(operands["x"], operands["weight"])
    problem.check_windows(operands, "prepared", "winograd")


@pytest.mark.parametrize(
    "problem",
    [
        Problem((1, 4, 19), (6, 2, 3), {"padding": 2, "dilation": 2, "groups": 2}),
        pytest.param(Problem((1, 3, 3, 7, 6), (3, 5, 2, 3, 3), {"padding": 1}, True), marks=pytest.mark.large),
    ],
)
def test_winograd_of_other_ranks_beside_outliers(problem, rng):
    operands = problem.operands(rng)
    operands["x"].flat[[7, 30, 61]] = np.nan, 1e20, -np.inf
    problem.check_windows(operands, "forward", "winograd")


@pytest.mark.large
@pytest.mark.parametrize("layout", [FIRST, LAST])
@pytest.mark.parametrize(("channels", "width"), [(16, 9), (20, 11)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_depthwise_weight_gradient_spoils_only_the_taps_that_read_a_value(value, channels, width, layout, rng):
    problem = Problem((1, channels, 9, width), (channels, 1, 3, 3), {"groups": channels})
    operands = problem.operands(rng)
    operands["x"][0, 3, -1, -1] = operands["x"][0, 5, 4, 0] = operands["x"][0, 14, 4, -1] = value
    problem.check_windows(operands, "weight", layout=layout)


@pytest.mark.parametrize(
    ("strategy", "stride", "layout"),
    [("implicit_gemm", 2, LAST), ("direct", 2, FIRST), pytest.param("winograd", 1, LAST, marks=pytest.mark.large)],
)
def test_a_weight_that_is_not_finite_reaches_only_the_gradients_that_it_is_used_for(strategy, stride, layout, rng):
    problem = Problem((2, 3, 6, 8), (2, 3, 3, 3), {"padding": 1, "stride": stride})
    operands = problem.operands(rng)
    operands["weight"][1, 0, 0, 0], operands["weight"][0, 2, 0, 2] = np.nan, np.inf
    problem.check_windows(operands, "x", strategy, layout)


@pytest.mark.large
def test_a_long_window_of_equal_terms():
    x, weight = np.full((1, 1, 60_010), 0.1, "f"), np.ones((1, 1, 60_000), "f")
    Problem(x.shape, weight.shape, {}).check_windows({"x": x, "weight": weight, "grad": np.ones(0, "f")}, layout=FIRST)


@pytest.mark.large
@pytest.mark.parametrize(
    ("which", "strategy", "layout"),
    [
        ("forward", "implicit_gemm", LAST),
        ("forward", "winograd", LAST),
        ("forward", "direct", LAST),
        ("forward", "direct", FIRST),
        ("x", "col2im", LAST),
        ("weight", "direct", LAST),
        ("weight", "direct", FIRST),
    ],
)
def test_products_that_are_denormal_count(which, strategy, layout, rng):
    problem = Problem((2, 3, 6, 8), (2, 3, 3, 3), {"padding": 1})
    operands = {name: each * np.float32(1e-19) for name, each in problem.operands(rng).items()}
    problem.check_windows(operands, which, strategy, layout)
