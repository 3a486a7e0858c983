"""The gradients, and transposed convolutions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda.kernels as rk
from ruda import dnn
from ruda.core import (
    ConvOptions,
    ConvSetupError,
    ConvTransposeOptions,
    DTypeError,
    OptionError,
    ShapeError,
    bfloat16,
    float16,
    float32,
    float64,
)
from ruda.dnn import convolution
from tests.support.arrays import assert_close, assert_same, exact, is_channels_last, layouts, normal, on_device, seeds
from tests.support.convolutions import FIRST, LAST, PASSES, Problem, convolve_transposed, problems

any_problem = st.booleans().flatmap(problems)


@given(any_problem, st.sampled_from(PASSES[::-1]), st.tuples(layouts, layouts, layouts), seeds)
def test_any_geometry_and_layout(problem, which, layouts, rng):
    problem.check(rng, which, layouts=layouts)


@settings(max_examples=settings().max_examples // 3)
@given(any_problem, seeds)
def test_the_gradients_are_adjoints_of_the_forward_pass(problem, rng):
    x, weight = normal(rng, *problem.x), normal(rng, *problem.weight)
    result = problem.operator()(x, weight, **problem.options).numpy()
    grad = normal(rng, *result.shape)
    terms = result.astype(float64) * grad
    for which, operand in (("x", x), ("weight", weight)):
        gradient = problem.operator(which)(x, weight, grad, **problem.options).numpy()
        assert abs(np.vdot(gradient.astype(float64), operand) - terms.sum()) <= 1e-5 * abs(terms).sum()


@pytest.mark.large
@pytest.mark.parametrize(
    ("problem", "which", "layout", "dtype"),
    [
        (Problem((3, 40, 29, 31), (50, 40, 3, 3), {"padding": 1}), "weight", LAST, float32),
        (Problem((3, 24, 29, 31), (20, 24, 3, 2), {"stride": 2}), "weight", FIRST, bfloat16),
        (Problem((4, 72, 33, 35), (40, 72, 1, 1), {}), "weight", LAST, float16),
        (Problem((2, 3, 65, 63), (32, 3, 7, 7), {"stride": 2, "padding": 3}), "weight", FIRST, float32),
        (Problem((2, 3, 65, 63), (32, 3, 7, 7), {"stride": 2, "padding": 3}), "x", LAST, float32),
        (Problem((2, 40, 15, 16), (72, 40, 3, 2), {"stride": 2, "padding": 1}), "x", LAST, float64),
        (Problem((2, 40, 15, 16), (72, 40, 1, 1), {"stride": 2}), "x", LAST, float32),
        (Problem((2, 40, 5, 6, 7), (40, 24, 2, 2, 2), {"stride": 2}, transposed=True), "forward", LAST, float16),
        (Problem((2, 48, 9, 10), (48, 40, 4, 4), {"stride": 2}, transposed=True), "forward", FIRST, float32),
    ],
)
def test_layers_of_many_blocks(problem, which, layout, dtype, rng):
    problem.check(rng, which, layouts=(layout,) * 3, dtype=dtype)


@pytest.mark.parametrize("strategy", ["direct", "implicit_gemm", "col2im"])
def test_a_stride_larger_than_the_kernel_leaves_zeros(strategy):
    grad = dnn.conv2d_x_backward(
        rk.empty((1, 1, 4, 4)), [[[[3.0]]]], [[[[1.0, 2], [3, 4]]]], stride=2, strategy=strategy
    )
    assert grad.numpy()[0, 0].tolist() == [[3, 0, 6, 0], [0] * 4, [9, 0, 12, 0], [0] * 4]


def test_groups_with_a_stride_remainder():
    x = np.broadcast_to(np.arange(48, dtype=float32)[:, None, None], (1, 48, 8, 8)).copy()
    operands, options = (x, rk.ones((12, 4, 3, 3)), rk.ones((1, 12, 3, 3))), {"stride": 2, "groups": 12}
    expected = np.broadcast_to(9 * np.arange(48, dtype=float32).reshape(12, 4, 1, 1), (12, 4, 3, 3))
    assert_same(dnn.conv2d_weight_backward(*operands, **options), expected)
    first, *_, last = dnn.conv2d_x_backward(*operands, **options).numpy()[0, 47].tolist()
    assert (first, last) == ([1, 1, 2, 1, 2, 1, 1, 0], [0] * 8)


@pytest.mark.parametrize("strategy", ["direct", "implicit_gemm"])
def test_fewer_channels_than_a_vector(strategy):
    x = on_device(np.arange(96, dtype=float32).reshape(2, 3, 4, 4), LAST)
    grad = dnn.conv2d_weight_backward(x, rk.empty((2, 3, 1, 1)), rk.ones((2, 2, 2, 2)), stride=2, strategy=strategy)
    assert grad.numpy().reshape(2, 3).tolist() == [[232, 360, 488]] * 2


@pytest.mark.parametrize("strategy", ["direct", "implicit_gemm", "col2im"])
def test_output_padding_that_exceeds_the_padding(strategy):
    options = {"stride": 2, "output_padding": 1, "groups": 2, "strategy": strategy}
    result = dnn.conv_transpose1d([[[1.0, 2], [3, 4]]], rk.ones((2, 1, 3)), [0.5, 0.5], **options)
    assert result.numpy().tolist() == [[[1.5, 1.5, 3.5, 2.5, 2.5, 0.5], [3.5, 3.5, 7.5, 4.5, 4.5, 0.5]]]


def test_the_rank_generic_layer(rng):
    x, weight, grad = normal(rng, 2, 4, 8), normal(rng, 6, 2, 3), normal(rng, 2, 6, 4)
    options, plain = ConvOptions(2, 1, 1, 2), {"stride": 2, "padding": 1, "groups": 2}
    spread = convolve_transposed(exact(grad), exact(weight), output_padding=1, **plain)
    transposed = ConvTransposeOptions(2, 1, 1, 1, 2)
    assert_close(convolution.conv_transpose_forward(grad, weight, None, transposed), spread)
    assert_close(convolution.conv_data_backward(grad, weight, x.shape, options), spread)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1))), 3, 2)[:, :, ::2]
    expected = np.einsum("ngop,ngcpk->gock", grad.reshape(2, 2, 3, 4), windows.reshape(2, 2, 2, 4, 3).astype(float64))
    assert_close(convolution.conv_weight_backward(x, grad, weight.shape, options), expected.reshape(weight.shape))


@pytest.mark.parametrize(
    ("strategy", "x_type", "grad_type", "out_dtype"),
    [
        ("direct", float64, bfloat16, float64),
        ("implicit_gemm", float32, float64, None),
        ("implicit_gemm", float16, bfloat16, float32),
    ],
)
def test_a_weight_gradient_of_mixed_types(strategy, x_type, grad_type, out_dtype, rng):
    x, grad = normal(rng, 2, 3, 9, dtype=x_type), normal(rng, 2, 5, 8, dtype=grad_type)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float64), 2, 2)
    result = convolution.conv_weight_backward(x, grad, (5, 3, 2), ConvOptions(), out_dtype=out_dtype, strategy=strategy)
    assert_close(result, np.einsum("nop,ncpk->ock", grad.astype(float64), windows), out_dtype or grad_type)


def test_each_gradient_has_the_memory_format_of_its_operand(rng):
    problem = Problem((2, 4, 5, 6), (8, 4, 2, 2), {})
    assert is_channels_last(problem.check(rng, "x", layouts=(LAST, FIRST, FIRST)))
    assert is_channels_last(problem.check(rng, "weight", layouts=(FIRST, LAST, FIRST)))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((3, 5), FIRST, float64),
        ((2, 19, 17, 23), LAST, bfloat16),
        ((2, 3, 700), "sliced", float32),
        ((0, 3, 2), FIRST, float32),
    ],
)
def test_the_bias_gradient(shape, layout, dtype, rng):
    grad = normal(rng, *shape, dtype=dtype)
    expected = grad.astype(float64).sum((0, *range(2, len(shape))))
    assert_close(dnn.conv_bias_backward(on_device(grad, layout)), expected, dtype)


@pytest.mark.large
@pytest.mark.parametrize("strategy", ["direct", "implicit_gemm"])
@pytest.mark.parametrize("spread", [1, 0], ids=["random", "constant"])
def test_long_sums_stay_accurate_and_repeat(strategy, spread, rng):
    x, grad = 0.3 + spread * rng.random((2, 4, 1, 2**16), float32)
    first, second = (dnn.conv1d_weight_backward(x, x[:1, :, :1], grad, strategy=strategy) for _ in range(2))
    assert_close(first, [[[np.vdot(x.astype(float64), grad)]]])
    assert_same(first, second.numpy())


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (2, 2, 0), (2, 0, 3)])
def test_empty_operands(batch, inputs, outputs):
    x, weight, grad = rk.ones((batch, inputs, 4)), rk.ones((outputs, inputs, 3)), rk.ones((batch, outputs, 2))
    assert_same(dnn.conv1d_x_backward(x, weight, grad), np.zeros(x.shape, float32))
    assert_same(dnn.conv1d_weight_backward(x, weight, grad), np.zeros(weight.shape, float32))
    assert_same(dnn.conv_transpose1d(grad, weight, rk.ones(inputs)), np.ones(x.shape, float32))


@pytest.mark.host
@pytest.mark.parametrize(
    ("operator", "changes", "error", "message"),
    [
        ("conv2d_x_backward", {"grad": (1, 4, 5, 5)}, ShapeError, r"grad must have the result's shape \(1, 4, 3, 3\)"),
        ("conv2d_x_backward", {"grad": np.ones((1, 4, 3, 3))}, DTypeError, "weight is float32 but grad is float64"),
        ("conv2d_x_backward", {"dilation": 3}, ShapeError, "is larger than x"),
        ("conv2d_x_backward", {"stride": 2, "grad": (1, 4, 2, 2), "strategy": "winograd"}, ConvSetupError, "stride"),
        ("conv2d_weight_backward", {"groups": 3}, ShapeError, "groups=3 must divide the 4 output channels"),
        ("conv2d_weight_backward", {"strategy": "col2im"}, ConvSetupError, "a weight gradient has only"),
        ("conv2d_weight_backward", {"out_dtype": "int32"}, DTypeError, "out_dtype must be one of"),
        ("conv2d_weight_backward", {"x": np.ones((1, 4, 5, 5), int)}, DTypeError, "x is int64"),
        ("conv_transpose2d", {"output_padding": 1}, OptionError, r"output_padding \(1, 1\) must be smaller"),
        ("conv_transpose2d", {"output_padding": -1}, OptionError, "output_padding must be an integer of at least 0"),
        ("conv_transpose2d", {"padding": 4}, ShapeError, "crops the whole result"),
        ("conv_transpose2d", {"padding": "same"}, OptionError, "padding must be an integer"),
        ("conv_transpose2d", {"groups": 3}, ShapeError, "groups=3 must divide the 4 input channels"),
        ("conv_transpose2d", {"groups": 2, "bias": (4,)}, ShapeError, r"bias must have shape \(8,\)"),
        ("conv_transpose2d", {"x": (1, 3, 5, 5)}, ShapeError, "weight expects 4 input channels .* but x has 3"),
        ("conv_transpose2d_x_backward", {}, ShapeError, r"grad must have the result's shape \(1, 4, 7, 7\)"),
        ("conv_transpose2d_weight_backward", {"x": (5, 5)}, ShapeError, "x must have 4 axes"),
    ],
)
def test_bad_input_is_named_before_any_launch(operator, changes, error, message, runtime):
    shapes = {"x": (1, 4, 5, 5), "weight": (4, 4, 3, 3)} | ({"grad": (1, 4, 3, 3)} if "backward" in operator else {})
    arguments = {name: np.ones(v, float32) if isinstance(v, tuple) else v for name, v in (shapes | changes).items()}
    launches = runtime.stats().launches
    with pytest.raises(error, match=f"^{operator}: .*{message}"):
        getattr(dnn, operator)(**arguments)
    assert runtime.stats().launches == launches


@pytest.mark.host
def test_a_small_problem_of_many_phases_and_deep_filters(rng):
    weight, grad = normal(rng, 768, 3, 16, 16), normal(rng, 1, 768, 2, 2)
    expected = convolve_transposed(exact(grad), exact(weight), stride=16, output_padding=8)
    assert_close(dnn.conv2d_x_backward(rk.empty((1, 3, 40, 40)), weight, grad, stride=16), expected)
