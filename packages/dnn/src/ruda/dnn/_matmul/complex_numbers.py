"""A product of complex matrices as one real product, which reads the larger factor where it is.

Both ways take four real multiplications for each term. Three would do, but would lose the digits of a small part.
"""

import math

from ruda.core.dtypes import COMPLEX_PART
from ruda.core.metadata import dense, reshape, select_axes, subscript
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn._gemm.method import Method
from ruda.dnn._matmul.plan import MatmulProblem, emit_matmul, emit_problem, product_shape
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.map import copied, emit_map, reshaped
from ruda.kernels.skeletons.streams import as_parts


def _swapped(x: Ref) -> Ref:
    return select_axes(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _interleaved(x: Ref) -> Ref | None:
    """`[..., R, C]` as the real `[..., R, 2 * C]`, if there is such a view."""
    return reshape(as_parts(x), (*x.shape[:-1], 2 * x.shape[-1]))


def _and_times_i(z: Complex) -> tuple[Complex, Complex]:
    return z, Complex(-z.imag, z.real)


def _emit_with_parts_along_k(plan: Builder, a: Ref, b: Ref, method: Method) -> Ref:
    """`[M, 2K] @ [2K, 2N]`. Each row of `b` is followed by itself times i, for the imaginary parts of `a`."""
    *batch, k, n = b.shape
    pairs = plan.empty(dense((*batch, k, 2, n), b.dtype))
    emit_map(plan, _and_times_i, [subscript(pairs, (..., part, slice(None))) for part in (0, 1)], [b])
    left = reshaped(plan, as_parts(a), (*a.shape[:-1], 2 * k))
    right = reshaped(plan, as_parts(pairs), (*batch, 2 * k, 2 * n))
    out = plan.empty(dense(product_shape(a, b), a.dtype))
    sums = reshaped(plan, as_parts(out), (*out.shape[:-1], 2 * n))
    emit_problem(plan, MatmulProblem(left, right, (), AddThenActivate(), sums), method)
    return out


def _parts_as_columns(x: Ref) -> Ref:
    """`[..., K, N]` as `[..., 1, K, 2 * N]` if there is such a view, and else as `[..., 2, K, N]`."""
    if (joined := _interleaved(x)) is not None:
        return subscript(joined, (..., None, slice(None), slice(None)))
    return select_axes(as_parts(x), (*range(x.ndim - 2), x.ndim, x.ndim - 2, x.ndim - 1))


def _combined(real_real: Value, real_imag: Value, imag_real: Value, imag_imag: Value) -> Complex:
    return Complex(real_real - imag_imag, real_imag + imag_real)


def _emit_with_parts_apart(plan: Builder, a: Ref, b: Ref, method: Method) -> Ref:
    """`[2M, K] @ [K, 2N]`, which has each part of `a` times each part of `b`."""
    left, right = _swapped(_parts_as_columns(_swapped(a))), _parts_as_columns(b)
    whole = slice(None)
    factors = subscript(left, (..., None, whole, whole)), subscript(right, (..., None, whole, whole, whole))
    sums = emit_matmul(plan, factors, COMPLEX_PART[a.dtype], method)

    def part(x: Ref, which: int) -> tuple[int, slice]:
        return (which, whole) if x.shape[-3] == 2 else (0, slice(which, None, 2))

    pairs = [(*part(left, i), *part(right, j)) for i in (0, 1) for j in (0, 1)]
    terms = [subscript(sums, (..., of_a, of_b, rows, columns)) for of_a, rows, of_b, columns in pairs]
    out = plan.empty(dense(terms[0].shape, a.dtype))
    emit_map(plan, _combined, out, terms)
    return out


def emit_complex_matmul(plan: Builder, a: Ref, b: Ref, method: Method) -> Ref:
    """For factors of two axes or more, in the way that needs the least scratch memory."""
    results = math.prod(product_shape(a, b))
    expanding_b = 2 * b.size + (0 if _interleaved(a) else a.size)
    expanding_a = 2 * a.size + (0 if _interleaved(_swapped(b)) else b.size) + results
    if 2 * results < min(expanding_a, expanding_b):
        return _emit_with_parts_apart(plan, a, b, method)
    if expanding_b <= expanding_a:
        return _emit_with_parts_along_k(plan, a, b, method)
    transposed = _emit_with_parts_along_k(plan, _swapped(b), _swapped(a), method)
    return copied(plan, _swapped(transposed), order=range(transposed.ndim))
