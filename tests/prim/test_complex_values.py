"""Complex functions at zeros, infinities, NaNs and the ends of the range."""

import itertools

import numpy as np
import pytest

from ruda import prim
from ruda.core import complex64, complex128

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

UNARY = "exp log log2 log10 sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh sign abs angle"
# NumPy computes these by plain formulas, which lose digits or overflow at the ends of the range.
PLAIN = "exp2 expm1 log1p reciprocal square"
ORDINARY = [0, 0.5, 1, 2, 3, 5, np.inf]


def grid(sizes, dtype):
    parts = [*sizes, *(-float(size) for size in sizes), np.nan]
    return np.array(list(itertools.product(parts, parts)), np.finfo(dtype).dtype).view(dtype).ravel()


def extreme(dtype):
    limits = np.finfo(dtype)
    overflow = np.log(limits.max)
    small = [limits.smallest_subnormal, limits.tiny, np.sqrt(limits.tiny) / 1e3, 1e-4]
    return grid(
        [*ORDINARY, *small, 30, overflow + 0.2, 1.5 * overflow, 1e9, np.sqrt(limits.max) * 1e3, limits.max], dtype
    )


def assert_parts_agree(name, got, expected, floor=0.0):
    limits = np.finfo(got.dtype)
    for found, wanted in ((got.real, expected.real), (got.imag, expected.imag)):
        near = abs(found - wanted) <= 20 * limits.eps * np.fmax(abs(wanted), floor) + 4 * limits.smallest_subnormal
        right = (found == wanted) | (np.isnan(found) & np.isnan(wanted)) | (near & np.isfinite(wanted))
        assert right.all(), f"{name}: {got[~right][0]} is not {expected[~right][0]}"


def finite_size(z):
    return np.maximum(*(np.where(np.isfinite(part), abs(part), 0) for part in (z.real, z.imag)))


@pytest.mark.parametrize("dtype", [complex64, complex128], ids=str)
def test_functions_agree_with_numpy_at_special_values(dtype):
    names = f"{UNARY} {PLAIN}".split()
    together = prim.elementwise(lambda z: tuple(getattr(prim, name)(z) for name in names))
    for z, chosen in ((extreme(dtype), UNARY), (grid(ORDINARY, dtype), PLAIN)):
        for name, result in zip(names, together(z), strict=True):
            if name in chosen.split():
                got, expected = result.numpy(), getattr(np, name)(z)
                if name == "sign":
                    expected = np.sign(z.astype(np.clongdouble)).astype(dtype)
                assert_parts_agree(name, got, expected, finite_size(expected) * (name in PLAIN.split()))
                zeros = (expected.imag == 0) & ~np.isnan(expected) & ~np.isnan(z) & (name != "reciprocal")
                assert (np.signbit(got.imag) == np.signbit(expected.imag))[zeros].all(), name


def test_operators_agree_with_numpy_at_special_values():
    a, b = (z.ravel() for z in np.meshgrid(*[grid(ORDINARY, complex64)] * 2))
    for name in ("multiply", "divide", "power"):
        expected = getattr(np, name)(a.astype(complex128), b.astype(complex128)).astype(complex64)
        assert_parts_agree(name, getattr(prim, name)(a, b).numpy(), expected, 10 * finite_size(expected))


def test_quotients_and_powers_do_not_overflow_on_the_way():
    z = grid([4e-45, 1e-30, 1, 1e20, 3e38], complex64)
    a, b = (each.ravel() for each in np.meshgrid(*[z[np.isfinite(z)]] * 2))
    for name, second in (("divide", b), ("power", np.resize(complex64.type([-1, -2, -5, 0.5]), len(a)))):
        expected = getattr(np, name)(a.astype(complex128), second.astype(complex128)).astype(complex64)
        fits = np.isfinite(expected) & (finite_size(expected) < 1e38)
        got = getattr(prim, name)(a, second).numpy()
        assert_parts_agree(name, got[fits], expected[fits], 10 * finite_size(expected)[fits])
