import numpy as np
import pytest
import torch

from ruda import dnn
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16, float32
from ruda.dnn._triangular import plan
from tests.support.arrays import TOLERANCE, exact


def system(n, k, dtype=float32, upper=False, left=True, unitriangular=False):
    """Two matrices, with NaN wherever they must not be read; a right-hand side for both; and the solutions."""
    rng = np.random.default_rng(n)
    a = (rng.standard_normal((2, n, n)) / n**0.5 / 2 + np.diag(rng.choice([-2, 1.5], n))).astype(dtype)
    b = rng.standard_normal((n, k) if left else (k, n)).astype(dtype)
    expected = torch.linalg.solve_triangular(exact(a), exact(b), upper=upper, left=left, unitriangular=unitriangular)
    is_read = np.tri(n, k=-unitriangular, dtype=bool)
    return np.where(is_read.T if upper else is_read, a, np.nan).astype(dtype), b, expected.numpy()


def assert_solves(n, k, dtype=float32, upper=False, **options):
    a, b, expected = system(n, k, dtype, upper, **options)
    got = dnn.solve_triangular(a, b, upper=upper, **options)
    assert (got.shape, got.dtype) == (expected.shape, dtype)
    assert np.linalg.norm(got.numpy().astype(float) - expected) <= TOLERANCE[dtype] * np.linalg.norm(expected)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("unitriangular", [False, True])
def test_every_option_reads_only_its_triangle(upper, left, unitriangular):
    assert_solves(27, 35, upper=upper, left=left, unitriangular=unitriangular)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 2), (32, 1)])
def test_few_columns(n, k):
    assert_solves(n, k)


@pytest.mark.large
@pytest.mark.parametrize("upper", [False, True])
def test_large_systems_go_in_blocks(upper):
    assert_solves(151, 35, upper=upper)


@pytest.mark.large
def test_halves_are_rounded_once_and_go_in_slices(monkeypatch):
    monkeypatch.setattr(plan, "scratch_allowance", lambda x: 8 * 100 * 35)
    a, b, expected = system(100, 70, bfloat16)
    got = dnn.solve_triangular(a, b, upper=False).numpy().astype(float)
    np.testing.assert_allclose(got, expected, rtol=2**-8, atol=1e-5)


def test_a_nan_reaches_only_the_later_rows_of_its_column():
    a, b, _ = system(27, 35)
    b[13, 5] = np.nan
    spoiled = np.zeros((2, 27, 35), bool)
    spoiled[:, 13:, 5] = True
    np.testing.assert_array_equal(np.isnan(dnn.solve_triangular(a, b, upper=False).numpy()), spoiled)


@pytest.mark.host
def test_bad_input_is_named():
    a = np.eye(3, dtype=float32)
    with pytest.raises(ShapeError, match=r"b \[\.\.\., K, N\], but their shapes are \(3, 3\) and \(3, 2\)"):
        dnn.solve_triangular(a, a[:, :2], upper=True, left=False)
    with pytest.raises(DTypeError, match="b is bfloat16"):
        dnn.solve_triangular(a, a.astype(bfloat16), upper=True)
    with pytest.raises(OptionError, match="upper must be True or False"):
        dnn.solve_triangular(a, a, upper="L")
