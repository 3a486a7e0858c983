import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, float16, float32
from tests.support.arrays import (
    assert_close,
    assert_same,
    differentiated,
    exact,
    floats,
    is_channels_last,
    layouts,
    normal,
    on_device,
    seeds,
)
from tests.support.runtimes import Planner

channels = st.sampled_from([1, 3, 8, 21, 72])
dtypes = floats
index_types = st.sampled_from([np.int32, np.int64])
adaptive_axes = st.lists(st.tuples(st.integers(1, 7), st.sampled_from([1, 1, 2, 5])), min_size=1, max_size=3)


@st.composite
def windows(draw, dilations=(1, 2)):
    kernel, stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.sampled_from(dilations))
    padding = draw(st.integers(0, kernel // 2))
    return dilation * (kernel - 1) + 1 + draw(st.integers(0, 4)), kernel, stride, padding, dilation


def with_ties(rng, *shape, dtype):
    return np.round(2 * normal(rng, *shape)).astype(dtype)


@given(st.lists(windows(), min_size=1, max_size=3), st.booleans(), channels, layouts, dtypes, index_types, seeds)
def test_max_pooling_is_pytorchs(axes, ceil_mode, channels, layout, dtype, index_dtype, rng):
    size, kernel, stride, padding, dilation = zip(*axes, strict=True)
    options = {"kernel_size": kernel, "stride": stride, "padding": padding}
    options |= {"dilation": dilation, "ceil_mode": ceil_mode}
    x, name = with_ties(rng, 2, channels, *size, dtype=dtype), f"max_pool{len(axes)}d"
    expected, grad, (x_grad,) = differentiated(lambda x: getattr(F, name)(x, **options), rng, x)
    x, positions = on_device(x, layout), getattr(F, name)(exact(x), **options, return_indices=True)[1]
    output, indices = getattr(dnn, f"{name}_with_indices")(x, **options, index_dtype=index_dtype)
    assert_same(getattr(dnn, name)(x, **options), expected.astype(dtype))
    assert_same(output, expected.astype(dtype))
    assert_same(indices, positions.numpy().astype(index_dtype))
    backward = getattr(dnn, f"{name}_with_indices_backward")
    assert_close(backward(x, on_device(grad, layout), indices, **options), x_grad, dtype)


@given(
    st.lists(windows(dilations=[1]), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([True, False, False, 5]),
    channels,
    layouts,
    dtypes,
    seeds,
)
def test_average_pooling_is_pytorchs(axes, ceil_mode, divisor, channels, layout, dtype, rng):
    size, kernel, stride, padding, _ = zip(*axes, strict=True)
    options = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    options |= {"divisor_override": 5} if divisor == 5 and len(axes) > 1 else {"count_include_pad": bool(divisor)}
    x, name = normal(rng, 2, channels, *size, dtype=dtype), f"avg_pool{len(axes)}d"
    expected, grad, (x_grad,) = differentiated(lambda x: getattr(F, name)(x, **options), rng, x)
    x, grad = on_device(x, layout), on_device(grad, layout)
    assert_close(getattr(dnn, name)(x, **options), expected, dtype)
    assert_close(getattr(dnn, f"{name}_backward")(x, grad, **options), x_grad, dtype)


@given(adaptive_axes, channels, layouts, dtypes, seeds)
def test_adaptive_average_pooling_is_pytorchs(axes, channels, layout, dtype, rng):
    size, output_size = zip(*axes, strict=True)
    x, name = normal(rng, 2, channels, *size, dtype=dtype), f"adaptive_avg_pool{len(axes)}d"
    expected, grad, (x_grad,) = differentiated(lambda x: getattr(F, name)(x, output_size), rng, x)
    x, grad = on_device(x, layout), on_device(grad, layout)
    assert_close(getattr(dnn, name)(x, output_size), expected, dtype)
    assert_close(getattr(dnn, f"{name}_backward")(x, grad), x_grad, dtype)


@settings(max_examples=settings().max_examples // 2)
@given(adaptive_axes, channels, layouts, dtypes, seeds)
def test_adaptive_max_pooling_is_pytorchs(axes, channels, layout, dtype, rng):
    size, output_size = zip(*axes, strict=True)
    x, name = with_ties(rng, 2, channels, *size, dtype=dtype), f"adaptive_max_pool{len(axes)}d"
    expected, grad, (x_grad,) = differentiated(lambda x: getattr(F, name)(x, output_size), rng, x)
    x, positions = on_device(x, layout), getattr(F, name)(exact(x), output_size, return_indices=True)[1]
    output, indices = getattr(dnn, f"{name}_with_indices")(x, output_size)
    assert_same(getattr(dnn, name)(x, output_size), expected.astype(dtype))
    assert_same(output, expected.astype(dtype))
    assert_same(indices, positions.numpy())
    assert_close(getattr(dnn, f"{name}_with_indices_backward")(x, on_device(grad, layout), indices), x_grad, dtype)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_large_images_keep_their_memory_format(layout, rng):
    x = normal(rng, 3, 200, 23, 150)
    for result, expected in [
        (dnn.max_pool2d(on_device(x, layout), 3, stride=2, padding=1), F.max_pool2d(exact(x), 3, 2, 1)),
        (dnn.adaptive_avg_pool2d(on_device(x, layout), (None, 7)), F.adaptive_avg_pool2d(exact(x), (None, 7))),
    ]:
        assert_close(result, expected)
        assert is_channels_last(result) == (layout == "channels_last")
    assert_close(dnn.adaptive_avg_pool2d(on_device(x, layout), 1), x.mean((2, 3), float, keepdims=True))
    _, grad, (x_grad,) = differentiated(lambda x: F.max_pool2d(x, 3, 2, 1), rng, x)
    x, options = on_device(x, layout), {"kernel_size": 3, "stride": 2, "padding": 1}
    indices = dnn.max_pool2d_with_indices(x, **options).indices
    result = dnn.max_pool2d_with_indices_backward(x, grad, indices, **options)
    assert_close(result, x_grad)
    assert is_channels_last(result) == (layout == "channels_last")


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    output, indices = dnn.max_pool1d_with_indices([[[1.0, 2, 3, 4, 5]]], 2, stride=2, padding=1, ceil_mode=True)
    assert (output.numpy().tolist(), indices.numpy().tolist()) == ([[[1, 3, 5]]], [[[0, 2, 4]]])


@pytest.mark.parametrize(("counted", "expected"), [(True, [1, 3, 5, 3]), (False, [1.5, 3, 5, 6])])
def test_the_divisor_leaves_out_what_overhangs_the_padding(counted, expected):
    x = [[[1.0, 2, 3, 4, 5, 6]]]
    assert_close(dnn.avg_pool1d(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=counted), [[expected]])


def test_adaptive_windows_vary_in_length():
    assert dnn.adaptive_max_pool1d([[[0.0, 1, 2, 3, 4]]], 3).numpy().tolist() == [[[1, 3, 4]]]


def test_a_window_of_padding_alone_has_no_index_and_no_gradient():
    x, options = rk.ones((1, 1, 1)), {"kernel_size": 2, "padding": 1, "dilation": 2}
    output, indices = dnn.max_pool1d_with_indices(x, **options)
    assert (output.item(), indices.item()) == (-np.inf, -1)
    assert dnn.max_pool1d_with_indices_backward(x, x, indices, **options).item() == 0


def test_an_index_outside_the_plane_is_reported():
    x = rk.ones((1, 1, 4))
    with pytest.raises(IndexError, match="max_pool1d_with_indices_backward: index 4 is out of range"):
        dnn.max_pool1d_with_indices_backward(x, x[..., :2], [[[0, 4]]], kernel_size=1, stride=2).numpy()


def test_max_pooling_passes_nan_on_and_never_sees_the_padding():
    x = np.array([[[np.nan, 9, 1, np.nan, -np.inf, -np.inf, -3]]], float32)
    expected, positions = F.max_pool1d(exact(x), 2, 1, 1, return_indices=True)
    assert_same(dnn.max_pool1d(x, 2, stride=1, padding=1), expected.float())
    assert_same(dnn.max_pool1d_with_indices(x, 2, stride=1, padding=1).indices, positions)


@pytest.mark.large
@pytest.mark.parametrize(("pool", "size"), [(dnn.adaptive_avg_pool2d, 1), (dnn.avg_pool2d, 255)])
def test_half_precision_is_summed_in_float32(pool, size):
    assert (pool(rk.full((1, 1, 255, 510), 0.5, float16), size).numpy() == 0.5).all()


@pytest.mark.large
def test_a_mean_of_millions_stays_accurate():
    assert_close(dnn.adaptive_avg_pool1d(rk.full((1, 1, 2**22), 0.1), 1), [[[float32.type(0.1)]]])


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4)])
def test_empty_images(shape):
    x = rk.ones(shape)
    assert dnn.max_pool2d(x, 2).numpy().shape == dnn.adaptive_avg_pool2d(x, 2).numpy().shape == (*shape[:2], 2, 2)
    assert dnn.adaptive_avg_pool2d(x, 1).numpy().shape == (*shape[:2], 1, 1)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_denormals_are_pooled(layout):
    x = np.full((1, 8, 4, 4), 2.0**-130, float32)
    assert_same(dnn.avg_pool2d(on_device(x, layout), 2), x[..., :2, :2])
    maxima = dnn.max_pool2d_with_indices(on_device(x, layout), 2)
    assert_same(maxima.output, x[..., :2, :2])
    x[:, :, 1::2] = x[..., 1::2] = 0
    assert_same(dnn.max_pool2d_with_indices_backward(x, *maxima, kernel_size=2), x)


@pytest.mark.large
def test_the_gradients_of_many_windows_with_one_maximum_add_up():
    grad, indices = rk.full((1, 1, 2**20), 0.1), rk.zeros((1, 1, 2**20), np.int64)
    found = dnn.adaptive_max_pool1d_with_indices_backward(rk.empty((1, 1, 1)), grad, indices)
    assert_close(found, [[[0.1 * 2**20]]])


@pytest.mark.host
@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_the_images_between_the_axes_take_bounded_memory(schedule):
    with rk.use(Planner(schedule)) as planner:
        x = rk.empty((1, 8, 256, 256, 256), float16)
        out = dnn.avg_pool3d(x, 5, stride=1)
        assert planner.stats().peak_bytes <= 2 * (x.size + out.size) * float16.itemsize + 2**26


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: dnn.max_pool2d(x, 5), ShapeError, r"max_pool2d: kernel_size \(5, 5\) is larger than x"),
        (lambda x: dnn.max_pool2d(x, 0), OptionError, "max_pool2d: kernel_size must be an integer of at least 1"),
        (lambda x: dnn.max_pool2d(x, 2, ceil_mode="False"), OptionError, "ceil_mode must be True or False"),
        (lambda x: dnn.max_pool2d(x, 2, padding=2), OptionError, "at most half of kernel_size"),
        (lambda x: dnn.max_pool1d(x, 2), ShapeError, "max_pool1d: x must have 3 axes"),
        (lambda x: dnn.max_pool2d(x > 0, 2), DTypeError, "max_pool2d: x is bool"),
        (lambda x: dnn.adaptive_avg_pool2d(x, -1), OptionError, "adaptive_avg_pool2d: output_size must be"),
        (lambda x: dnn.adaptive_avg_pool2d(x, (1, 2, 3)), OptionError, "one for each of 2 axes"),
        (lambda x: dnn.avg_pool2d(x, 7, padding=1), ShapeError, r"avg_pool2d: kernel_size \(7, 7\) is larger than x"),
        (lambda x: dnn.avg_pool2d(x, 2, divisor_override=0), OptionError, "avg_pool2d: divisor_override"),
        (lambda x: dnn.avg_pool2d_backward(x, x, kernel_size=2), ShapeError, "grad must have the result's shape"),
        (lambda x: dnn.avg_pool2d_backward(x, None, kernel_size=2), DTypeError, "grad must be an array"),
        (lambda x: dnn.max_pool2d_with_indices(x, 2, index_dtype=float32), DTypeError, "int32 or int64"),
        (lambda x: dnn.adaptive_max_pool2d_with_indices_backward(x, x, x), DTypeError, "indices must be int32"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((1, 2, 4, 4)))
