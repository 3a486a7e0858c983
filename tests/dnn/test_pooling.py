import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, float16, float32
from tests.support.arrays import (
    FLOATS,
    assert_close,
    assert_same,
    exact,
    is_channels_last,
    layouts,
    normal,
    on_device,
    seeds,
)

channels = st.sampled_from([1, 3, 8, 21, 72])
dtypes = st.sampled_from(FLOATS)


@st.composite
def windows(draw):
    kernel, stride, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 2))
    padding = draw(st.integers(0, kernel // 2))
    size = max(dilation * (kernel - 1) + 1 - 2 * padding, 1) + draw(st.integers(0, 4))
    return size, kernel, stride, padding, dilation


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(windows(), min_size=1, max_size=3), st.booleans(), channels, layouts, dtypes, seeds)
def test_max_pooling_is_pytorchs(axes, ceil_mode, channels, layout, dtype, rng):
    size, kernel, stride, padding, dilation = zip(*axes, strict=True)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    x, name = normal(rng, 2, channels, *size, dtype=dtype), f"max_pool{len(axes)}d"
    expected = getattr(F, name)(exact(x), kernel, **options).numpy().astype(dtype)
    assert_same(getattr(dnn, name)(on_device(x, layout), kernel, **options), expected)


@settings(max_examples=2 * settings().max_examples)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.sampled_from([1, 1, 2, 5])), min_size=1, max_size=3),
    channels,
    layouts,
    dtypes,
    seeds,
)
def test_adaptive_average_pooling_is_pytorchs(axes, channels, layout, dtype, rng):
    size, output_size = zip(*axes, strict=True)
    x, name = normal(rng, 2, channels, *size, dtype=dtype), f"adaptive_avg_pool{len(axes)}d"
    assert_close(getattr(dnn, name)(on_device(x, layout), output_size), getattr(F, name)(exact(x), output_size), dtype)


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


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    pooled = dnn.max_pool1d([[[1.0, 2, 3, 4, 5]]], 2, stride=2, padding=1, ceil_mode=True)
    assert pooled.numpy().tolist() == [[[1, 3, 5]]]


def test_max_pooling_passes_nan_on_and_never_sees_the_padding():
    x = np.array([[[np.nan, 9, 1, np.nan, -np.inf, -np.inf, -3]]], float32)
    assert_same(dnn.max_pool1d(x, 2, stride=1, padding=1), F.max_pool1d(exact(x), 2, 1, 1).float())


@pytest.mark.large
@pytest.mark.parametrize("output_size", [1, (1, 2)])
def test_half_precision_is_summed_in_float32(output_size):
    assert (dnn.adaptive_avg_pool2d(rk.full((1, 1, 255, 510), 0.5, float16), output_size).numpy() == 0.5).all()


@pytest.mark.large
def test_a_mean_of_millions_stays_accurate():
    assert_close(dnn.adaptive_avg_pool1d(rk.full((1, 1, 2**22), 0.1), 1), [[[float32.type(0.1)]]])


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4)])
def test_empty_images(shape):
    x = rk.ones(shape)
    assert dnn.max_pool2d(x, 2).numpy().shape == dnn.adaptive_avg_pool2d(x, 2).numpy().shape == (*shape[:2], 2, 2)
    assert dnn.adaptive_avg_pool2d(x, 1).numpy().shape == (*shape[:2], 1, 1)


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: dnn.max_pool2d(x, 5), ShapeError, r"max_pool2d: kernel_size \(5, 5\) .* is larger than x"),
        (lambda x: dnn.max_pool2d(x, 0), OptionError, "max_pool2d: kernel_size must be an integer of at least 1"),
        (lambda x: dnn.max_pool2d(x, 2, padding=2), OptionError, "at most half of kernel_size"),
        (lambda x: dnn.max_pool1d(x, 2), ShapeError, "max_pool1d: x must have 3 axes"),
        (lambda x: dnn.max_pool2d(x > 0, 2), DTypeError, "max_pool2d: x is bool"),
        (lambda x: dnn.adaptive_avg_pool2d(x, -1), OptionError, "adaptive_avg_pool2d: output_size must be"),
        (lambda x: dnn.adaptive_avg_pool2d(x, (1, 2, 3)), OptionError, "one for each of 2 axes"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((1, 2, 4, 4)))
