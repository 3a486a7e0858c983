"""The CPU's direct kernels on an AVX2 processor with little local memory, where small problems take many blocks."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn
from ruda.dnn.convolution._direct import plan as direct
from ruda.kernels.plan import Builder
from tests.support.arrays import assert_close, exact, normal
from tests.support.convolutions import FIRST, LAST, Problem, convolve
from tests.support.runtimes import twin

DEPTHWISE = Problem((2, 13, 21, 19), (13, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 13})
GROUPED = Problem((2, 22, 13, 19), (14, 11, 3, 3), {"stride": 2, "padding": ((1, 0), (2, 1)), "groups": 2})
VOLUME = Problem((1, 5, 3, 7, 17), (7, 5, 2, 3, 2), {"stride": (1, 2, 2), "padding": 1, "dilation": (2, 1, 3)})


@pytest.fixture(autouse=True)
def _small_processor(runtime):
    if runtime.schedule != "cpu":
        pytest.skip("these kernels are the CPU schedule's")
    limits = {"vector_bytes": 32, "vector_registers": 16, "local_bytes": 2**14, "compute_units": 3}
    with rk.use(twin(runtime, "cpu", **limits)):
        yield


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that plans get."""
    names, launch = [], Builder.launch

    def noting(plan, kernel, *args, **arguments):
        names.append(kernel._name)
        launch(plan, kernel, *args, **arguments)

    monkeypatch.setattr(Builder, "launch", noting)
    return names


@pytest.mark.parametrize(
    ("problem", "which", "layout", "kernel"),
    [
        (DEPTHWISE, "x", LAST, "depthwise_cpu"),
        (DEPTHWISE, "weight", LAST, "depthwise_weights_cpu"),
        (DEPTHWISE, "forward", FIRST, "depthwise_planar_cpu"),
        (DEPTHWISE, "x", FIRST, "depthwise_planar_cpu"),
        (DEPTHWISE, "weight", FIRST, "depthwise_planar_weights_cpu"),
        (GROUPED, "forward", FIRST, "planar_cpu"),
        (VOLUME, "x", FIRST, "planar_cpu"),
        (GROUPED._replace(weight=(6, 11, 3, 3)), "weight", LAST, "window_weights_cpu"),
        (VOLUME, "weight", FIRST, "window_weights_cpu"),
        (Problem((2, 3, 9, 30), (19, 3, 1, 1), {}), "weight", FIRST, "window_weights_cpu"),
    ],
)
def test_each_output_follows_from_its_own_window(problem, which, layout, kernel, rng, launched):
    operands = problem.operands(rng)
    operands["x"][0, 1].flat[[0, -1]] = np.inf
    if which == "x":
        operands["weight"][0, 0].flat[-1] = np.nan
    problem.check_windows(operands, which, "direct", layout)
    assert kernel in launched


def test_narrow_groups_of_a_channels_last_image_go_through_planes(rng, launched, monkeypatch):
    monkeypatch.setattr(direct, "_LAUNCHES_COST", 0)
    Problem((1, 22, 14, 19), (14, 11, 5, 5), {"padding": 2, "groups": 2}).check(rng)
    assert "planar_cpu" in launched


def test_one_column_of_outputs_takes_a_residual_whose_rows_lie_apart(rng, launched):
    x, weight, wider = normal(rng, 1, 3, 12, 2), normal(rng, 4, 3, 2, 2), normal(rng, 1, 4, 6, 5)
    found = dnn.prepare_conv(weight, stride=2, strategy="direct")(x, rk.asarray(wider)[..., :1])
    assert_close(found, convolve(exact(x), exact(weight), stride=2).numpy() + wider[..., :1])
    assert "planar_cpu" in launched


def test_a_thin_pointwise_weight_gradient_of_planes_is_a_product_for_each_sample(rng, launched):
    Problem((3, 3, 9, 15), (21, 3, 1, 1), {}).check(rng, "weight", layouts=(FIRST,) * 3)
    assert "gemm_dots_cpu" in launched
