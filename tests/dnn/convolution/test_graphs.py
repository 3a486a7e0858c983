"""Convolutions in a graph: prepared weights, channels-last images and folded padding."""

import numpy as np
import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import float16, float32, float64
from ruda.dnn.convolution._winograd import plan as winograd
from ruda.kernels.plan import plans
from tests.support.arrays import assert_close, exact, normal, on_device
from tests.support.convolutions import FIRST, LAST, Problem, assert_within_windows, convolve


def launches(function, x):
    """A line for each launch of a warm call, with its kernel and its operators."""
    return [line for line in function.explain(x).splitlines() if line.startswith(" ")]


def count(word, function, x):
    return sum(word in line for line in launches(function, x))


@pytest.mark.parametrize(
    ("problem", "strategy", "layout", "dtype"),
    [
        (Problem((1, 20, 6, 5), (20, 20, 3, 3), {"padding": 1}), "implicit_gemm", LAST, float32),
        (Problem((2, 18, 7, 9), (38, 9, 3, 3), {"padding": 1, "groups": 2}), "winograd", LAST, float32),
        (Problem((2, 20, 5, 19), (20, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 20}), None, LAST, float32),
        (Problem((2, 3, 5, 53), (48, 3, 3, 3), {"stride": 2, "padding": ((0, 1), (2, 1))}), None, FIRST, float16),
        (Problem((1, 2, 2300), (16, 2, 5), {"padding": 9, "dilation": 2}), None, LAST, float32),
    ],
)
def test_steady_filters_are_prepared_once_and_again_when_they_change(problem, strategy, layout, dtype, rng):
    x, weight, _ = problem.operands(rng, dtype).values()
    image, filters = on_device(x, layout), rk.asarray(weight)
    traced = rk.jit(lambda x: problem.operator()(x, filters, strategy=strategy, **problem.options))
    for scale in (1, -2):
        filters *= scale
        assert_close(traced(image), scale * convolve(exact(x), exact(weight), **problem.options), dtype)
    assert count("pack", traced, image) == count("filters", traced, image) == 0
    assert count("map_", traced, image) == count("layout change", traced, image)


