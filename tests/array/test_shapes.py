"""Manipulation, joining, padding, indexing, searching and differences, against NumPy's.

A case is an expression in `xp` and the operands below. They have few shapes and types, so that they share kernels.
"""

import numpy as np
import pytest

import ruda.array as xp
from ruda.core import RudaError
from ruda.kernels import jit
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host

_rng = np.random.default_rng(0)
OPERANDS = {
    "m": _rng.normal(size=(3, 4)),
    "t": _rng.normal(size=(2, 3, 4)),
    "v": _rng.normal(size=4),
    "rising": np.array([-1.0, -0.25, 0.5, 2.0]),
    "odd": np.array([np.nan, -np.inf, 0.5, 2.0, 3.0, -1.0, 0.1]),
    "i": np.array([2, 0, 3, 2]),
    "mask": np.array([True, False, True, True]),
}


def function_of(expression):
    return eval(f"lambda xp, {', '.join(OPERANDS)}: ({expression})")


def cases(*expressions):
    return lambda test: pytest.mark.float64(pytest.mark.parametrize("expression", expressions)(test))


def on_device():
    return [xp.asarray(x) for x in OPERANDS.values()]


@cases(
    "xp.transpose(t)",
    "xp.permute_dims(t, (1, -1, 0))",
    "xp.matrix_transpose(t)",
    "xp.moveaxis(t, (0, 1), (-1, 0))",
    "xp.rollaxis(t, 0, 3)",
    "xp.reshape(t, (-1, 6))",
    "xp.reshape(m.T, (2, -1), order='F')",
    "xp.reshape(m.T, (6, 2), order='A')",
    "xp.ravel(m.T, 'K')",
    "xp.expand_dims(m, (0, -1))",
    "xp.squeeze(t[:1, :, None], 0)",
    "xp.squeeze(t[:1, :, None])",
    "xp.atleast_2d(v)",
    "xp.atleast_3d(v)",
    "xp.atleast_3d(m)",
    "xp.broadcast_to(v, (1, 4))",
    "xp.flip(v)",
    "xp.fliplr(m)",
    "xp.rot90(m)",
    "xp.rot90(m, -2)",
    "xp.rot90(m, 1, (1, 0))",
    "xp.unstack(m, axis=-1)[1]",
    "xp.array_split(v, 3)[1]",
    "xp.split(v, [1, -1, 9])[1]",
    "xp.hsplit(m, 2)[1]",
    "xp.vsplit(t, 2)[1]",
    "xp.diagonal(m, 1)",
    "xp.diagonal(t, 1, 2, 1)",
    "xp.diag(m, -1)",
    "xp.lib.stride_tricks.sliding_window_view(v, 2)",
    "xp.lib.stride_tricks.sliding_window_view(m, (2, 2), (1, 1))",
)
def test_a_view_has_numpys_shape_and_strides_in_the_same_memory(expression):
    def described(library, operands, origin, step):
        view = function_of(expression)(library, *operands)
        (base,) = [x for x in operands if library.may_share_memory(x, view)]
        strides = [stride // step for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
        return base.shape, view.shape, strides, (origin(view) - origin(base)) // step

    expected = described(np, list(OPERANDS.values()), lambda x: x.ctypes.data, 8)
    assert described(xp, on_device(), lambda x: x.layout.offset, 1) == expected


@cases(
    "xp.reshape(m, -1, copy=True)",
    "xp.ravel(v[::2])",
    "xp.tile(v, 1)",
    "xp.repeat(v, 1)",
    "xp.concatenate([v])",
    "xp.block(v)",
    "xp.resize(v, 4)",
    "xp.pad(v, 0)",
    "xp.meshgrid(v)[0]",
)
def test_what_numpy_copies_is_a_copy(expression):
    operands = on_device()
    result = function_of(expression)(xp, *operands)
    assert not any(xp.may_share_memory(result, x) for x in operands)
    assert_agrees(result, function_of(expression)(np, *OPERANDS.values()))


@cases(
    "xp.concat([v, i, [1, 2]]), xp.concatenate((m, 1), None), xp.append(m, v), xp.concatenate([v[:0], v])",
    "xp.stack([v, v], -1), xp.hstack([v, 1.5]), xp.vstack([m, v]), xp.dstack([v, v]), xp.column_stack([v, v])",
    "xp.block([[m], [v]]), xp.block([v, 1.0]), xp.r_[v, 0, 1:3, 0:1:3j], xp.c_[v, v], xp.r_['0,2', v, v]",
    "xp.tile(v, (2, 1)), xp.repeat(m, 2, 0), xp.resize(v, (2, 5)), xp.tile(v, 0), xp.roll(v, -5)",
    "xp.repeat(v, [1, 0, 2, 1]), xp.repeat(v, i), xp.repeat(v[:0], []), xp.roll(v, i[2])",
    "xp.pad(m, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4.5))), xp.pad(v, (1, 2), constant_values=v[0])",
    "[xp.pad(v, (9, 6), mode) for mode in ('edge', 'reflect', 'symmetric', 'wrap')]",
    "[xp.pad(v, (9, 6), mode, reflect_type='odd') for mode in ('reflect', 'symmetric')]",
    "xp.pad(v, (3, 2), 'maximum', stat_length=(2, 3)), xp.pad(v, 4, 'linear_ramp', end_values=(1, 2))",
    "xp.take(v, i), xp.take(v, [-5, 6], mode='wrap'), xp.take(v, [-5, 6], mode='clip'), xp.take(v, [])",
    "xp.take_along_axis(v, i, 0), xp.choose(i, [v, 1, rising, -v]), xp.choose(i, [v, rising], mode='wrap')",
    "xp.nonzero(mask), xp.argwhere(mask), xp.argwhere(mask[0]), xp.extract(mask, v), xp.ix_(mask, [1])",
    "xp.put(v, [0, -1, 1], [7, 8]), xp.putmask(rising, mask, [1, 2]), xp.fill_diagonal(m, [1, 2]) or v",
    "xp.put_along_axis(v, i[:2], 5, 0), xp.place(rising, mask, [1, 2]), xp.fill_diagonal(t[:, :2, :2], 0) or v",
    "xp.delete(v, [0, -1]), xp.delete(v, slice(1, None, 2)), xp.delete(v, i), xp.trim_zeros(i[1:])",
    "xp.insert(v, 1, [5, 6]), xp.insert(v, [3, -4, 3, 4], rising), xp.insert(m, 1, 7, 0), xp.insert(v, [], 1)",
    "xp.unravel_index(i, (2, 2), 'F'), xp.ravel_multi_index((i, i), (4, 2), ('raise', 'clip'))",
    "xp.tril(m), xp.triu(m, -1), xp.diag(v, -1), xp.triu_indices(3, 1, 4), xp.diag_indices(2)",
    "xp.meshgrid(v, rising[:3]), xp.meshgrid(v, v, sparse=True, indexing='ij'), xp.vander(v, 3), xp.hanning(5)",
    "xp.searchsorted(rising, odd, 'right'), xp.searchsorted(rising, 1), xp.digitize(odd, [2, 0.5, 0])",
    "xp.interp(odd, rising, v), xp.interp(odd, rising, v, -7, 7), xp.interp(odd[2:], [0.5], [3])",
    "xp.diff(v, 2, prepend=0), xp.diff(mask), xp.ediff1d(v, to_begin=[1, 2]), xp.trapezoid(v, rising)",
    "xp.gradient(v), xp.gradient(v, 0.3, edge_order=2), xp.gradient(v, rising, edge_order=2)",
    "xp.gradient(odd[::-1], np.arange(7.0)), xp.gradient(odd[1:5], rising)",
    "xp.unwrap(v * 9), xp.apply_along_axis(lambda line: xp.stack([line, -line]), 1, m)",
)
def test_it_gives_what_numpy_gives(expression):
    def results(*arguments):
        return [result for result in function_of(expression)(*arguments) if result is not None]

    assert_like_numpy(results, *OPERANDS.values())


@cases(
    "xp.reshape(m.T, -1, copy=False)",
    "xp.reshape(m, -1, order='K')",
    "xp.squeeze(m, 0)",
    "xp.expand_dims(v, 2)",
    "xp.moveaxis(t, (0, 0), (1, 2))",
    "xp.broadcast_to(v, (-1, 4))",
    "xp.broadcast_shapes(2, (3,))",
    "xp.split(v, 3)",
    "xp.concatenate([])",
    "xp.concatenate([v, v], dtype=int)",
    "xp.stack([v, m])",
    "xp.block([[v], v])",
    "xp.repeat(v, [1, -1, 1, 1])",
    "xp.repeat(v, [1, 1])",
    "xp.pad(v, -1)",
    "xp.pad(v, 1.5)",
    "xp.pad(v, 1, 'edge', constant_values=1)",
    "xp.pad(v[:0], 1, 'mean')",
    "xp.take(v, [4]).tolist()",
    "xp.insert(v, 5, 1)",
    "xp.delete(v, 4)",
    "xp.digitize(v, [0, 2, 1])",
    "xp.interp(v, rising, odd)",
    "xp.gradient(v[:1])",
    "xp.diff(v, -1)",
    "xp.lib.stride_tricks.sliding_window_view(v, 5)",
    "xp.broadcast_to(v, (2, 4)).__setitem__(..., 0)",
    "xp.broadcast_to(v, (2, 4)).__setitem__((0, 0), 0)",
    "xp.lib.stride_tricks.sliding_window_view(v, 2).__iadd__(1)",
)
def test_bad_input_raises_numpys_class_of_error(expression):
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        function_of(expression)(np, *OPERANDS.values())
    with pytest.raises(RudaError) as raised:
        function_of(expression)(xp, *on_device())
    assert all(isinstance(raised.value, c) for c in (ValueError, TypeError, IndexError) if issubclass(expected.type, c))


@cases("xp.unravel_index(i - 1, (2, 2))[0]", "xp.ravel_multi_index((i, i), (4, 3))", "xp.choose(i - 1, [v] * 4)")
def test_an_index_that_is_negative_or_too_large_raises_at_the_next_read(expression):
    with pytest.raises(IndexError, match="not in range"):
        function_of(expression)(xp, *on_device()).numpy()


def test_jit_records_them_in_the_devices_default_type():
    def program(xp, x):
        return xp.interp(xp.gradient(xp.delete(x, 1)), [-1, 0, 1], [2, 0, 3]) * xp.hamming(3)

    recorded = jit(lambda x: program(xp, x))
    for values in ([0.5, 2.0, 0.25, -0.5], [1.0, 0.0, 3.0, 2.5]):
        x = xp.asarray(values)
        assert_agrees(recorded(x), program(np, np.array(values)).astype(x.dtype))
