import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, float32
from tests.support.arrays import (
    assert_close,
    assert_same,
    differentiated,
    floats,
    is_channels_last,
    layouts,
    normal,
    on_device,
    seeds,
)
from tests.support.references import MATRICES, applied

# Each mode, with the number of spatial axes for which PyTorch has it.
FILTERS = [("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2), ("area", 1), ("area", 2), ("area", 3)]
channels, dtypes, lengths = st.sampled_from([1, 3, 21]), floats, st.integers(1, 9)


@st.composite
def resizes(draw):
    mode, rank = draw(st.sampled_from(FILTERS))
    shape, options = draw(st.tuples(*[lengths] * rank)), {"mode": mode}
    if mode != "area":
        options |= {"align_corners": draw(st.booleans()), "antialias": rank == 2 and draw(st.booleans())}
    if min(shape) > 2 and draw(st.booleans()):
        return shape, None, options | {"scale_factor": draw(st.sampled_from([0.4, 1.05, 1.7, 2.0]))}
    return shape, draw(st.tuples(*[lengths] * rank)), options


@given(resizes(), channels, layouts, dtypes, seeds)
def test_filters_are_pytorchs(resize, channels, layout, dtype, rng):
    shape, size, options = resize
    x = normal(rng, 2, channels, *shape, dtype=dtype)
    expected, grad, (x_grad,) = differentiated(lambda x: F.interpolate(x, size, **options), rng, x)
    x, grad = on_device(x, layout), on_device(grad, layout)
    assert_close(dnn.interpolate(x, size, **options), expected, dtype)
    assert_close(dnn.interpolate_backward(x, grad, **options), x_grad, dtype)


@given(
    st.sampled_from([*MATRICES]),
    st.lists(st.tuples(lengths, lengths), min_size=1, max_size=3),
    channels,
    layouts,
    dtypes,
    seeds,
)
def test_other_modes_apply_a_matrix_to_each_axis(mode, axes, channels, layout, dtype, rng):
    (shape, size), matrices = zip(*axes, strict=True), [MATRICES[mode](*axis, mode) for axis in axes]
    x, grad = (normal(rng, 2, channels, *each, dtype=dtype) for each in (shape, size))
    assert_close(dnn.interpolate(on_device(x, layout), size, mode=mode), applied(matrices, x), dtype)
    x_grad = dnn.interpolate_backward(on_device(x, layout), on_device(grad, layout), mode=mode)
    assert_close(x_grad, applied([matrix.T for matrix in matrices], grad), dtype)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("size", "options"), [((90, 700), {"mode": "bilinear"}), ((9, 31), {"mode": "bicubic", "antialias": True})]
)
def test_large_images_keep_their_memory_format(size, options, layout, rng):
    x = normal(rng, 2, 19, 45, 333)
    expected, grad, (x_grad,) = differentiated(lambda x: F.interpolate(x, size, **options), rng, x)
    x = on_device(x, layout)
    results = dnn.interpolate(x, size, **options), dnn.interpolate_backward(x, grad, **options)
    for result, wanted in zip(results, (expected, x_grad), strict=True):
        assert_close(result, wanted)
        assert is_channels_last(result) == (layout == "channels_last")


def test_a_scale_factor_gives_both_passes_one_map():
    x = np.arange(8, dtype=float32).reshape(1, 1, 2, 4)
    assert dnn.interpolate(x, scale_factor=1.25).numpy()[0, 0, 0].tolist() == [0, 0, 1, 2, 3]
    x_grad = dnn.interpolate_backward(x, rk.ones((1, 1, 2, 5)), scale_factor=1.25)
    assert x_grad.numpy().tolist() == [[[[2, 1, 1, 1]] * 2]]


def test_nearest_reads_an_exact_quotient_and_nothing_else():
    x = np.arange(26, dtype=float32)
    x[12:15] = np.nan, np.inf, np.nan
    assert_same(dnn.interpolate(x[None, None], 22), x[None, None, np.arange(22) * 26 // 22])


@pytest.mark.host
def test_empty_images():
    x = rk.ones((0, 3, 4, 4))
    result = dnn.interpolate(x, (2, 5), mode="bicubic")
    assert (result.shape, dnn.interpolate_backward(x, result, mode="bicubic").shape) == ((0, 3, 2, 5), x.shape)


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: dnn.interpolate(x), OptionError, "interpolate: give either size or scale_factor; got neither"),
        (lambda x: dnn.interpolate(x, 0), OptionError, "size must be an integer of at least 1"),
        (lambda x: dnn.interpolate(x, scale_factor=np.nan), OptionError, "scale_factor must be a positive number"),
        (lambda x: dnn.interpolate(x, scale_factor=0.1), ShapeError, "leaves nothing of x"),
        (lambda x: dnn.interpolate(x, 2, mode="cubic"), OptionError, "mode must be one of"),
        (lambda x: dnn.interpolate(x, 2, mode=["area"]), OptionError, "mode must be one of"),
        (lambda x: dnn.interpolate(x, 2, mode="linear"), ShapeError, "'linear' is for 1 spatial axes"),
        (lambda x: dnn.interpolate(x, 2, antialias=True), OptionError, "antialias=True is for the linear"),
        (lambda x: dnn.interpolate(x > 0, 2), DTypeError, "interpolate: x is bool"),
        (lambda x: dnn.interpolate_backward(x, None, scale_factor=2), DTypeError, "grad must be an array"),
        (lambda x: dnn.interpolate_backward(x, x, scale_factor=2), ShapeError, "grad must have the result's shape"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((1, 2, 4, 4)))
