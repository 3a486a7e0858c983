"""`Array` itself: its subscripts, its scalars and its methods."""

import copy
import math
import pickle

import numpy as np
import pytest

import ruda.array as xp
from ruda import kernels
from ruda.core import RudaError
from ruda.kernels import Tensor, jit
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host

MATRIX = np.array([[3.0, -1, 4, -1.5], [5, 9, -2, 6], [-5.5, 3.5, 8, 7]])
VECTOR, COUNTS = MATRIX[1], np.array([2, 0, 1, 2])

KEYS = {
    "slices": lambda xp, a: (slice(1, -1), slice(2, None)),
    "element": lambda xp, a: (1, np.int64(-1)),
    "mask": lambda xp, a: a > 0,
    "mask of columns": lambda xp, a: (..., a[0] > 0),
    "mask in a row": lambda xp, a: (1, None, a[0] > 0),
    "the host's mask": lambda xp, a: [True, False, True],
    "list": lambda xp, a: [2, -3],
    "empty list": lambda xp, a: [],
    "two arrays": lambda xp, a: (xp.asarray([2, 0]), np.array([1, 3])),
    "list of scalars": lambda xp, a: [xp.asarray([2, 0])[0], 1],
    "scalar": lambda xp, a: xp.asarray([2, 0])[0],
    "scalars": lambda xp, a: tuple(xp.asarray([2, 0])),
    "0-d array": lambda xp, a: xp.asarray(1),
    "scalar as a bound": lambda xp, a: slice(xp.asarray([2, 0])[0]),
    "bool": lambda xp, a: True,
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_subscripts_read_and_write_as_numpys_do(key):
    def program(xp, a):
        at = key(xp, a)
        before = xp.array(a[at])
        a[at] *= 2
        doubled = a.copy()
        a[at] = 7
        return before, doubled

    assert_like_numpy(program, MATRIX)


def test_an_empty_mask_fits_any_axis():
    assert_like_numpy(lambda xp, a: a[xp.zeros((0, 4), bool)], MATRIX)


@pytest.mark.parametrize("key", [3, (0, 0, 0), 1.0, "x", [0.5], [True, False], [5], (..., ...), slice(0.0, 1)], ids=str)
def test_a_bad_key_is_an_index_error(key):
    a = xp.asarray(MATRIX)
    with pytest.raises(IndexError):
        a[key].numpy()
    with pytest.raises(IndexError):  # noqa: PT012
        a[key] = 0
        a.numpy()


def test_assignment_casts_as_numpy_does():
    def program(xp, counts, singles, a):
        counts[0], counts[1:3] = -2.7, a[0, 2:] * 1.5
        counts[3] /= 4
        singles[0], singles[1:3] = 1e300, [a[0, 0], 0.1]
        return counts

    assert_like_numpy(program, COUNTS, VECTOR.astype(np.float32), MATRIX)
    small = xp.zeros(2, xp.uint8)
    with pytest.raises(OverflowError):
        small[0] = 256
    with pytest.warns(np.exceptions.ComplexWarning):
        (real := xp.zeros(2))[:] = xp.asarray([1 + 2j, 3j])
    assert real.tolist() == [1, 0]


def swap(xp, a, counts):
    a[0], a[1] = a[1], a[0]
    return a[0]


def update_elements(xp, a, counts):
    s = a[0]
    s += 1
    for v in a:
        v += 1
    a[1] += s
    a[counts[0]] += v
    return s, v


def update_totals(xp, a, counts):
    total, mean = a.sum(), counts.sum()
    old, wrapped = total, xp.asarray(total)
    total += 1
    wrapped += 2
    mean /= 2
    return old, total, wrapped, mean


def update_0d_arrays(xp, a, counts):
    made = [xp.zeros(()), xp.asarray(1.0), a[..., 0], xp.asarray(2.0).copy(), xp.ones_like(a[0]), xp.array(a[1])]
    elements = [x[()] for x in made]
    for x in made:
        x += 1
    return made, elements


def update_rows(xp, a, counts):
    rows = a.reshape(2, 2)
    rows[counts[2]] += 1
    row = rows[counts[1]]
    row *= 2
    a[1:-1] += a[:2]
    a[a > 12] = -1
    rows[:, rows[0] < 0] = 0.5
    return xp.array([a[0], 1.0]), xp.asarray([a, a[::-1]])


@pytest.mark.parametrize("program", [swap, update_elements, update_totals, update_0d_arrays, update_rows])
def test_scalars_are_values_and_0d_arrays_are_memory(program):
    assert_like_numpy(program, VECTOR, COUNTS)
    jitted = jit(lambda *operands: program(xp, *operands))
    for _ in range(2):
        assert_like_numpy(lambda m, *x: jitted(*x) if m is xp else program(np, *x), VECTOR, COUNTS)
    assert "not replayed" not in jitted.explain(xp.asarray(VECTOR), xp.asarray(COUNTS))


def test_a_row_at_a_scalar_is_a_view_and_under_jit_refuses_a_write_that_would_be_lost():
    def program(xp, a, counts):
        a[counts[0]][1] = 0
        return a

    assert_like_numpy(program, MATRIX, COUNTS)
    with pytest.raises(RudaError, match=r"write a\[i, j\]"):
        jit(lambda *x: program(xp, *x))(xp.asarray(MATRIX), xp.asarray(COUNTS))


def test_jit_tells_a_0d_array_from_a_scalar():
    clock, state, scalar = xp.zeros(()), xp.asarray(1.0), xp.asarray(VECTOR)[0]

    @jit
    def step(t):
        captured = clock
        captured += 1
        t += 1
        return t, xp.zeros(())

    for _ in range(2):
        assert step(state)[0] is state
        later, fresh = step(scalar)
        assert (float(later), xp.isscalar(later), xp.isscalar(fresh)) == (6, True, False)
    assert (float(clock), float(state), float(scalar)) == (4, 3, 5)


def test_scalars_serve_as_pythons_numbers():
    a, counts = xp.asarray(MATRIX), xp.asarray(COUNTS)
    assert all(map(xp.isscalar, [a[0] @ a[1], xp.vecdot(a[0], a[1])]))
    assert set(counts) == {0, 1, 2}
    assert ("abc"[counts[0]], list(range(counts[0])), xp.zeros(counts[0]).shape) == ("c", [0, 1], (2,))
    assert (round(a[0, 3]), math.floor(a[0, 3]), math.trunc(a[0, 3]), f"{a[0, 3]:.2f}") == (-2, -2, -1, "-1.50")
    assert (a.item(5), a.item(-1), a.item(2, 1), a.T.item(1), a.item((0, 2))) == (9, 7, 3.5, 5, 4)
    assert ([7] * counts[0], counts[0] * "-") == ([7, 7], "--")
    assert (9 in a, 10 in a) == (True, False)
    with pytest.raises(TypeError, match="unhashable"):
        hash(xp.asarray(1))


@pytest.mark.parametrize(
    "program",
    [
        lambda a: (a.T, a.mT, a.transpose(1, 0), a.transpose(), a.reshape(2, -1, order="F"), a.T.flatten(), a.ravel()),
        lambda a: (a[:1].squeeze(), a.diagonal(1), a.real, a.imag, a.astype(int), a.T.copy().view(np.int32)),
        lambda a: (a.view(complex), a.view(np.int64), a[1:, 2:].view(complex)),
        lambda a: (a.sum(), a.clip(min=0), a.take([1, 0], 0), a.compress([True, False, True], 0)),
        lambda a: (a @ a.T, MATRIX @ a.T, *divmod(a, 2.0)),
        lambda a: (a.flat[5], a.T.flat[1:7:2], a.flat[[0, 11]], list(a[:2, :2].flat)),
    ],
)
def test_methods_agree_with_numpys(program):
    assert_like_numpy(lambda xp, a: program(a), MATRIX)


def test_methods_that_write():
    def program(xp, a, b, c):
        a.flat[::5] += 1
        a.T.flat[:3] = [7, 8]
        a.flatten().fill(0)
        b[0].fill(2)
        b.sort()
        c.flat = [1, 2, 3]
        return a

    assert_like_numpy(program, MATRIX, MATRIX, MATRIX)


def test_attributes_and_text_are_numpys():
    for host in (MATRIX, MATRIX.T.astype(np.float32), np.array(2), np.zeros((0, 3)), np.arange(2000)):
        a = xp.asarray(host)
        assert (repr(a), str(a)) == (repr(host).replace("array", "Array"), str(host))
        assert (a.itemsize, a.nbytes, a.tolist(), a.tobytes()) == (
            host.itemsize,
            host.nbytes,
            host.tolist(),
            host.tobytes(),
        )
        assert (a.flags.c_contiguous, a.flags["F"]) == (host.flags.c_contiguous, host.flags["F"])
    assert isinstance(a, xp.ndarray)
    assert a.to_device(a.device) is a
    assert a.__array_namespace__(api_version="2023.12") is xp
    with pytest.raises(ValueError, match="must be one of"):
        a.__array_namespace__(api_version="2020.10")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_is_an_array_of_its_own(duplicate):
    a = xp.asarray(MATRIX).T
    twin = duplicate(a)
    assert_agrees(twin, MATRIX.T)
    assert twin.strides == a.strides
    assert not xp.shares_memory(a, twin)
    assert (xp.isscalar(duplicate(a[0, 0])), xp.isscalar(duplicate(a[0, 0, ...]))) == (True, False)
    assert type(duplicate(kernels.asarray(MATRIX))) is Tensor
