"""Each way in which the map skeleton walks its operands."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import prim
from ruda.core import bfloat16, complex64, float16, float32
from ruda.kernels.skeletons import streams
from tests.support.arrays import assert_close, assert_same, normal, on_device
from tests.support.runtimes import twin


@pytest.mark.parametrize(
    ("shape", "dtype"), [((67, 35), float32), pytest.param((3, 261, 131), bfloat16, marks=pytest.mark.large)], ids=str
)
def test_transposed_operands_are_tiled(shape, dtype, rng):
    a, b = normal(rng, *shape, dtype=dtype), normal(rng, *shape, dtype=dtype)
    tensor = on_device(a)
    tensor -= on_device(b.swapaxes(-1, -2)).swapaxes(-1, -2)
    assert_same(tensor, a - b)


@pytest.mark.parametrize("shape", [(700, 3), (31, 44), pytest.param((90, 511), marks=pytest.mark.large)])
def test_short_rows_broadcast(shape, rng):
    a, row, column = rng.integers(-9, 9, shape).astype(float32), np.arange(shape[1]), np.arange(shape[0])[:, None]
    combine = prim.elementwise(lambda a, row, column, sliced: (a * row + column) * sliced)
    result = combine(a, row.astype(float32), column.astype(float32), on_device(a, "sliced"))
    assert_same(result, ((a * row + column) * a).astype(float32))


@pytest.mark.host
@pytest.mark.parametrize("width", [5, 7, 37])
def test_short_rows_of_a_large_broadcast_and_in_place(width, rng):
    points, centres = normal(rng, 1103, 1, width), normal(rng, 1, 13, width)
    differences = prim.subtract(points, centres)
    assert_same(differences, points - centres)
    differences -= on_device(centres)
    assert_same(differences, points - centres - centres)


@pytest.mark.host
@pytest.mark.parametrize("dtype", [float32, float16, complex64], ids=str)
def test_streaming_stores_at_any_alignment(dtype, runtime, rng, monkeypatch):
    monkeypatch.setattr(streams, "_STREAMING_BYTES", 0)
    a, b = normal(rng, 40, 1031, dtype=dtype), normal(rng, 1031, dtype=dtype)
    with rk.use(twin(runtime)):
        for offset in (0, 3):
            out = rk.zeros(a.size + 7, dtype)
            prim.add(a, b, out=out[offset : offset + a.size].reshape(a.shape))
            assert_same(out, np.pad((a + b).ravel(), (offset, 7 - offset)))


@pytest.mark.host
def test_a_fold_streams_what_it_writes_beside(runtime, rng, monkeypatch):
    monkeypatch.setattr(streams, "_STREAMING_BYTES", 0)
    x, grad, alpha = normal(rng, 3, 4, 1031), normal(rng, 3, 4, 1031), normal(rng, 4)
    with rk.use(twin(runtime)):
        gradients = prim.prelu_backward(x, alpha, grad)
    assert_same(gradients.x, np.where(x < 0, grad * alpha[:, None], grad))
    assert_close(gradients.alpha, (np.minimum(x, 0) * grad.astype(float)).sum((0, 2)))