@pytest.mark.large
@pytest.mark.parametrize(("tile", "kernel", "dtype"), [(4, (3, 3), float32), (2, (2, 3, 3), float64)])
def test_prepared_winograd_in_many_blocks_keeps_outliers_in_their_windows(tile, kernel, dtype, rng, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", (tile,))
    plans.clear()
    x, weight = normal(rng, 3, 139, *kernel[:-2], 22, 27, dtype=dtype), normal(rng, 70, 139, *kernel, dtype=dtype)
    x[0, ..., 3:8, 2:7], x[1, 5, ..., 4, 4], x[2, -1, ..., 9, 20], x[2, 3, ..., -1, -1] = 0, np.nan, 1e20, np.inf
    weight[-1, 2, ..., 0, 1] = 1e6
    image, filters, options = (
        on_device(x, LAST),
        rk.asarray(weight),
        {"padding": [(0, 0)] * (x.ndim - 4) + [(1, 1)] * 2},
    )
    operator = getattr(dnn, f"conv{len(kernel)}d")
    result = rk.jit(lambda x: operator(x, filters, strategy="winograd", **options))(image)
    plans.clear()
    expected, magnitudes = (convolve(f(exact(x)), f(exact(weight)), **options) for f in (lambda v: v, abs))
    assert_within_windows(result, expected, magnitudes)


def test_prepared_winograd_in_one_dimension_keeps_outliers_in_their_windows(rng, monkeypatch):
    monkeypatch.setattr(winograd, "TILES", (4,))
    plans.clear()
    x, weight = normal(rng, 1, 8, 40), normal(rng, 16, 8, 3)
    x[0, 1, 2], x[0, 5, 13], x[0, 0, 30] = np.nan, 1e20, np.inf
    filters = rk.asarray(weight)
    result = rk.jit(lambda x: dnn.conv1d(x, filters, strategy="winograd"))(on_device(x, LAST))
    plans.clear()
    assert_within_windows(result, *(convolve(f(exact(x)), f(exact(weight))) for f in (lambda v: v, abs)))


@pytest.mark.cuda
def test_tensor_cores_take_an_epilogue_and_keep_their_copy_of_the_filters(rng):
    x, weight, residual = (normal(rng, *n, dtype=float16) for n in [(1, 136, 4, 5), (136, 136, 3, 3), (1, 136, 4, 5)])
    image, filters, addend = on_device(x, LAST), rk.asarray(weight), on_device(residual, LAST)
    strategy = dnn.Strategy(dnn.ConvAlgorithm.SIMPLE_SYNC_CYCLIC, dnn.TileKind.CMMA)
    traced = rk.jit(lambda x: prim.relu(dnn.conv2d(x, filters, padding=1, strategy=strategy)) + addend)
    assert_close(traced(image), F.conv2d(exact(x), exact(weight), padding=1).relu() + exact(residual), float16)
    assert count("gemm_tensor", traced, image) == 1
    assert count("map_", traced, image) == 0


def test_images_stay_channels_last_between_layers_and_stencils_stay_planar(rng):
    x, first, second, stencil = (normal(rng, *n) for n in [(1, 16, 6, 7), (16, 16, 2, 2), (16, 16, 2, 2), (2, 2, 3, 3)])
    image, weights = rk.asarray(x), [rk.asarray(each) for each in (first, second, stencil)]
    traced = rk.jit(lambda x: dnn.conv2d(prim.relu(dnn.conv2d(x, weights[0])), weights[1]))
    result = traced(image)
    assert_close(result, F.conv2d(F.conv2d(exact(x), exact(first)).relu(), exact(second)))
    assert result.strides[1:] == (20, 5, 1)
    assert count("layout change", traced, image) == 2
    assert count("layout change", rk.jit(lambda x: dnn.conv2d(x[:, :2], weights[2])), image) == 0


SPATIAL = (0, 0), (0, 0), (0, 1), (2, 1)


def _overwritten(x, layer):
    x = x + 0
    padded = prim.pad(x, SPATIAL)
    x[0] = 2
    return [layer(padded), x]


@pytest.mark.parametrize(
    ("function", "pads"),
    [
        (lambda x, layer: [layer(prim.pad(x, SPATIAL))], 0),
        (lambda x, layer: [layer(prim.pad(prim.pad(x, SPATIAL), SPATIAL))], 0),
        (lambda x, layer: [layer(prim.pad(x, SPATIAL, constant_values=1.0))], 1),
        (lambda x, layer: [layer(prim.pad(x, ((1, 0), *SPATIAL[1:])))], 1),
        (lambda x, layer: [layer(prim.pad(x, SPATIAL)[..., 1:])], 1),
        (lambda x, layer: [layer(padded := prim.pad(x, SPATIAL)), padded], 1),
        (_overwritten, 1),
    ],
    ids=["zeros", "twice", "ones", "samples", "view", "returned", "overwritten"],
)
@pytest.mark.parametrize("is_prepared", [False, True])
def test_only_zeros_around_an_image_that_nothing_else_needs_are_folded(function, pads, is_prepared, rng):
    x, weight = on_device(normal(rng, 2, 8, 5, 6), LAST), rk.asarray(normal(rng, 16, 8, 2, 2))
    options = {"stride": 2, "padding": (1, 0)}
    layer = dnn.prepare_conv(weight, **options) if is_prepared else lambda x: dnn.conv2d(x, weight, **options)
    traced = rk.jit(lambda x: function(x, layer))
    expected = function(x, lambda x: F.conv2d(exact(x.numpy()), exact(weight.numpy()), **options))[0]
    assert_close(traced(x)[0], expected)
    assert count("pad", traced, x) == pads


def test_max_pooling_finds_indices_only_if_they_are_used(rng):
    x = normal(rng, 1, 8, 6, 7)
    image, expected = on_device(x, LAST), F.max_pool2d(exact(x), 2, return_indices=True)
    values, both = (
        rk.jit(lambda x: dnn.max_pool2d_with_indices(x, 2)[0]),
        rk.jit(lambda x: dnn.max_pool2d_with_indices(x, 2)),
    )
    assert_close(values(image), expected[0])
    np.testing.assert_array_equal(both(image).indices.numpy(), expected[1])
    assert (count("indices", values, image), count("indices", both, image)) == (0, 1)
