import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, float32
from tests.support.arrays import (
    FLOATS,
    assert_close,
    differentiated,
    is_channels_last,
    layouts,
    normal,
    on_device,
    seeds,
)

modes = st.sampled_from([("bilinear", 2), ("bicubic", 2), ("nearest", 2), ("bilinear", 3), ("nearest", 3)])
paddings = st.sampled_from(["zeros", "border", "reflection"])


def check(x, grid, layout, rng, **options):
    expected, grad, wanted = differentiated(lambda x, grid: F.grid_sample(x, grid, **options), rng, x, grid)
    x, grid, grad = (on_device(each, layout) for each in (x, grid, grad))
    results = dnn.grid_sample(x, grid, **options), *dnn.grid_sample_backward(x, grid, grad, **options)
    for result, reference in zip(results, (expected, *wanted), strict=True):
        assert_close(result, reference, x.dtype)
    return results


@given(modes, paddings, st.booleans(), st.sampled_from([1, 3, 8, 21]), layouts, st.sampled_from(FLOATS), seeds)
def test_samples_and_gradients_are_pytorchs(mode, padding_mode, align_corners, channels, layout, dtype, rng):
    mode, rank = mode
    x = normal(rng, 2, channels, *rng.integers(2, 6, rank), dtype=dtype)
    grid = normal(rng, 2, *rng.integers(1, 4, rank), rank, dtype=dtype)
    check(x, grid, layout, rng, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_many_points_on_few_pixels_repeat_exactly(layout, rng):
    x, grid = normal(rng, 2, 40, 9, 7), normal(rng, 2, 70, 45, 2) / 2
    first, again = (check(x, grid, layout, np.random.default_rng(1), align_corners=False) for _ in range(2))
    assert all((a.numpy() == b.numpy()).all() for a, b in zip(first, again, strict=True))
    assert is_channels_last(first[0]) == is_channels_last(first[1]) == (layout == "channels_last")


def test_wild_coordinates_touch_nothing():
    x = np.ones((1, 1, 3, 3), float32)
    grid = np.array([[[[0, 0], [1e30, 0], [0, -1e30], [np.inf, 0], [0, np.nan]]]], float32)
    assert dnn.grid_sample(x, grid).numpy().ravel()[:3].tolist() == [1, 0, 0]
    gradients = dnn.grid_sample_backward(x, grid, rk.ones((1, 1, 1, 5)), needs=(True, False))
    assert (gradients.x.numpy().ravel().tolist(), gradients.grid) == ([0, 0, 0, 0, 1, 0, 0, 0, 0], None)


def test_a_grid_of_no_points_gives_a_gradient_of_zeros():
    x, grid = rk.ones((1, 2, 3, 3)), rk.ones((1, 0, 4, 2))
    result = dnn.grid_sample(x, grid)
    assert result.shape == (1, 2, 0, 4)
    assert (dnn.grid_sample_backward(x, grid, result).x.numpy() == 0).all()


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: dnn.grid_sample(x[0], x), ShapeError, r"grid_sample: x must be \[N, C, H, W\]"),
        (lambda x: dnn.grid_sample(x, x[..., :1]), ShapeError, r"grid must be \[1, h, w, 2\]"),
        (lambda x: dnn.grid_sample(x, x > 0), DTypeError, "grid is bool but x is float32"),
        (lambda x: dnn.grid_sample(x, x, mode="area"), OptionError, "mode in 2-D must be one of"),
        (lambda x: dnn.grid_sample(x, x, padding_mode="wrap"), OptionError, "padding_mode must be one of"),
        (lambda x: dnn.grid_sample_backward(x, x, x), ShapeError, "grad must have the result's shape"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((1, 3, 4, 2)))
