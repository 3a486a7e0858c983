import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ruda.kernels as rk
from ruda.core import DTypeError, ShapeError, bfloat16
from ruda.kernels import asarray
from tests.support.arrays import (
    FLOATS,
    assert_close,
    assert_same,
    floats,
    is_channels_last,
    layouts,
    normal,
    on_device,
    seeds,
)
from tests.support.single_precision import supported

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


def every_pair(values, dtype):
    return (grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
@pytest.mark.parametrize("op", ARITHMETIC + BITWISE + COMPARISONS[:1])
def test_integer_operators_are_numpys_at_the_extremes(op, dtype):
    limits = np.iinfo(dtype)
    a, b = every_pair([v for v in (limits.min, -7, -1, 0, 1, 3, 64, limits.max) if v >= limits.min], dtype)
    with np.errstate(all="ignore"):
        assert_same(op(asarray(a), asarray(b)), op(a, b))


@pytest.mark.parametrize("op", [*ARITHMETIC, operator.truediv, *COMPARISONS])
def test_float_operators_are_numpys_at_the_extremes(op):
    a, b = every_pair([-np.inf, -7.5, -1, -0.0, 0, 0.1, 1, 3, np.inf, np.nan], np.float32)
    with np.errstate(all="ignore"):
        assert_same(op(asarray(a), asarray(b)), op(a, b))


def test_powers_and_unary_operators_are_pytorchs(rng):
    a, b = every_pair([-3, -2, -1, 0, 1, 2, 5], np.int32)
    assert_same(asarray(a) ** asarray(b), (torch.from_numpy(a) ** torch.from_numpy(b)).numpy())
    x = normal(rng, 35)
    assert_close(abs(asarray(x)) ** 1.5 + asarray(x) ** 2, np.abs(x.astype(float)) ** 1.5 + x.astype(float) ** 2)
    for op, host in ((operator.neg, x), (abs, a), (operator.invert, a), (operator.invert, a > 0)):
        assert_same(op(asarray(host)), op(host))


def test_bools_add_as_or_and_multiply_as_and():
    a, b = every_pair([False, True], bool)
    assert_same(asarray(a) + asarray(b), a | b)
    assert_same(asarray(a) * asarray(b), a & b)
    assert_same(asarray(a) + 1, a + 1)


@settings(max_examples=2 * settings().max_examples)
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=19, max_dims=3), layouts, layouts, seeds)
def test_operands_broadcast_in_any_layout(shapes, first, second, rng):
    a, b = (normal(rng, *shape) for shape in shapes.input_shapes)
    assert_same(on_device(a, first) - on_device(b, second), a - b)


@given(floats, st.sampled_from([*FLOATS, np.dtype("int16"), np.dtype(bool)]).map(supported), seeds)
def test_mixed_types_promote_as_in_pytorch_and_round_once(first, second, rng):
    a, b = normal(rng, 41, dtype=first), (9 * normal(rng, 41)).astype(second)
    dtype = np.dtype(str(torch.promote_types(*(getattr(torch, d.name) for d in (first, second)))).split(".")[1])
    assert_same(asarray(a) * asarray(b), (a.astype(float) * b.astype(float)).astype(dtype))


def test_scalars_are_weak():
    assert (rk.ones(2, bfloat16) * np.float64(2)).dtype == bfloat16
    assert_same(np.float64(3) / asarray([2]), np.array([1.5], np.float32))
    assert_same(rk.full(1, 0.001, np.float16) * 100000.0, np.array([np.float16(0.001).item() * 1e5], np.float16))
    assert_same(asarray([0.0], wide := supported(np.dtype(float))) + 0.1, np.array([0.1], wide))
    assert_same(asarray([1], np.uint8) - 2, np.array([255], np.uint8))
    assert_same(asarray([200], np.uint8) < 300, [True])
    assert_same(asarray([0.1], np.float16) == 0.1, [True])
    assert_same(asarray([1e30]) * 1e30, np.array([np.inf], np.float32))


def test_host_arrays_join_on_either_side():
    x, tensor = np.array([4, 6], np.float32), asarray([1.0, 2])
    for result in (x - tensor, [4.0, 6] - tensor, -(tensor - x)):
        assert_same(result, np.array([3, 4], np.float32))
    assert_same(x > tensor, [True, True])


def test_results_keep_the_order_of_axes():
    image = on_device(np.ones((2, 3, 4, 5), np.float32), "channels_last")
    assert all(map(is_channels_last, (image + 1, -image, rk.ones((3, 1, 1)) * image, image > 0)))


def test_in_place_operators_write_through_views_and_survive_overlap():
    host = np.arange(1600, dtype=np.float32).reshape(40, 40)
    tensor = asarray(host)
    for x, transposed in ((host, host.T), (tensor, tensor.permute(1, 0))):
        x += transposed
        x[1:] -= x[:-1]
        x *= x[3]
        x[::2, 5] /= 4
    assert_same(tensor, host)


def test_scalar_values_and_offsets_cause_no_compile(runtime):
    x = rk.arange(200.0)
    (x[:150] * 2.0).numpy()
    before = len(runtime._handles)
    for start in range(1, 9):
        assert_same(
            x[start : 150 + 2 * start] * (start / 4), np.arange(start, 150 + 2 * start, dtype="f") * (start / 4)
        )
    assert len(runtime._handles) == before


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda t: t + rk.ones(2), ShapeError, r"add: shapes \(2, 3\) and \(2,\) do not broadcast"),
        (lambda t: t & t, DTypeError, "bitwise_and: needs bool or integer operands, got float32"),
        (lambda t: -(t > 0), DTypeError, "negative: needs integer, float or complex operands, got bool"),
        (lambda t: t.astype(int).__iadd__(0.5), DTypeError, "float32, which cannot be stored in int64"),
        (lambda t: t[0].__iadd__(t), ShapeError, "does not fit the output"),
        (lambda t: t[0].expand(2, 3).__imul__(2), ShapeError, "overlaps itself"),
        (lambda t: t.astype(int) + 2**70, DTypeError, "does not fit int64"),
        (lambda t: t + None, TypeError, "unsupported operand"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(rk.zeros((2, 3)))
