import numpy as np
import pytest

import ruda.array as xp
from ruda.core import OptionError, RudaError, ShapeError
from ruda.kernels import jit
from tests.support.numpy_twin import assert_agrees, assert_like_numpy

pytestmark = pytest.mark.host

SQUARE = np.random.default_rng(0).standard_normal((2, 4, 4))
POSITIVE = SQUARE @ SQUARE.mT + np.eye(4)
TALL = SQUARE.reshape(8, 4)


@pytest.mark.parametrize(
    "name",
    ["cholesky", "cond", "det", "eigh", "eigvalsh", "inv", "matrix_rank", "pinv", "qr", "slogdet", "svd", "svdvals"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int64])
def test_factorisations(name, dtype):
    a = (POSITIVE * 10).astype(dtype)
    got, expected = getattr(xp.linalg, name)(xp.asarray(a)), getattr(np.linalg, name)(a)
    assert_agrees(got, expected)
    assert getattr(got, "_fields", None) == getattr(expected, "_fields", None)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, a: m.linalg.solve(a[:4], a[4]),
        lambda m, a: m.linalg.lstsq(a[:, :3], a[:, 3]),
        lambda m, a: [m.linalg.qr(a, "complete"), m.linalg.qr(a, "r"), m.linalg.svd(a, False), m.linalg.svd(a, 1, 0)],
        lambda m, a: [m.linalg.pinv(a, rtol=m.asarray(0.6)), m.linalg.matrix_rank(a, rtol=m.asarray(0.6))],
        lambda m, a: [
            m.linalg.tensorinv(a[:4].reshape(4, 2, 2), 1),
            m.linalg.tensorsolve(a[:4].reshape(4, 2, 2), a[4]),
        ],
        lambda m, a: [m.polyfit(a[:, 0], a[:, 1], 2, cov=True), m.polyval(a[0], a[1]), m.roots(a[0])],
        lambda m, a: [m.linalg.matrix_power(a.reshape(2, 4, 4), n) for n in (0, 1, 6, -3)],
        lambda m, a: [m.linalg.multi_dot([a[0], a[:4], a[4:], a[:4, :3]]), m.linalg.multi_dot([a, a[:4], a[0]])],
        lambda m, a: [m.linalg.diagonal(a.reshape(2, 4, 4), offset=1), m.linalg.trace(a.reshape(2, 4, 4))],
        lambda m, a: [m.linalg.outer(a[0], a[1]), m.linalg.cross(a[:3], a[3:6], axis=0)],
    ],
)
def test_solvers_and_products(function):
    assert_like_numpy(function, TALL)


def test_eigenvalues_are_complex_even_if_they_are_all_real():
    values, vectors = np.linalg.eig(POSITIVE)
    assert_agrees(xp.linalg.eig(POSITIVE), [values.astype(complex), vectors.astype(complex)])
    assert_agrees(xp.linalg.eigvals(POSITIVE), np.linalg.eigvals(POSITIVE).astype(complex))


@pytest.mark.parametrize("order", [None, 1, -1, 2, -2, np.inf, -np.inf, "fro", "nuc"])
def test_norms_of_matrices(order):
    assert_like_numpy(lambda m, a: [m.linalg.norm(a, order, (2, 1), True), m.linalg.matrix_norm(a, ord=order)], SQUARE)


def test_norms_of_vectors():
    assert_like_numpy(lambda m, a: [m.linalg.norm(a, order, -1) for order in (None, 0, 1, 2.5, np.inf)], SQUARE)
    assert_like_numpy(lambda m, a: [m.linalg.norm(a), m.linalg.vector_norm(a, axis=())], np.arange(32).reshape(2, 4, 4))
    assert_agrees(xp.linalg.norm(np.zeros((3, 0)), np.inf, 1), np.zeros(3))


def test_jit_records_a_norm_and_says_why_it_cannot_record_a_factorisation():
    a = xp.asarray(SQUARE)
    assert_agrees(jit(lambda a: xp.linalg.norm(a, axis=-1))(a), np.linalg.norm(SQUARE, axis=-1))
    with pytest.raises(RudaError, match=r"cannot call inv, .* in the host's LAPACK"):
        jit(xp.linalg.inv)(a)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda a: xp.linalg.inv(np.zeros((2, 2))), xp.linalg.LinAlgError, "Singular"),
        (lambda a: xp.linalg.matrix_power(a, 2), np.linalg.LinAlgError, "square"),
        (lambda a: xp.linalg.norm(a, 3), OptionError, "for matrices"),
        (lambda a: xp.linalg.norm(a[0], "fro"), OptionError, "ord must be a real number"),
        (lambda a: xp.linalg.norm(a[None], 1), ShapeError, "one axis or two"),
        (lambda a: xp.linalg.cross(a[:, :2], a[:, :2]), ShapeError, "3 elements"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action(xp.asarray(TALL))
