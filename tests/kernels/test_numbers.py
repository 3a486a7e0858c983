"""Numbers from the host: the precision that they keep, and the types that they must fit."""

import math
import operator

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import fft, prim
from ruda.core import DTypeError, KernelError, bfloat16, complex64, complex128, float16, float32, float64, result_type
from ruda.kernels import asarray
from tests.support.arrays import assert_same
from tests.support.single_precision import supported

pytestmark = pytest.mark.host

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.float64
def test_pythons_float_and_complex_name_double_precision():
    assert_same(asarray([2**24 + 1]).astype(float), np.array([2**24 + 1], float))
    assert_same(rk.zeros(3, dtype=complex), np.zeros(3, complex))
    assert_same(asarray([0.1], float), [0.1])
    assert_same(rk.full(2, [0.1, 0.2], float), [0.1, 0.2])
    assert prim.sum([1, 2], dtype=float).dtype == float64


@pytest.mark.float64
def test_numpys_scalars_keep_their_type_where_no_tensor_decides():
    tenth = np.float64(0.1)
    for scalar in (tenth, np.complex128(0.1j), np.float16(2), np.uint64(2**63 + 1)):
        assert_same(rk.full(2, scalar), np.full(2, scalar))
        assert result_type(scalar, True) == scalar.dtype
    assert_same(rk.arange(0, 1, tenth), np.arange(0, 1, tenth))
    assert_same(fft.fftfreq(4, d=tenth), np.fft.fftfreq(4, d=tenth))
    assert_same(fft.rfftfreq(4, d=tenth), np.fft.rfftfreq(4, d=tenth))
    assert_same(prim.sqrt(np.float64(2)), np.sqrt(2))
    assert_same(prim.add(tenth, 0.2), tenth + 0.2)
    assert_same(prim.where(asarray([True, False]), tenth, 0.2), [0.1, 0.2])
    assert_same(prim.complex(tenth, 0.2), complex128.type(0.1 + 0.2j))
    assert fft.fftfreq(4, 0.1).dtype == rk.arange(0, 1, 0.1).dtype == prim.sqrt(2.0).dtype == float32


@pytest.mark.float64
def test_integers_and_scalars_reach_a_double_output_unrounded():
    whole = np.array([2**24 + 1, 1, 0])
    assert_same(prim.divide(whole, 3, out=rk.empty(3, float64)), whole / 3)
    assert_same(prim.where(whole, 0.1, 0.2, out=rk.empty(3, float64)), [0.1, 0.1, 0.2])
    assert_same(prim.elementwise(lambda i, step: i * step)(whole, 0.1, out=rk.empty(3, float64)), whole * 0.1)


@pytest.mark.float64
def test_a_list_of_pythons_floats_is_exact_beside_doubles():
    x, floats = np.array([-1.0, 2]), [0.1, 1e60]
    assert_same(asarray(x) * floats, x * floats)
    assert_same(prim.where([False, False], x, floats), floats)
    assert_same(prim.prelu(x, [0.1]), [-0.1, 2])
    assert_same(prim.concatenate([x, floats]), [*x, *floats])
    assert (asarray(x, float32) * [0.1, 0.2]).dtype == float32


def bytes_():
    return asarray([1, 200], np.uint8)


def halves():
    return asarray([1, 2], float16)


