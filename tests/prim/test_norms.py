import numpy as np
import pytest

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import asarray


@pytest.mark.parametrize(("order", "dtype"), [(2, np.float32), (3, np.float32), (2, np.complex64)])
def test_norms_of_huge_and_tiny_numbers(order, dtype, rng):
    x = (rng.standard_normal((3, 40)) * np.c_[[1e30, 1, 1e-30]] * (0.6 + 0.8j if dtype == np.complex64 else 1)).astype(
        dtype
    )
    found = prim.vector_norm(asarray(x), 1, ord=order)
    np.testing.assert_allclose(found.numpy(), np.linalg.norm(x.astype(complex), order, 1), rtol=1e-5)


def test_sums_of_exponentials_that_overflow(rng):
    x = (rng.standard_normal((3, 70)) + np.c_[[200, 5, -200]]).astype(np.float32)
    expected = np.logaddexp.accumulate(x.astype(np.float64), 1)
    np.testing.assert_allclose(prim.logcumsumexp(asarray(x), 1).numpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(prim.logsumexp(asarray(x), 1).numpy(), expected[:, -1], rtol=1e-6)


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.vector_norm([1.0], ord="fro"), OptionError, "vector_norm: ord must be a real number"),
        (lambda: prim.vector_norm([1.0], dtype=int), DTypeError, "vector_norm: dtype must be a float"),
        (lambda: prim.vector_norm([], ord=-1), ShapeError, "vector_norm: .* no element to choose"),
        (lambda: prim.logsumexp([1j], dtype=float), DTypeError, "logsumexp: .* would lose the imaginary part"),
        (lambda: prim.logcumsumexp([1]), DTypeError, "logcumsumexp: needs float operands"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
