import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, float16, float32
from ruda.dnn._grid_sampling import gpu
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

modes = st.sampled_from([("bilinear", 2), ("bicubic", 2), ("nearest", 2), ("bilinear", 3), ("nearest", 3)])
paddings = st.sampled_from(["zeros", "border", "reflection"])


def check(x, grid, layout, rng, **options):
    expected, grad, wanted = differentiated(lambda x, grid: F.grid_sample(x, grid, **options), rng, x, grid)
    x, grid, grad = (on_device(each, layout) for each in (x, grid, grad))
    results = dnn.grid_sample(x, grid, **options), *dnn.grid_sample_backward(x, grid, grad, **options)
    for result, reference in zip(results, (expected, *wanted), strict=True):
        assert_close(result, reference, x.dtype)
    return results


@given(modes, paddings, st.booleans(), st.sampled_from([1, 3, 8, 21]), layouts, floats, seeds)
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


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_nan_gradient_reaches_only_the_pixels_that_its_point_read(mode, rng):
    x, grad = normal(rng, 1, 3, 6, 6), np.full((1, 3, 1, 1), np.nan, float32)
    grid, leaf = np.full((1, 1, 1, 2), -0.95, float32), exact(x).requires_grad_()
    F.grid_sample(leaf, exact(grid), mode=mode, align_corners=False).backward(exact(grad))
    assert_same(dnn.grid_sample_backward(x, grid, grad, mode=mode).x, leaf.grad.numpy().astype(float32))


def test_an_infinite_pixel_gives_an_infinite_slope():
    x = np.ones((1, 21, 2, 2), float32)
    x[0, 14, 1, 1] = np.inf
    slopes = dnn.grid_sample_backward(x, rk.zeros((1, 1, 1, 2)), rk.ones((1, 21, 1, 1))).grid
    assert_same(slopes, np.full((1, 1, 1, 2), np.inf, float32))


def test_denormals_are_sampled_and_scattered(rng):
    x, grid = np.full((1, 3, 2, 2), 2.0**-130, float32), rk.zeros((1, 1, 1, 2))
    assert_same(dnn.grid_sample(x, grid), x[..., :1, :1])
    assert_same(dnn.grid_sample_backward(x, grid, x[..., :1, :1]).x, x / 4)


@pytest.mark.large
def test_a_million_points_on_one_pixel_add_up():
    grid, grad = rk.zeros((1, 1024, 1024, 2)), rk.full((1, 3, 1024, 1024), 0.1)
    expected = np.zeros((1, 3, 5, 5))
    expected[..., 2, 2] = 0.1 * 2**20
    found = dnn.grid_sample_backward(rk.empty((1, 3, 5, 5)), grid, grad, needs=(True, False)).x
    np.testing.assert_allclose(found.numpy(), expected, rtol=5e-5)


@pytest.mark.gpu_schedule
@pytest.mark.parametrize("dtype", [float32, float16])
def test_points_that_are_sorted_in_many_blocks(dtype, rng, monkeypatch):
    monkeypatch.setattr(gpu, "SPARE_BYTES", 2**12)
    check(
        normal(rng, 2, 3, 4, 5, dtype=dtype),
        normal(rng, 2, 23, 19, 2, dtype=dtype),
        "contiguous",
        rng,
        align_corners=False,
    )


@pytest.mark.host
@pytest.mark.parametrize(("schedule", "channels", "dtype"), [("cpu", 64, float16), ("gpu", 1, float32)])
def test_extra_memory_is_bounded(schedule, channels, dtype):
    with rk.use(Planner(schedule)) as planner:
        x, grid = rk.empty((1, channels, 4096, 4096), dtype), rk.empty((1, 4096, 4096, 2), dtype)
        gradients = dnn.grid_sample_backward(x, grid, rk.empty(x.shape, dtype))
        stats = planner.stats()
    assert gradients.x.shape == x.shape
    assert stats.peak_bytes <= 2 * (3 * x.size + 2 * grid.size) * dtype.itemsize + 2**26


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
