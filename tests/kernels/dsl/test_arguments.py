"""What a kernel makes of Python's floats, and of tensors that are not contiguous."""

import math

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import DTypeError, OptionError, ShapeError, float32, float64
from ruda.kernels import asarray
from ruda.kernels.dsl import Value, bitcast, device, global_id, group_reduce, kernel, sqrt, vector, where
from tests.support.arrays import assert_same


@device
def weight(x):
    if x > 1:
        return 0.1
    return 0.2


@kernel
def mixtures(a: Value, x, out, n: Value):
    value, chosen, total = x[0], 0.7, 0.1
    if value > 1:
        chosen = a
    for i in range(n):
        total += i * 0.1
    out[0], out[1], out[2], out[3] = a * value, sqrt(a) * value, a, where(value > 1, 0.1, 0.2) * value
    out[4], out[5], out[6], out[7] = weight(value), chosen, total, 0.1 if value > 1 else 0.3
    out[8], out[9], out[10], out[11] = 1 / n, a > 0, vector([0.1, a])[0], group_reduce(a, lambda p, q: p + q)


def mixed(a, x, n):
    return [a * x, math.sqrt(a) * x, a, 0.1 * x, 0.1, a, 0.1 + 0.1 + 0.2, 0.1, 1 / n, 1, 0.1, a]


@pytest.mark.parametrize("a", [0.3, 4e-67, 1e300])
@pytest.mark.float64
def test_python_floats_are_exact_beside_doubles(a):
    out = rk.empty(12, float64)
    mixtures.launch(a, asarray([3.0], float64), out, 3, grid=1, group=1)
    np.testing.assert_allclose(out.numpy(), mixed(a, 3.0, 3), rtol=1e-15)


@pytest.mark.host
@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_a_float32_kernel_has_no_doubles(target):
    assert "double" not in mixtures.source(0.3, rk.ones(1), rk.empty(12), 3, target=target, group=1)


@kernel
def each_precision(a: Value, single, double, bits):
    total = 0.0
    for i in range(2):
        total += a * single[i]
    double[0], double[1], bits[0] = a * single[0], a * double[1], bitcast(a, "int32")
    assert (total.dtype, (a + single[0]).dtype, prim.multiply(a, single[0]).dtype) == (float32,) * 3


@pytest.mark.float64
def test_a_python_float_takes_the_precision_of_what_it_meets():
    single, double, bits = asarray([3.0, 1.0]), asarray([0, 3], float64), rk.empty(1, np.int32)
    each_precision.launch(0.1, single, double, bits, grid=1, group=1)
    assert_same(double, [float32.type(0.1) * float32.type(3), 0.1 * 3])
    assert_same(bits, np.float32([0.1]).view(np.int32))
    with pytest.raises(DTypeError, match=r"each_precision: a: 1e\+60 does not fit float32"):
        each_precision.launch(1e60, single, double, bits, grid=1, group=1)


@kernel
def phase(rate: Value, x):
    x[0] = x[0].astype(float64) * rate % 1


@pytest.mark.host
@pytest.mark.float64
def test_a_python_float_is_exact_beside_a_double_that_the_kernel_makes():
    x = asarray([12345678.0])
    phase.launch(0.1, x, grid=1, group=1)
    assert_same(x, np.float32([12345678 * 0.1 % 1]))


@pytest.mark.host
def test_a_number_that_does_not_fit_a_kernel_is_refused():
    for a, n, message in ((1e60, 3, "a: .* does not fit float32"), (1.0, 2**63, "n: .* does not fit int64")):
        with pytest.raises(DTypeError, match=f"mixtures: {message}"):
            mixtures.launch(a, rk.ones(1), rk.empty(12), n, grid=1, group=1)


def formula(x, i, library=prim):
    choice = library.where(x > 0, 0.1, 0.2)
    return choice, x * choice, x + i / 3, x * library.sqrt(i), library.power(3 + x, choice), x + (i * 0.1j).imag


@pytest.mark.host
@pytest.mark.float64
def test_a_formulas_floats_are_exact_beside_doubles():
    x, i = np.array([-1.0, 2]), np.array([2, 2**24 + 1])
    for result, expected in zip(prim.elementwise(formula)(x, i), formula(x, i, np), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-15)
    assert {result.dtype for result in prim.elementwise(formula)(x.astype(float32), i)} == {float32}
    assert_same(dnn.linear(np.ones((1, 1)), x[:, None], activation=lambda v: where(v > 0, 0.1, 0.2)), [[0.2, 0.1]])


def gather(x, out, stride: Value):
    out[global_id()] = x[0][global_id() * stride]


@pytest.mark.host
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.swapaxes(0, 1),
        lambda t: t[:, :2],
        lambda t: t[0, ::2],
        lambda t: t[::-1],
        lambda t: t[0].expand(2, 4),
        lambda t: (t * 1j).imag,
    ],
)
def test_a_view_is_refused_as_a_plain_pointer(view):
    x = rk.zeros((3, 4))
    with pytest.raises(ShapeError, match=r'gather: x_0 is not contiguous.*\.contiguous\(\).*strided=\["x"\]'):
        kernel(gather).launch([view(x)], x, 1, grid=1, group=1)
    with pytest.raises(ShapeError, match="gather: out is not contiguous"):
        kernel(strided=["x"])(gather).launch([x], view(x), 1, grid=1, group=1)


@pytest.mark.host
def test_a_kernel_takes_contiguous_slices_and_the_views_that_it_declares():
    x, out = rk.arange(12.0).reshape(3, 4), rk.empty(3)
    kernel(gather).launch([x[1:2, 1:]], out, 1, grid=3, group=1)
    assert out.numpy().tolist() == [5, 6, 7]
    kernel(strided=["x"])(gather).launch([x[::-1, 1]], out, -4, grid=3, group=1)
    assert out.numpy().tolist() == [9, 5, 1]
    for strided in (["y"], True):
        with pytest.raises(OptionError, match="gather: strided takes names of its parameters"):
            kernel(strided=strided)(gather)
