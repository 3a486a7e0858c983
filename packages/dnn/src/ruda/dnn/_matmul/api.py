"""`matmul`, `gemm`, `linear` and the gradients of `linear`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.dtypes import COMPLEX_PART, FLOATS, DType, as_dtype, bool_, compute_type
from ruda.core.metadata import dense, select_axes
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, fused
from ruda.dnn._gemm.method import Method, StrategyOption, method_of
from ruda.dnn._matmul import dots
from ruda.dnn._matmul.complex_numbers import emit_complex_matmul
from ruda.dnn._matmul.plan import MatmulProblem, as_matrices, emit_matmul, emit_problem, product_shape
from ruda.dnn._operands import check_shape, float_type, result_type
from ruda.kernels import Runtime, Tensor, TensorLike, Traits, operator
from ruda.kernels.dsl import Value, minimum
from ruda.kernels.dsl.arguments import scalar
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import emit_sum, reshaped
from ruda.kernels.skeletons.map import FusedMap
from ruda.kernels.skeletons.streams import as_bits

_STRATEGIES = ("autotune",)
# Beside reading a larger weight a launch is nothing, and joining it to others may take a copy that stays.
_MOST_JOINED_BYTES = 2**22


def matmul(
    a: TensorLike, b: TensorLike, *, out_dtype: Any = None, strategy: StrategyOption = None, precision: str = "strict"
) -> Tensor:
    """`[..., M, K] @ [..., K, N] -> [..., M, N]`, with the leading axes broadcast.

    As in NumPy, a 1-D operand is a row on the left or a column on the right, and its axis is dropped.
    `a` and `b` have one type, which may be any. Integers wrap around, and bools give whether any pair is true.
    `out_dtype` is for floats. `strategy` is None, "autotune" or a `Strategy` for the tensor cores.

    A CPU whose `Limits` have `bfloat16_pairs` takes denormal bfloat16 factors, and sums of them below 1.2e-38, as
    zero, as oneDNN does. So do its convolutions and attention.

    >>> matmul([[1.0, 2.0]], [[3.0], [4.0]]).item()
    11.0
    """
    return _matmul(a, b, out_dtype, strategy, precision)


def _check_factors(plan: Builder, a: Metadata, b: Metadata) -> None:
    if not a.shape or not b.shape:
        raise ShapeError(
            f"{plan.name}: a and b need at least one axis each, but their shapes are {a.shape} and {b.shape}"
        )
    rows = b.shape[max(b.ndim - 2, 0)]
    if a.shape[-1] != rows:
        raise ShapeError(
            f"{plan.name}: a has {a.shape[-1]} columns (shape {a.shape}) but b has {rows} rows (shape {b.shape})"
        )


def _is_worth_joining(weight: Metadata) -> bool:
    return weight.ndim == 2 and weight.size * weight.dtype.itemsize <= _MOST_JOINED_BYTES


def _joins_of_matmul(_: Runtime, arguments: Mapping[str, Any]) -> dict[str, int]:
    return {"b": 1} if _is_worth_joining(arguments["b"]) else {}


@operator(traits=Traits(joins=_joins_of_matmul))
def _matmul(
    plan: Builder,
    a: Ref,
    b: Ref,
    out_dtype: Any,
    strategy: StrategyOption,
    precision: str,
    epilogue: FusedMap | None = None,
) -> Ref:
    method = method_of(plan.name, strategy, precision, _STRATEGIES)
    if a.dtype != b.dtype:
        raise DTypeError(f"{plan.name}: b is {b.dtype} but a is {a.dtype}; cast one with astype")
    if a.dtype not in FLOATS and out_dtype is not None and as_dtype(out_dtype, plan.name) != a.dtype:
        raise DTypeError(f"{plan.name}: out_dtype must be None or {a.dtype}, the type of a and b; got {out_dtype}")
    dtype = result_type(plan.name, out_dtype, a.dtype) if a.dtype in FLOATS else a.dtype
    _check_factors(plan, a, b)
    left, right, shape = as_matrices(plan.name, a, b)
    if not method.is_forced and dots.suits(left, right):
        out = dots.emit(plan, left, right, dtype).view(dense(shape, dtype))
        return out if epilogue is None else epilogue.emit(plan, out)
    if dtype in FLOATS:
        return emit_matmul(plan, (a, b), dtype, method, epilogue=epilogue)
    if dtype in COMPLEX_PART:
        return emit_complex_matmul(plan, left, right, method).view(dense(shape, dtype))
    # Signed and unsigned sums have the same bits. Bools are counted.
    formula = AddThenActivate(_is_any if dtype == bool_ else None)
    out = plan.empty(dense(product_shape(left, right), dtype))
    emit_problem(plan, MatmulProblem(as_bits(left), as_bits(right), (), formula, as_bits(out)), method)
    return out.view(dense(shape, dtype))


def _is_any(count: Value) -> Value:
    return minimum(count, 1)


def gemm(a: TensorLike, b: TensorLike, c: TensorLike | None = None, *, alpha: float = 1, beta: float = 1) -> Tensor:
    """BLAS's `alpha * a @ b + beta * c`, for matrices or batches of them. The sums are scaled before they are rounded.

    `c` broadcasts to the result. Unlike in BLAS, it is read even if `beta` is 0.

    >>> gemm([[1.0, 2.0]], [[3.0], [4.0]], [1.0], alpha=2, beta=-1).item()
    21.0
    """
    return _gemm(a, b, c, alpha, beta)


@dataclass(frozen=True, kw_only=True)
class _ScaleThenAdd(AddThenActivate):
    alpha: Value
    beta: Value

    def __call__(self, total: Value, *addends: Value) -> Value:
        return super().__call__(self.alpha * total, *(self.beta * addend for addend in addends))


@operator
def _gemm(
    plan: Builder, a: Ref, b: Ref, c: Ref | None, alpha: Scalar, beta: Scalar, epilogue: FusedMap | None = None
) -> Ref:
    dtype = float_type(plan.name, ["c"], a=a, b=b, c=c)
    if min(a.ndim, b.ndim) < 2:
        raise ShapeError(f"gemm: a and b need at least two axes each, but their shapes are {a.shape} and {b.shape}")
    _check_factors(plan, a, b)
    first, second = (scalar(number.to(compute_type(dtype), plan.name)) for number in (alpha, beta))
    return emit_matmul(plan, (a, b), dtype, Method(), c, _ScaleThenAdd(alpha=first, beta=second), epilogue)


def linear(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    activation: Activation = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> Tensor:
    """`activation(x @ weight.T + bias)`, for `x` `[..., K]`, `weight` `[N, K]` and `bias` `[N]`."""
    return _linear(x, weight, bias, activation, strategy, precision)


def _check_linear(operator: str, x: Metadata, weight: Metadata) -> None:
    if weight.ndim not in (1, 2):
        raise ShapeError(f"{operator}: weight must be [out_features, in_features], but its shape is {weight.shape}")
    if x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"{operator}: weight expects {weight.shape[-1]} input features (shape {weight.shape}) "
            f"but x has shape {x.shape}"
        )


def _joins_of_linear(_: Runtime, arguments: Mapping[str, Any]) -> dict[str, int]:
    weight, bias = arguments["weight"], arguments["bias"]
    if not _is_worth_joining(weight) or (bias is not None and not bias.ndim):
        return {}
    return {"weight": 0} if bias is None else {"weight": 0, "bias": 0}


@operator(traits=Traits(joins=_joins_of_linear))
def _linear(
    plan: Builder,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    activation: Activation,
    strategy: Any,
    precision: str,
    epilogue: FusedMap | None = None,
) -> Ref:
    method = method_of(plan.name, strategy, precision, _STRATEGIES)
    dtype = float_type(plan.name, x=x, weight=weight, bias=bias)
    _check_linear(plan.name, x, weight)
    if bias is not None and bias.shape not in (weight.shape[:-1], ()):
        raise ShapeError(f"linear: bias must have shape {weight.shape[:-1]} to match weight, got {bias.shape}")
    transposed = select_axes(weight, reversed(range(weight.ndim)))
    return emit_matmul(plan, (x, transposed), dtype, method, bias, fused(plan.name, activation, dtype), epilogue)


class LinearGradients(NamedTuple):
    """Each is None if it was not needed."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def linear_backward(
    x: TensorLike,
    weight: TensorLike,
    grad: TensorLike,
    *,
    needs: Sequence[bool] = (True, True, True),
    out_dtype: Any = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> LinearGradients:
    """The gradients of `linear`, without an activation, for `x` `[..., K]`, `weight` `[N, K]` and the bias `[N]`.

    `grad` is `[..., N]`. `out_dtype` is the type of the last two gradients.

    >>> linear_backward([[1.0, 2.0]], [[3.0, 4.0]], [[10.0]]).weight.numpy()
    array([[10., 20.]], dtype=float32)
    """
    return LinearGradients(*_linear_backward(x, weight, grad, needs, out_dtype, strategy, precision))