@pytest.mark.parametrize(
    ("action", "dtype"),
    [
        (lambda: asarray([1e60]), "float32"),
        (lambda: asarray([np.inf, np.nan, -1e60]), "float32"),
        (lambda: asarray(1e60j), "complex64"),
        (lambda: asarray([7e4], float16), "float16"),
        (lambda: asarray([1e39], bfloat16), "bfloat16"),
        (lambda: asarray([[1], [300]], np.uint8), "uint8"),
        (lambda: asarray(-1, np.uint64), "uint64"),
        (lambda: asarray([np.nan], np.int32), "int32"),
        (lambda: asarray([2.0**63], np.int64), "int64"),
        (lambda: asarray([2**63, -1]), "int64"),
        (lambda: asarray([2**70]), "int64"),
        (lambda: prim.sum([1e60]), "float32"),
        (lambda: rk.full(2, 1e60), "float32"),
        (lambda: rk.full(2, [1, 300], np.uint8), "uint8"),
        (lambda: rk.full_like(halves(), -1e9), "float16"),
        (lambda: rk.arange(300, dtype=np.uint8), "uint8"),
        (lambda: rk.arange(2**63 - 1, 2**63 + 1), "int64"),
        (lambda: rk.arange(0, 1e60, 1e59), "float32"),
        (lambda: fft.fftfreq(4, 1e-60), "float32"),
        (lambda: halves().__setitem__(0, 1e9), "float16"),
        (lambda: bytes_().__setitem__(..., [1, -1]), "uint8"),
        (lambda: bytes_() + 300, "uint8"),
        (lambda: np.int64(300) - bytes_(), "uint8"),
        (lambda: bytes_() * -1, "uint8"),
        (lambda: bytes_() // 256, "uint8"),
        (lambda: operator.iadd(bytes_(), 300), "uint8"),
        (lambda: asarray([1e-30]) * 1e60, "float32"),
        (lambda: asarray([1j]) + 1e60j, "complex64"),
        (lambda: prim.maximum(bytes_(), 300), "uint8"),
        (lambda: prim.maximum(halves(), 1e9), "float16"),
        (lambda: prim.where([True, False], halves(), -1e9), "float16"),
        (lambda: prim.where([True, False], bytes_(), -1), "uint8"),
        (lambda: prim.clip(bytes_(), 300, 400), "uint8"),
        (lambda: prim.clip(halves(), max=-1e9), "float16"),
        (lambda: prim.leaky_relu([1.0], 1e60), "float32"),
        (lambda: prim.elementwise(lambda x, n: x + n)(bytes_(), 300), "uint8"),
    ],
)
def test_a_number_that_does_not_fit_is_refused(action, dtype):
    with pytest.raises(DTypeError, match=f"does not fit {dtype}") as caught:
        action()
    assert isinstance(caught.value, OverflowError)


def test_a_constant_that_does_not_fit_is_refused():
    with pytest.raises(KernelError, match="does not fit float32"):
        prim.elementwise(lambda x: x * 1e60)([1.0])
    for result in prim.elementwise(lambda x: (x < 1e60, prim.greater(x, -1e60)))([1.0]):
        assert result.item()


def test_a_complex_number_does_not_lose_a_part():
    for action in (lambda: asarray([1j], float32), lambda: rk.zeros(1).__setitem__(..., np.array([1j]))):
        with pytest.raises(DTypeError, match="imaginary part"):
            action()


def test_numbers_at_the_ends_of_a_range_fit():
    for numbers, dtype in (
        ([2**64 - 1, 1], np.uint64),
        ([2**53 + 1, 0.5], np.int64),
        ([-128.5, 127.5], np.int8),
        ([65519.0, -np.inf, np.nan, 1e-60], float16),
        ([3.4028235e38 + 1j * np.inf], complex64),
        ([2**70], supported(float64)),
    ):
        assert_same(asarray(numbers, dtype), np.array(numbers, dtype))
    assert_same(rk.arange(256, dtype=np.uint8), np.arange(256, dtype=np.uint8))
    assert_same(asarray(np.array([300]), np.uint8), np.uint8([44]))
    assert_same(halves() * 1e5 / 1e5, np.float16([np.inf, np.inf]))
    assert_same(prim.clip(halves(), -1e9, 1.5), np.float16([1, 1.5]))
    assert_same(prim.clip([1, 2], -(2**70), 2**70), [1, 2])
    assert_same(prim.elementwise(lambda x: prim.clip(x, -5, 300))(bytes_()), np.uint8([1, 200]))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "uint64"])
def test_a_comparison_with_a_number_out_of_range_is_true_to_it(dtype):
    limits = np.iinfo(dtype)
    host = np.array([limits.min, 44, limits.max], dtype)
    for op in COMPARISONS:
        for number in (limits.min - 1, limits.max + 1, 300, 2**70, -(10**400)):
            assert_same(op(asarray(host), number), [op(element, number) for element in host.tolist()])


def test_a_comparison_with_a_wide_operand_does_not_narrow_it():
    assert_same(bytes_() < asarray(300), [True, True])
    assert_same(np.int64(300) > bytes_(), [True, True])
    assert_same(asarray([3e38, math.nan]) < 1e60, [True, False])
    assert_same(halves() > -1e9, [True, True])


@pytest.mark.float64
def test_a_double_is_rounded_to_float16_once():
    ties = np.array([1 + 2**-11, 1 + 3 * 2**-11, 65520, 2**-25, 3 * 2**-25])
    x = np.concatenate([ties * (1 - 2**-40), ties, ties * (1 + 2**-40), [0, 1e-300, 1e300, np.inf, np.nan]])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        assert_same(asarray(x).astype(float16), x.astype(float16))


def test_an_inverse_square_may_be_denormal():
    x = np.float32([1e20, -3e21, 3])
    np.testing.assert_allclose((asarray(x) ** -2).numpy(), x.astype(float64) ** -2, rtol=2e-7, atol=2e-45)
