import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import (
    ConvOptions,
    ConvSetupError,
    DTypeError,
    OptionError,
    OutOfMemoryError,
    ShapeError,
    bfloat16,
    float16,
    float32,
    float64,
)
from ruda.dnn.convolution import conv_forward
from tests.support.arrays import assert_close, assert_same, exact, is_channels_last, layouts, normal, on_device, seeds
from tests.support.convolutions import FIRST, LAST, convolve, problems


def reference(x, weight, bias=None, **options):
    return convolve(exact(x), exact(weight), exact(bias), **options)


def check(rng, x_shape, weight_shape, layouts=(LAST, LAST), dtype=float32, prepared=False, residual=None, **options):
    strategy = options.pop("strategy", None)
    x, weight = normal(rng, *x_shape, dtype=dtype), normal(rng, *weight_shape, dtype=dtype)
    bias = normal(rng, weight_shape[0], dtype=float64 if dtype == float64 else float32)
    expected, image, filters = reference(x, weight, bias, **options), *map(on_device, (x, weight), layouts)
    if residual:
        addend = normal(rng, *expected.shape, dtype=dtype)
        expected, residual = F.relu(expected + exact(addend)), on_device(addend, residual)
        options["activation"] = "relu"
    if prepared:
        result = dnn.prepare_conv(filters, bias, strategy=strategy, **options)(image, residual)
    else:
        result = getattr(dnn, f"conv{x.ndim - 2}d")(
            image, filters, bias, residual=residual, strategy=strategy, **options
        )
    assert_close(result, expected, dtype)
    return result


@given(problems(), st.tuples(layouts, layouts), st.booleans(), st.none() | layouts, seeds)
def test_any_geometry_and_layout(problem, layouts, prepared, residual, rng):
    check(rng, problem.x, problem.weight, layouts, prepared=prepared, residual=residual, **problem.options)


@pytest.mark.large
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((2, 3, 45, 39), (64, 3, 7, 7), {"stride": 2, "padding": 3, "prepared": True}),
        ((2, 3, 50, 67), (230, 3, 12, 16), {"stride": (12, 16), "layouts": (FIRST, FIRST)}),
        ((2, 3, 45, 59), (64, 3, 5, 5), {"stride": 2, "padding": 3, "prepared": True, "residual": LAST}),
        ((2, 136, 14, 14), (192, 136, 3, 3), {"padding": 1, "residual": LAST, "strategy": "implicit_gemm"}),
        ((1, 200, 7, 7), (192, 200, 3, 3), {"padding": 1, "prepared": True, "strategy": "implicit_gemm"}),
        ((2, 800, 9, 9), (130, 800, 1, 1), {"stride": 2, "prepared": True, "residual": FIRST}),
        ((3, 100, 13, 15), (70, 100, 3, 2), {"padding": 1, "layouts": (FIRST, FIRST), "residual": FIRST}),
        ((3, 64, 14, 14), (80, 64, 1, 1), {"layouts": (FIRST, FIRST), "prepared": True}),
        ((2, 40, 17, 19), (64, 40, 5, 3), {"layouts": (FIRST, LAST), "dtype": bfloat16, "prepared": True}),
        ((2, 96, 12, 12), (64, 48, 3, 3), {"padding": "same", "dilation": 2, "groups": 2, "dtype": float16}),
        ((1, 24, 20, 20), (20, 24, 4, 2), {"padding": "same", "dtype": float64, "layouts": (LAST, FIRST)}),
        ((1, 12, 300), (16, 12, 131), {"padding": 40, "prepared": True}),
        ((1, 2, 12, 12, 12), (5, 2, 5, 5, 5), {"padding": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_of_many_blocks(x_shape, weight_shape, options, rng):
    check(rng, x_shape, weight_shape, **options)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 9, 6, 5), (20, 9, 3, 3), {"strategy": "winograd", "padding": 1}),
        ((1, 20, 5, 9), (20, 1, 3, 3), {"groups": 20, "padding": 1}),
    ],
)
def test_other_kernels_take_prepared_weights_and_the_whole_epilogue(x_shape, weight_shape, options, rng):
    check(rng, x_shape, weight_shape, prepared=True, residual=LAST, **options)


def test_the_result_has_the_memory_format_of_x(rng):
    assert is_channels_last(check(rng, (2, 4, 5, 6), (8, 4, 3, 3), (LAST, FIRST), padding="valid"))
    assert check(rng, (2, 4, 5, 6), (8, 4, 3, 3), (FIRST, LAST)).strides == (96, 12, 4, 1)


def test_the_rank_generic_layer_takes_four_spatial_axes(rng):
    x, weight = normal(rng, 1, 2, 3, 3, 3, 4), normal(rng, 2, 2, 2, 2, 2, 2)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float64), (2,) * 4, axis=(2, 3, 4, 5))
    assert_close(conv_forward(x, weight, None, ConvOptions()), np.einsum("ncpqrsijkl,ocijkl->nopqrs", windows, weight))


