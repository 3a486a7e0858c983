import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import DTypeError, KernelError, OptionError, ShapeError, bfloat16, float16, float32, float64
from ruda.kernels import dsl
from tests.support.arrays import assert_close, assert_same, exact, layouts, normal, on_device, seeds

ROW, COLUMN = "contiguous", "reversed_axes"
sizes = st.integers(1, 40)


def check(rng, a_shape, b_shape, a_layout=ROW, b_layout=ROW, dtype=float32):
    a, b = normal(rng, *a_shape, dtype=dtype), normal(rng, *b_shape, dtype=dtype)
    assert_close(dnn.matmul(on_device(a, a_layout), on_device(b, b_layout)), exact(a) @ exact(b), dtype)


@given(sizes, sizes, sizes, layouts, layouts, seeds)
def test_any_sizes_and_layouts(m, k, n, a_layout, b_layout, rng):
    check(rng, (m, k), (k, n), a_layout, b_layout)


@given(arrays.mutually_broadcastable_shapes(signature="(m?,k),(k,n?)->(m?,n?)", max_side=5, max_dims=3), seeds)
def test_batches_broadcast_and_vectors_drop_their_axis(shapes, rng):
    check(rng, *shapes.input_shapes)


@pytest.mark.large
@pytest.mark.parametrize(
    ("m", "k", "n", "a_layout", "b_layout", "dtype"),
    [
        (256, 128, 256, ROW, ROW, float32),
        (301, 1531, 263, ROW, COLUMN, float32),
        (1100, 700, 64, COLUMN, ROW, float32),
        (40, 900, 1100, COLUMN, COLUMN, float32),
        (1000, 64, 32, ROW, ROW, float32),
        (136, 800, 144, ROW, ROW, float16),
        (136, 800, 144, COLUMN, COLUMN, bfloat16),
        (131, 700, 96, ROW, COLUMN, float64),
    ],
    ids=str,
)
def test_products_of_many_blocks(m, k, n, a_layout, b_layout, dtype, rng):
    check(rng, (m, k), (k, n), a_layout, b_layout, dtype)


@pytest.mark.large
@pytest.mark.parametrize(("m", "n", "dtype"), [(1, 4203, float32), (3, 1203, float16), (515, 2, float64)], ids=str)
@pytest.mark.parametrize("layout", [ROW, COLUMN])
def test_thin_products(m, n, dtype, layout, rng):
    check(rng, (m, 2109), (2109, n), layout, layout, dtype)


@pytest.mark.large
@pytest.mark.parametrize(("m", "k", "n"), [(5, 130, 203), (23, 1300, 301)])
def test_a_few_rows_times_a_layers_weights(m, k, n, rng):
    check(rng, (m, k), (k, n), ROW, COLUMN)


@pytest.mark.large
@pytest.mark.parametrize(("m", "n", "layout"), [(1, 1, ROW), (1, 16, ROW), (8, 8, COLUMN)])
def test_a_very_long_sum_stays_accurate(m, n, layout, rng):
    check(rng, (m, 2**20), (2**20, n), ROW, layout)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [
        ((37, 50), (50, 70), np.int64),
        ((32, 64), (64, 80), np.int8),
        ((64,), (64, 80), np.uint16),
        ((100,), (100,), np.int16),
        ((70, 2, 3), (70, 3, 2), np.int32),
    ],
    ids=str,
)
def test_integers_are_exact_and_wrap_around(a_shape, b_shape, dtype, rng):
    a, b = (rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) for shape in (a_shape, b_shape))
    assert_same(dnn.matmul(a, b), a @ b)