@operator
def _linear_backward(
    plan: Builder, x: Ref, weight: Ref, grad: Ref, needs: Sequence[bool], out_dtype: Any, strategy: Any, precision: str
) -> list[Ref | None]:
    needs_x, needs_weight, needs_bias = checked_needs(plan.name, needs, LinearGradients._fields)
    method = method_of(plan.name, strategy, precision, _STRATEGIES)
    dtype = result_type(plan.name, out_dtype, float_type(plan.name, x=x, weight=weight, grad=grad))
    _check_linear(plan.name, x, weight)
    check_shape(plan.name, "grad", grad, x.shape[:-1] + weight.shape[:-1], "the result of linear")
    rows, outputs, inputs = math.prod(x.shape[:-1]), math.prod(weight.shape[:-1]), x.shape[-1]

    def product(a: Ref, b: Ref, like: Ref, dtype: DType) -> Ref:
        return emit_matmul(plan, (a, b), dtype, method).view(dense(like.shape, dtype))

    flat = reshaped(plan, grad, (rows, outputs)) if needs_x or needs_weight else grad
    of_x = product(flat, reshaped(plan, weight, (outputs, inputs)), x, x.dtype) if needs_x else None
    of_weight = of_bias = None
    if needs_weight:
        of_weight = product(select_axes(flat, (1, 0)), reshaped(plan, x, (rows, inputs)), weight, dtype)
    if needs_bias:
        of_bias = plan.empty(dense(weight.shape[:-1], dtype))
        emit_sum(plan, grad, of_bias, range(x.ndim - 1))
    return [of_x, of_weight, of_bias]