@pytest.mark.large
def test_more_filters_than_16_bits_count():
    weight = np.arange(1, 65538, dtype=float32).reshape(-1, 1, 1)
    assert_same(dnn.conv1d([[[1.0, 1.0]]], weight), np.repeat(weight.reshape(1, -1, 1), 2, axis=2))


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (2, 2, 0), (2, 0, 3)])
def test_empty_operands(batch, inputs, outputs):
    x, weight, bias = rk.ones((batch, inputs, 4)), rk.ones((outputs, inputs, 3)), rk.ones(outputs)
    for result in (dnn.conv1d(x, weight, bias, padding=1), dnn.prepare_conv(weight, bias, padding=1)(x)):
        assert_same(result, np.ones((batch, outputs, 4), float32))


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    x = np.ones((1, 4, 6, 6), float32)
    x[0, 0, 0, 0] = x[0, 3, 2, 5] = np.inf
    weight = np.ones((8, 4, 3, 3), float32)
    for layout in (FIRST, LAST):
        assert_same(dnn.conv2d(on_device(x, layout), weight, padding=1), reference(x, weight, padding=1).float())


@pytest.mark.parametrize("strategy", ["direct", "implicit_gemm"])
def test_prepared_weights_are_a_snapshot(strategy):
    weight, bias = rk.ones((2, 1, 1)), rk.ones(2)
    op = dnn.prepare_conv(weight, bias, strategy=strategy)
    weight[...] = bias[...] = 9
    assert op([[[2.0]]]).numpy().ravel().tolist() == [3, 3]


@pytest.mark.large
def test_no_im2col_matrix_is_built_and_results_repeat(runtime, rng):
    x, weight = on_device(normal(rng, 8, 32, 48, 48), LAST), on_device(normal(rng, 64, 32, 5, 5), LAST)
    runtime.reset_peak()
    before, result = runtime.stats().bytes_in_use, dnn.conv2d(x, weight, padding=2)
    assert runtime.stats().peak_bytes - before <= 4 * (result.size + weight.size)
    assert_same(dnn.conv2d(x, weight, padding=2), result.numpy())


@pytest.mark.host
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"weight": (8, 4, 3, 3)},
            ShapeError,
            r"weight expects 4 input channels \(shape \(8, 4, 3, 3\), groups=1\) but x has 3",
        ),
        ({"x": (5, 5)}, ShapeError, r"x must have 4 axes, \[N, C, H, W\]"),
        ({"x": (1, 3, 0, 5)}, ShapeError, "only its batch and channels may be empty"),
        ({"weight": (8, 3, 3)}, ShapeError, "weight must have 4 axes"),
        ({"weight": (8, 3, 0, 3)}, ShapeError, "kernel sizes must be at least 1"),
        ({"weight": (8, 1, 3, 3), "groups": 3}, ShapeError, "groups=3 must divide the 8 output channels"),
        ({"dilation": 3}, ShapeError, "is larger than x"),
        ({"bias": (7,)}, ShapeError, r"bias must have shape \(8,\)"),
        ({"residual": (1, 8, 5, 5)}, ShapeError, r"residual must have the result's shape \(1, 8, 3, 3\)"),
        ({"bias": np.ones(8)}, DTypeError, "bias is float64 but x is float32"),
        ({"stride": 0}, OptionError, "stride must be an integer of at least 1, got 0"),
        ({"stride": (1.0, 1.0)}, OptionError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, OptionError, "one for each of 2 axes"),
        ({"stride": 2**62}, OptionError, "stride must be at most"),
        ({"padding": 2**20}, OutOfMemoryError, "exceeds the device's largest buffer"),
        ({"padding": -1}, OptionError, "padding must be an integer of at least 0"),
        ({"padding": "full"}, OptionError, 'padding must be "same", "valid"'),
        ({"padding": "same", "stride": 2}, OptionError, "needs a stride of 1"),
        ({"strategy": "magic"}, OptionError, "strategy must be"),
        ({"strategy": "col2im"}, ConvSetupError, "col2im.* is for transposed convolutions"),
        ({"strategy": "winograd", "stride": 2}, ConvSetupError, r"needs a stride of 1, not \(2, 2\)"),
        ({"strategy": "winograd", "weight": (8, 3, 5, 5)}, ConvSetupError, r"needs a kernel .* not \(5, 5\)"),
    ],
)
def test_bad_input_is_named_before_any_launch(arguments, error, message, runtime):
    arguments = {"x": (1, 3, 5, 5), "weight": (8, 3, 3, 3), **arguments}
    for name in ("x", "weight", "bias", "residual"):
        if isinstance(arguments.get(name), tuple):
            arguments[name] = np.ones(arguments[name], float32)
    launches = runtime.stats().launches
    with pytest.raises(error, match=f"conv2d: .*{message}"):
        dnn.conv2d(**arguments)
    assert runtime.stats().launches == launches


@pytest.mark.host
def test_preparing_names_a_bad_option_that_cannot_be_copied():
    with pytest.raises(OptionError, match="prepare_conv: padding must be an integer"):
        dnn.prepare_conv([[[2.0]]], padding=(n for n in [1]))


@pytest.mark.host
def test_a_prepared_activation_that_has_changed_is_refused():
    slope, x = 0.375, np.ones((1, 1, 3), np.float32)
    op = dnn.prepare_conv([[[2.0]]], activation=lambda v: v * slope)
    slope = 0.5
    with pytest.raises(OptionError, match="activation has changed since prepare_conv"):
        op(x)
    slope = 0.375
    assert op(x).numpy().tolist() == [[[0.75] * 3]]


@pytest.mark.host
@pytest.mark.parametrize("outputs", [1, 4, 8, 16])
def test_prepared_groups_are_not_packed_again(outputs, runtime, rng):
    x = on_device(normal(rng, 1, 32, 5, 5), LAST)
    op, before = dnn.prepare_conv(normal(rng, 8 * outputs, 4, 3, 3), groups=8), runtime.stats().launches
    op(x)
    assert runtime.stats().launches == before + 1