@pytest.mark.parametrize(("a_shape", "b_shape"), [((9, 256), (256, 10)), ((70, 2, 256), (70, 256, 2))], ids=str)
def test_bools_give_whether_any_pair_is_true_however_many_are(a_shape, b_shape, rng):
    a, b = (rng.random(shape) < 0.05 for shape in (a_shape, b_shape))
    a[..., 0, :] = b[..., 0] = True
    np.testing.assert_array_equal(dnn.matmul(a, b).numpy().view(np.uint8), (a @ b).astype(np.uint8))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout"),
    [
        pytest.param((2, 37, 9), (9, 11), ROW, id="b is expanded"),
        pytest.param((9, 11), (11, 37), COLUMN, id="a is expanded"),
        pytest.param((9, 37), (37, 11), ROW, id="the parts are multiplied apart"),
        pytest.param((9, 37), (37, 11), COLUMN, id="apart, by columns"),
        pytest.param((37,), (37,), ROW, id="dot"),
    ],
)
def test_complex_products(a_shape, b_shape, layout, rng):
    a, b = (normal(rng, *shape) + 1j * normal(rng, *shape) for shape in (a_shape, b_shape))
    got, expected = dnn.matmul(on_device(a, layout), on_device(b, layout)), a.astype(complex) @ b
    assert_close(got.real, expected.real)
    assert_close(got.imag, expected.imag)


@pytest.mark.parametrize(("a_shape", "b_shape"), [((70, 3, 3), (70, 3, 3)), ((400, 11), (11,)), ((1400,), (1400, 3))])
def test_tiny_and_narrow_products(a_shape, b_shape, rng):
    check(rng, a_shape, b_shape)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (3, 0, 4), (3, 4, 0), (9, 0, 70)])
def test_empty_operands(m, k, n):
    assert_same(dnn.matmul(rk.ones((m, k)), rk.ones((k, n))), np.zeros((m, n), float32))
    assert_same(dnn.linear(rk.ones((m, k)), rk.ones((n, k)), rk.ones(n)), np.ones((m, n), float32))


def test_zero_strides_and_nan_in_one_row(rng):
    a, b = normal(rng, 9, 20), normal(rng, 1, 18)
    a[4, 7] = np.nan
    result = dnn.matmul(a, rk.asarray(b).expand(20, 18)).numpy()
    np.testing.assert_allclose(result, a.sum(1, keepdims=True, dtype=float64) * b, rtol=1e-4, atol=1e-5)


def test_half_operands_are_summed_in_float32():
    a, b = rk.full((5, 3000), 30, float16), rk.ones((3000, 5), float16)
    assert_same(dnn.matmul(a, b, out_dtype=float32), np.full((5, 5), 90000, float32))


@pytest.mark.parametrize(
    ("activation", "reference", "dtype"),
    [
        (None, lambda y: y, float32),
        ("relu", F.relu, float16),
        ("gelu", F.gelu, float32),
        ("gelu_tanh", lambda y: F.gelu(y, approximate="tanh"), bfloat16),
        ("silu", F.silu, float64),
        ("sigmoid", torch.sigmoid, float32),
        ("tanh", torch.tanh, float32),
        (lambda y: dsl.where(y > 0, y, 0.1 * y), lambda y: F.leaky_relu(y, 0.1), float32),
    ],
)
def test_linear_fuses_its_bias_and_activation(activation, reference, dtype, rng):
    x, weight = normal(rng, 2, 7, 12, dtype=dtype), normal(rng, 68, 12, dtype=dtype)
    bias = normal(rng, 68, dtype=float64 if dtype == float64 else float32)
    result = dnn.linear(rk.asarray(x).swapaxes(0, 1), weight, bias, activation=activation)
    assert_close(result, reference(F.linear(exact(x).swapaxes(0, 1), exact(weight), exact(bias))), dtype)


def test_a_formula_is_known_by_what_it_computes(runtime):
    x, results = rk.ones((1, 1)), []
    for scale in (2, 3, 2, 3):
        before = len(runtime._programs)
        results.append(dnn.linear(x, x, activation=lambda y: y * scale).item())  # noqa: B023
    assert results == [2, 3, 2, 3]
    assert len(runtime._programs) == before


@pytest.mark.large
def test_a_hundred_sizes_cause_few_compiles(runtime):
    weight, before = rk.ones((96, 64)), len(runtime._handles)
    for m in range(1, 101):
        assert_same(dnn.matmul(rk.asarray(np.ones((m, 96), float32)), weight), np.full((m, 64), 96, float32))
    assert len(runtime._handles) - before <= 6


