import numpy as np
import pytest

import ruda.array as xp
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import jit
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host


def real(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def complex_(*shape):
    return real(*shape, 2).view(complex)[..., 0]


@pytest.mark.parametrize(
    ("name", "a", "b"),
    [
        ("matmul", (2, 3, 4), (4, 5)),
        ("matmul", (3, 0), (0, 5)),
        ("dot", (3, 4), (2, 4, 5)),
        ("dot", (4,), (4,)),
        ("dot", (), (3, 4)),
        ("inner", (2, 3, 4), (5, 4)),
        ("outer", (2, 3), (4,)),
        ("kron", (2, 3), (4,)),
        ("tensordot", (3, 2, 2), (2, 2, 5)),
        ("vecdot", (3, 4), (3, 4)),
    ],
    ids=str,
)
def test_products(name, a, b):
    assert_like_numpy(lambda m, a, b: getattr(m, name)(a, b), real(*a), real(*b) + 1)


def test_the_first_factor_is_conjugated_where_numpy_does_it():
    a, b = complex_(3, 4), complex_(3, 4)[::-1]
    assert_like_numpy(lambda m, a, b: [m.vdot(a, b), m.dot(a[0], b[0]), m.vecdot(a, b)], a, b)
    assert_agrees(xp.vecmat(a[:, 0], b), a[:, 0].conj() @ b)
    assert_agrees(xp.matvec(a, b[0]), a @ b[0])


def test_tensordot_takes_pairs_of_axes():
    assert_like_numpy(
        lambda m, a, b: [m.tensordot(a, b, ([2, 0], [0, -1])), m.tensordot(a, b, (0, 2)), m.tensordot(a, b, 0)],
        real(2, 3, 4),
        real(4, 5, 2),
    )


def test_factors_are_promoted_as_in_numpy():
    integers, singles = np.arange(12, dtype=np.int32).reshape(3, 4), real(4, 5).astype(np.float32)
    assert_like_numpy(lambda m, a, b: [m.matmul(a, b), m.dot(b, 0.1), m.matmul(a.tolist(), b)], integers, singles)


def test_out_may_be_a_factor():
    assert_like_numpy(lambda m, a: m.matmul(a, a, out=a), real(4, 4))


def test_cross_products_and_traces():
    a, b = real(3, 4), real(4, 3)
    assert_like_numpy(lambda m, a, b: [m.cross(a, b, 0, 1, 0), m.cross(b, b), m.trace(a, 1)], a, b)
    flat = np.pad(b[:, :2], [(0, 0), (0, 1)])
    assert_agrees(xp.cross(b[:, :2], a.T), np.cross(flat, a.T))
    assert_agrees(xp.cross(b[:, :2], a.T[:, :2]), np.cross(flat, a.T)[:, 2])


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("ij, jk -> ki", [(3, 4), (4, 5)]),
        ("bA,Ac", [(3, 4), (4, 5)]),
        ("aB", [(3, 4)]),
        ("ii", [(4, 4)]),
        ("iji->ji", [(4, 3, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (3, 4, 5)]),
        ("i...j,j->i...", [(3, 2, 4), (4,)]),
        ("ij,ij->i", [(3, 4), (3, 1)]),
        ("ij,ij->", [(3, 4), (3, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        (",ij", [(), (3, 4)]),
        ("ij,jk->ik", [(3, 0), (0, 5)]),
        ("ij,jk->ik", [(3, 1), (0, 5)]),
        ("bij,bjk,bk->bi", [(2, 3, 4), (2, 4, 5), (2, 5)]),
        ("ab,bc,cd,de,ea", [(3, 4), (4, 5), (5, 3), (3, 4), (4, 3)]),
    ],
    ids=str,
)
def test_einsum(subscripts, shapes):
    assert_like_numpy(lambda m, *operands: m.einsum(subscripts, *operands), *(real(*shape) for shape in shapes))


def test_einsum_takes_sublists_a_path_a_type_and_out():
    a, b, c = real(3, 4), real(4, 5), real(5, 3)
    assert_like_numpy(lambda m, a, b: [m.einsum(a, [30, 1], b, [1, 2]), m.einsum(a, [..., 0], [0, ...])], a, b)
    for path in ([(0, 2), (0, 1)], [(0, 1, 2)]):
        assert_agrees(xp.einsum("ij,jk,kl", a, b, c, optimize=["einsum_path", *path]), a @ b @ c)
    assert xp.einsum_path("ij,jk,kl", *map(xp.asarray, (a, b, c)))[0] == np.einsum_path("ij,jk,kl", a, b, c)[0]
    assert_like_numpy(lambda m, a, b: m.einsum("ij,jk", a, b, dtype=float), a.astype(np.float32), b.astype(np.float32))
    assert_like_numpy(lambda m, a, b, out: m.einsum("ij,jk", a, b, out=out), a, b, real(3, 5))
    assert_like_numpy(lambda m, a: [m.einsum("ij->i", a), m.einsum("ij->i", a > 100)], np.full((3, 4), 100, np.int8))


def test_einsum_of_one_operand_without_a_sum_is_a_view():
    a = xp.asarray(np.zeros((4, 4)))
    xp.einsum("ii->i", a)[...] = 7
    assert_agrees(a, 7 * np.eye(4))


def test_einsum_multiplies_in_an_order_that_keeps_the_intermediates_small():
    column = xp.ones((2**20, 1))
    assert_agrees(xp.einsum("ia,ja,jb->ib", column, column, column), np.full((2**20, 1), 2.0**20))


def test_products_can_be_recorded():
    def step(m, a, b):
        return m.einsum("ij,jk->ik", a, b) * 2, m.dot(a[0].real, a[1].real) + 1, m.convolve(a[0].real, b[0].real)

    a, b = complex_(3, 4), complex_(4, 5)
    assert_agrees(jit(lambda a, b: step(xp, a, b))(xp.asarray(a), xp.asarray(b)), step(np, a, b))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(("n", "k"), [(20, 4), (20, 5), (4, 20), (5, 21), (20, 20)])
def test_convolve_and_correlate(mode, n, k):
    assert_like_numpy(lambda m, a, v: [m.convolve(a, v, mode), m.correlate(a, v, mode)], real(n), real(k + 1)[1:])


def test_convolution_is_exact_for_integers_conjugates_and_keeps_an_infinity_to_its_own_sums():
    assert_like_numpy(lambda m, a, v: m.convolve(a, v), np.arange(20) + 2**60, [3, 5, -7, 1])
    assert_like_numpy(lambda m, a, v: m.correlate(a, v, "full"), complex_(20), complex_(4))
    assert_like_numpy(lambda m, a, v: m.convolve(a, v), real(20), [1, np.inf, 2, 3])


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda a: xp.dot(a, a), ShapeError, "3 columns"),
        (lambda a: xp.inner(a, a[:, :2]), ShapeError, "inner: axes"),
        (lambda a: xp.vecdot(a, a[:, :1]), ShapeError, "vecdot: x1 has 3 elements"),
        (lambda a: xp.tensordot(a, a, ([0, 0], [0, 0])), ShapeError, "named once"),
        (lambda a: xp.cross(a[:, :1], a), ShapeError, "2 or 3 elements"),
        (lambda a: xp.matmul(a, a[0], dtype=int), DTypeError, "cannot compute in int64"),
        (lambda a: xp.einsum("ij,jk", a), OptionError, "2 terms, but there are 1 operands"),
        (lambda a: xp.einsum("i1", a), OptionError, "must be letters"),
        (lambda a: xp.einsum("ijk...", a), ShapeError, "does not suit operand 0"),
        (lambda a: xp.einsum("ij,jk", a, a), ShapeError, "label 'j' has size 2 in operand 1"),
        (lambda a: xp.einsum("ii", a[:1]), ShapeError, "label 'i'"),
        (lambda a: xp.einsum("ij->ii", a), OptionError, "must come once"),
        (lambda a: xp.einsum("...j->j", a), OptionError, "needs an ellipsis"),
        (lambda a: xp.einsum("ij", a, dtype=xp.float32), DTypeError, "casting='safe'"),
        (lambda a: xp.convolve(a[0], []), ShapeError, "not empty"),
        (lambda a: xp.convolve(a[0], a[1], "circular"), OptionError, "mode must be"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(xp.asarray(real(2, 3)))
