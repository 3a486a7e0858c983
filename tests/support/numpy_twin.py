"""Runs the same code on NumPy and on `ruda.array`, and compares what it gives."""

import numpy as np

import ruda.array as xp
from tests.support.arrays import on_device

TOLERANCE = {2: 1e-3, 4: 1e-5, 8: 1e-12}


def assert_agrees(got, expected):
    """An `Array` of NumPy's shape and type. Floats agree to their type's tolerance, of the largest finite one."""
    if isinstance(expected, tuple | list):
        assert len(got) == len(expected)
        for part, wanted in zip(got, expected, strict=True):
            assert_agrees(part, wanted)
        return
    expected = np.asarray(expected)
    assert type(got) is xp.Array
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        tolerance = TOLERANCE[expected.real.dtype.itemsize]
        largest = float(abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(got.numpy(), expected, rtol=0, atol=tolerance * largest)
    else:
        np.testing.assert_array_equal(got.numpy(), expected)


def assert_like_numpy(function, *operands, layout="contiguous"):
    """`function(xp, *arrays)` gives what `function(np, *operands)` gives, and leaves the operands as that does."""
    hosts = [np.array(x) for x in operands]
    given = [xp.asarray(on_device(x, layout)) for x in hosts]
    with np.errstate(all="ignore"):
        expected = function(np, *hosts)
    assert_agrees(function(xp, *given), expected)
    assert_agrees(given, hosts)