@pytest.mark.host
@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda t: dnn.matmul(t, t), ShapeError, r"matmul: a has 3 columns \(shape \(2, 3\)\) but b has 2 rows"),
        (lambda t: dnn.matmul(t, 2.0), ShapeError, "at least one axis"),
        (lambda t: dnn.matmul(t[:, :1, None], t[0, :, None, None]), ShapeError, "matmul, in the batch axes"),
        (lambda t: dnn.matmul(t, np.ones(3)), DTypeError, "matmul: b is float64 but a is float32"),
        (lambda t: dnn.matmul([1], [1], out_dtype=float), DTypeError, "matmul: out_dtype must be None or int64"),
        (lambda t: dnn.matmul(t, None), DTypeError, "matmul: b must be an array"),
        (lambda t: dnn.matmul(t, t[0], out_dtype=int), DTypeError, "out_dtype"),
        (lambda t: dnn.matmul(t, t[0], precision="fast"), OptionError, "precision"),
        (lambda t: dnn.linear(t, t[:, :2]), ShapeError, "linear: weight expects 2 input features"),
        (lambda t: dnn.linear(t, t, t[0]), ShapeError, r"linear: bias must have shape \(2,\)"),
        (lambda t: dnn.linear(t, t, activation="swish"), OptionError, 'linear: activation must be "relu", '),
        (lambda t: dnn.gemm(t[:, :2], t, t[:, 0]), ShapeError, "^gemm: "),
        (lambda t: dnn.linear(t, t, activation=lambda y: y if y > 0 else 0), KernelError, r"test_matmul.py:\d+.*where"),
    ],
)
def test_bad_input_is_named_before_any_launch(action, error, message, runtime):
    tensor, launches = rk.asarray(np.ones((2, 3), float32)), runtime.stats().launches
    with pytest.raises(error, match=message):
        action(tensor)
    assert runtime.stats().launches == launches


@pytest.mark.parametrize(
    ("x", "weight"), [((2, 5, 19), (7, 19)), ((19,), (7, 19)), ((0, 19), (7, 19)), ((5, 19), (19,))]
)
def test_the_gradients_of_linear_are_pytorchs(x, weight, rng):
    operands = normal(rng, *x), normal(rng, *weight), normal(rng, *weight[:-1])
    leaves, grad = [exact(each).requires_grad_() for each in operands], normal(rng, *x[:-1], *weight[:-1])
    expected = torch.autograd.grad(torch.inner(*leaves[:2]) + leaves[2], leaves, exact(grad))
    for got, wanted in zip(dnn.linear_backward(*operands[:2], grad), expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("m", "k", "n", "layout"), [(1, 4, 1, ROW), (9, 4, 9, ROW), (1, 64, 32, ROW), (1, 64, 32, COLUMN)]
)
def test_products_that_are_denormal_count(m, k, n, layout):
    a, b = np.full((m, k), 1e-20, float32), np.full((k, n), 1e-20, float32)
    np.testing.assert_allclose(dnn.matmul(a, on_device(b, layout)).numpy(), k * 1e-40, rtol=1e-4)


@pytest.mark.host
def test_linear_backward_gives_what_is_needed_in_the_type_asked_for():
    x, weight, grad = (np.ones(shape, np.float16) for shape in ((3, 2), (4, 2), (3, 4)))
    found = dnn.linear_backward(x, weight, grad, needs=(False, True, False), out_dtype=float32)
    assert (found.x, found.bias) == (None, None)
    assert_close(found.weight, np.full((4, 2), 3))
    with pytest.raises(ShapeError, match=r"linear_backward: grad must have shape \(3, 4\)"):
        dnn.linear_backward(x, weight, x)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 5, 64), pytest.param(256, 256, 256, marks=pytest.mark.large, id="tensor cores")]
)
def test_gemm_scales_the_sums_before_it_rounds_them(m, n, k):
    random = np.random.default_rng(0)
    host = [random.integers(30, 50, shape).astype(np.float16) for shape in [(m, k), (k, n), (m, n)]]
    got = dnn.gemm(*host, alpha=0.125, beta=-3.0)
    expected = 0.125 * (host[0].astype(float) @ host[1].astype(float)) - 3 * host[2].astype(float)
    np.testing.assert_array_equal(got.numpy(), expected.astype(np.float16))
