"""Each family of kernels, forced, on the problems that take its different paths."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda.kernels as rk
from ruda import dnn
from ruda.core import ConvSetupError, bfloat16, float16, float32, float64
from ruda.dnn.convolution import _col2im
from ruda.dnn.convolution._winograd import cpu_blocking, gpu
from ruda.dnn.convolution._winograd import plan as winograd
from ruda.kernels.plan import plans
from tests.support.arrays import assert_close, assert_same, exact, layouts, normal, on_device, seeds
from tests.support.convolutions import FIRST, LAST, PASSES, Problem, convolve, problems
from tests.support.runtimes import H100, Planner, twin

few = settings(max_examples=settings().max_examples // 2)
three_layouts = st.tuples(layouts, layouts, layouts)


@pytest.fixture
def new_plans():
    """For a test that changes how problems are planned."""
    plans.clear()
    yield
    plans.clear()


@given(
    st.tuples(st.booleans(), st.just(False), st.booleans()).flatmap(lambda kind: problems(*kind)),
    st.sampled_from(PASSES),
    three_layouts,
    seeds,
)
def test_direct_takes_any_problem(problem, which, layouts, rng):
    problem.check(rng, which, "direct", layouts)


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize(
    ("groups", "per_group", "stride", "layout", "dtype"),
    [(20, 1, 2, LAST, float32), (5, 4, 1, LAST, float16), (2, 1, 2, FIRST, float32)],
)
def test_depthwise_layers_and_small_groups(which, groups, per_group, stride, layout, dtype, rng):
    channels, options = groups * per_group, {"stride": stride, "padding": 1, "groups": groups}
    size = (4, 10) if layout == LAST else (10, 21)
    Problem((2, channels, *size), (channels, per_group, 3, 3), options).check(rng, which, None, (layout,) * 3, dtype)


@pytest.mark.large
@pytest.mark.parametrize("which", PASSES)
def test_planar_images_of_many_patches(which, rng):
    options = {"stride": (1, 2, 2), "padding": 1, "dilation": (1, 1, 3), "groups": 2}
    Problem((2, 4, 3, 9, 2500), (6, 2, 2, 3, 3), options).check(rng, which, "direct", (FIRST,) * 3)


@pytest.mark.large
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("dtype", [float32, float16])
def test_strided_planar_images_that_many_filters_read(which, dtype, rng):
    options = {"stride": 2, "padding": ((1, 1), (2, 0)), "groups": 2}
    Problem((2, 66, 9, 10), (500, 33, 3, 3), options).check(rng, which, "implicit_gemm", (FIRST,) * 3, dtype)


@pytest.mark.parametrize("which", ["x", "weight"])
def test_direct_with_a_kernel_and_a_stride_too_long_for_a_strip(which, rng):
    Problem((1, 2, 60), (3, 2, 19), {"stride": 7, "dilation": 2, "padding": 30}).check(rng, which, "direct")


@few
@given(problems(winograd=True), st.sampled_from(PASSES[:2]), three_layouts, seeds)
def test_winograd_takes_any_layout_padding_and_dilation(problem, which, layouts, rng):
    problem.check(rng, which, "winograd", layouts)


@pytest.mark.large
@pytest.mark.usefixtures("new_plans")
@pytest.mark.parametrize(
    ("tile", "which", "layout", "dtype"),
    [(4, "forward", LAST, float32), (4, "x", FIRST, float64), (2, "x", LAST, bfloat16)],
)
def test_winograd_in_many_blocks_and_chunks(tile, which, layout, dtype, rng, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", (tile,))
    monkeypatch.setattr(cpu_blocking, "_LAUNCH_BYTES", 1)
    monkeypatch.setattr(gpu, "_MOST_CHUNK_BYTES", 2**22)
    problem = Problem((3, 2 * 139, 26, 31), (2 * 70, 139, 3, 3), {"padding": 1, "groups": 2})
    problem.check(rng, which, "winograd", (layout,) * 3, dtype)


@few
@given(problems(transposed=True), three_layouts, seeds)
def test_col2im_takes_any_transposed_problem(problem, layouts, rng):
    problem.check(rng, "forward", "col2im", layouts)


@pytest.mark.usefixtures("new_plans")
@pytest.mark.parametrize(("outputs", "most_bytes"), [(3, 1500), (16, 16000)])
def test_col2im_in_many_boxes(outputs, most_bytes, rng, monkeypatch):
    monkeypatch.setattr(_col2im, "_MOST_BYTES", {"cpu": most_bytes, "gpu": most_bytes})
    options = {"stride": (2, 3), "padding": ((1, 0), (0, 2)), "output_padding": (1, 2)}
    Problem((2, 4, 6, 7), (4, outputs, 3, 2), options, transposed=True).check(rng, strategy="col2im")


@few
@given(problems(transposed=True), three_layouts, seeds)
def test_implicit_gemm_takes_any_transposed_problem(problem, layouts, rng):
    problem.check(rng, "forward", "implicit_gemm", layouts)


@pytest.mark.parametrize(
    ("which", "strategy"),
    [
        ("x", "winograd"),
        ("x", "direct"),
        ("x", "implicit_gemm"),
        ("x", "col2im"),
        ("weight", "direct"),
        ("weight", "implicit_gemm"),
    ],
)
def test_the_gradient_of_a_sum_has_no_strides(which, strategy, rng):
    x, weight = normal(rng, 1, 4, 6), normal(rng, 17, 4, 3)
    leaves = {"x": exact(x).requires_grad_(), "weight": exact(weight).requires_grad_()}
    convolve(*leaves.values()).sum().backward()
    operator, ones = getattr(dnn, f"conv1d_{which}_backward"), rk.ones(1).expand(1, 17, 4)
    assert_close(operator(on_device(x, LAST), weight, ones, strategy=strategy), leaves[which].grad)


@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_a_weight_gradient_ignores_inputs_that_no_window_reads(layout):
    x = np.ones((1, 20, 4, 10), float32)
    x[..., -1] = x[:, :, -1] = np.nan
    operands = on_device(x, layout), rk.empty((20, 1, 3, 3)), rk.ones((1, 20, 1, 4))
    assert_same(dnn.conv2d_weight_backward(*operands, stride=2, groups=20), np.full((20, 1, 3, 3), 4, float32))


@pytest.mark.host
def test_col2im_is_passed_over_where_its_boxes_would_be_mostly_overlap():
    with rk.use(Planner("cpu")) as planner:
        x, weight, grad = rk.empty((1, 3, 224, 224)), rk.empty((16, 3, 27, 27)), rk.empty((1, 16, 224, 224))
        dnn.conv2d_x_backward(x, weight, grad, padding="same")
    assert planner.stats().launches < 10


@pytest.mark.opencl
@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16), (64, 32)])
def test_other_processors(runtime, vector_bytes, registers, rng):
    other = twin(
        runtime, "cpu", vector_bytes=vector_bytes, vector_registers=registers, local_bytes=2**16, compute_units=5
    )
    with rk.use(other):
        Problem((2, 35, 9, 11), (70, 35, 3, 3), {"padding": 1}).check(rng, "forward", "winograd")
        Problem((2, 35, 9, 11), (70, 35, 3, 3), {"padding": 1}).check(rng, "weight")
        Problem((2, 72, 9, 11), (72, 8, 3, 3), {"groups": 9}).check(rng, "weight")


@pytest.mark.host
@pytest.mark.parametrize(("cache_mib", "launches"), [(4, 6), (60, 10)])
def test_winograd_on_a_gpu_has_chunks_that_fill_its_cache_or_else_the_workspace(cache_mib, launches):
    with rk.use(Planner("gpu", 0, replace(H100, compute_units=30, cache_bytes=cache_mib << 20))) as planner:
        x, weight = rk.empty((32, 256, 28, 28)), rk.empty((256, 256, 3, 3))
        out = dnn.conv2d(x, weight, padding=1, strategy="winograd")
    assert planner.stats().launches == launches
    assert planner.stats().peak_bytes < 2 * 4 * (x.size + weight.size + out.size) + 2**26


@pytest.mark.host
def test_a_forced_strategy_with_no_room_says_so():
    with rk.use(Planner("gpu")):
        with pytest.raises(ConvSetupError, match=r"winograd.* more memory than the operands"):
            dnn.conv2d(rk.empty((1, 2048, 4, 4)), rk.empty((2048, 2048, 3, 3)), strategy="winograd")
        with pytest.raises(ConvSetupError, match=r"col2im.* the columns for one output"):
            dnn.conv_transpose2d(rk.empty((1, 1, 99, 99)), rk.empty((1, 64, 31, 31)), strategy="col2im")


@pytest.mark.host
@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((80, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}),
        ((80, 512, 7, 7), (512, 512, 3, 3), {"padding": 1}),
        ((80, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((80, 144, 56, 56), (144, 1, 3, 3), {"groups": 144}),
        ((1, 4096, 16, 16), (4096, 16, 7, 7), {"padding": 3, "groups": 256}),
        ((1, 4, 200, 200, 200), (32, 4, 3, 3, 3), {"stride": 2}),
    ],
)
def test_extra_memory_is_bounded(schedule, x, weight, options):
    with rk.use(Planner(schedule)) as planner:
        problem, x, weight = Problem(x, weight, options), rk.empty(x), rk.empty(weight)
        grad = problem.operator()(x, weight, **options)
        for which, last in zip(PASSES, (None, grad, grad), strict=True):
            planner.reset_peak()
            result = problem.operator(which)(x, weight, last, **options)
            extra = planner.stats().peak_bytes - planner.stats().bytes_in_use
            assert extra < 4 * math.prod(problem.x) + 4 * weight.size + 2**26
            del result
