"""`matmul` and `linear`."""

import functools
import math
from typing import Any

from ruda.core import Metadata, ShapeError
from ruda.core._dtypes import DType, as_dtype
from ruda.core._metadata import dense, expand, select_axes, with_axis
from ruda.core._shapes import broadcast_shapes
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, check_precision, fused
from ruda.dnn._operands import PLANS, Plan, float_type, layout_of, result_type
from ruda.dnn._tuning import choose, layout_class, rounded
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.axes import Axes, stride_of
from ruda.kernels._skeletons.gemm import Epilogue, Placement, Product, Strided, plan_gemm, tilings
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.dsl._arguments import array, size
from ruda.kernels.tune import LocalTuner
from ruda.kernels.tune._plans import cleared_by_tuning

_A, _B, _BIAS, _OUT = range(4)
_TUNER = LocalTuner("matmul")


def matmul(a: TensorLike, b: TensorLike, *, out_dtype: Any = None, precision: str = "strict") -> Tensor:
    """`[..., M, K] @ [..., K, N] -> [..., M, N]`, with the leading axes broadcast.

    As in NumPy, a 1-D operand is a row on the left or a column on the right, and its axis is dropped.

    >>> matmul([[1.0, 2.0]], [[3.0], [4.0]]).item()
    11.0
    """
    check_precision("matmul", precision)
    a, b = tensors("matmul", a=a, b=b)
    dtype = None if out_dtype is None else as_dtype(out_dtype, "matmul")
    return _plan_matmul(a._runtime, a._layout, b._layout, dtype)(a, b, None)


def linear(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    activation: Activation = None,
    precision: str = "strict",
) -> Tensor:
    """`activation(x @ weight.T + bias)`, for `x` `[..., K]`, `weight` `[N, K]` and `bias` `[N]`."""
    check_precision("linear", precision)
    x, weight, bias = tensors("linear", x=x, weight=weight, bias=bias)
    formula = fused("linear", activation, x.dtype)
    return _plan_linear(x._runtime, x._layout, weight._layout, layout_of(bias), formula)(x, weight, bias)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_matmul(runtime: Runtime, a: Metadata, b: Metadata, out_dtype: DType | None) -> Plan:
    dtype = result_type(runtime, "matmul", out_dtype, float_type("matmul", a=a, b=b))
    if not a.shape or not b.shape:
        raise ShapeError(f"matmul: a and b need at least one axis each, but their shapes are {a.shape} and {b.shape}")
    rows = b.shape[max(b.ndim - 2, 0)]
    if a.shape[-1] != rows:
        raise ShapeError(
            f"matmul: a has {a.shape[-1]} columns (shape {a.shape}) but b has {rows} rows (shape {b.shape})"
        )
    return _plan(runtime, "matmul", a, b, None, AddThenActivate(), dtype)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_linear(
    runtime: Runtime, x: Metadata, weight: Metadata, bias: Metadata | None, formula: AddThenActivate
) -> Plan:
    dtype = float_type("linear", x=x, weight=weight, bias=bias)
    if weight.ndim not in (1, 2):
        raise ShapeError(f"linear: weight must be [out_features, in_features], but its shape is {weight.shape}")
    if x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"linear: weight expects {weight.shape[-1]} input features (shape {weight.shape}) but x has shape {x.shape}"
        )
    if bias is not None and bias.shape not in (weight.shape[:-1], ()):
        raise ShapeError(f"linear: bias must have shape {weight.shape[:-1]} to match weight, got {bias.shape}")
    return _plan(runtime, "linear", x, select_axes(weight, reversed(range(weight.ndim))), bias, formula, dtype)


def _plan(
    runtime: Runtime, operator: str, a: Metadata, b: Metadata, bias: Metadata | None, formula: AddThenActivate,
    dtype: DType,
) -> Plan:  # fmt: skip
    kept = a.shape[-2:-1] + b.shape[1:][-1:]
    a, b = a if a.ndim > 1 else with_axis(a, 0), b if b.ndim > 1 else with_axis(b, 1)
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], f"{operator}, in the batch axes")
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    out = dense((*batch, a.shape[-2], b.shape[-1]), dtype)
    runtime._check_size(out, operator)
    depth = a.shape[-1]

    # The last batch axes that share one b are just more rows of a.
    split = len(batch)
    while split and (batch[split - 1] == 1 or b.strides[split - 1] == 0):
        split -= 1

    def batches(layout: Metadata) -> Axes:
        return Axes.coarse(layout.shape[:split], layout.strides[:split])

    def rows(layout: Metadata) -> Axes:
        return Axes.of(layout.shape[split:-1], layout.strides[split:-1])

    def columns(layout: Metadata) -> Axes:
        return Axes.of(layout.shape[-1:], layout.strides[-1:])

    def placement(place: int, layout: Metadata) -> Placement:
        return Placement(array(place, layout), batches(layout), rows(layout), columns(layout))

    addends = () if bias is None else (placement(_BIAS, expand(bias, out.shape)),)
    product = Product(
        left=Strided(array(_A, a), batches(a), rows(a), stride_of(a.strides[-1] if depth > 1 else 1)),
        right=Strided(array(_B, b), batches(b), columns(b), stride_of(b.strides[-2] if depth > 1 else 1)),
        epilogue=Epilogue(placement(_OUT, out), addends, formula),
        batches=size(math.prod(out.shape[:split])),
        rows=size(math.prod(out.shape[split:-1])),
        columns=size(out.shape[-1]),
        run=size(depth),
    )
    names = (None, *(tilings(runtime, product.dtype) if out.size and depth else ()))
    ways = {name or "heuristic": functools.partial(plan_gemm, runtime, product, name) for name in names}
    key = (
        tuple(map(rounded, product.sizes())),
        *map(layout_class, (a, b, bias)),
        dtype,
        formula.cost_class(product.dtype),
    )
    return choose(_TUNER, runtime, key, (a, b, bias), dense(batch + kept, dtype), ways)[1]
