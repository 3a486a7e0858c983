"""`matmul` and `linear`."""

import functools
from typing import Any

from ruda.core import Metadata, ShapeError, UnsupportedError
from ruda.core._dtypes import DType
from ruda.core._metadata import dense, select_axes, with_axis
from ruda.core._shapes import broadcast_shapes
from ruda.dnn._gemm import tensor_cores
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, fused
from ruda.dnn._gemm.method import Method, StrategyOption, method_of
from ruda.dnn._gemm.multiplying import Multiplying
from ruda.dnn._operands import PLANS, Plan, float_type, layout_of, optional_dtype, result_type
from ruda.dnn._tuning import Ways, choose, layout_class, rounded
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.gemm import plan_gemm, tilings
from ruda.kernels._skeletons.gemm.tensor import Strategy, device_refusal
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.tune import LocalTuner
from ruda.kernels.tune._plans import cleared_by_tuning

STRATEGIES = ("autotune",)
# Smaller matrices, however many, would fill a tensor-core tile mostly with padding.
_LEAST_TENSOR_SUMS, _LEAST_TENSOR_DEPTH = 512, 16
_TUNER = LocalTuner("matmul")


def matmul(
    a: TensorLike, b: TensorLike, *, out_dtype: Any = None, strategy: StrategyOption = None, precision: str = "strict"
) -> Tensor:
    """`[..., M, K] @ [..., K, N] -> [..., M, N]`, with the leading axes broadcast.

    As in NumPy, a 1-D operand is a row on the left or a column on the right, and its axis is dropped.
    `strategy` is None, "autotune" or a `Strategy` for the tensor cores.

    >>> matmul([[1.0, 2.0]], [[3.0], [4.0]]).item()
    11.0
    """
    method = method_of("matmul", strategy, precision, STRATEGIES)
    a, b = tensors("matmul", a=a, b=b)
    dtype = optional_dtype("matmul", out_dtype)
    return plan_matmul(a._runtime, "matmul", a._layout, b._layout, dtype, method)(a, b, None)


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
    method = method_of("linear", strategy, precision, STRATEGIES)
    x, weight, bias = tensors("linear", x=x, weight=weight, bias=bias)
    formula = fused("linear", activation, x.dtype)
    return _plan_linear(x._runtime, x._layout, weight._layout, layout_of(bias), formula, method)(x, weight, bias)


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def plan_matmul(
    runtime: Runtime, operator: str, a: Metadata, b: Metadata, out_dtype: DType | None, method: Method
) -> Plan:
    dtype = result_type(runtime, operator, out_dtype, float_type(operator, a=a, b=b))
    if not a.shape or not b.shape:
        raise ShapeError(
            f"{operator}: a and b need at least one axis each, but their shapes are {a.shape} and {b.shape}"
        )
    rows = b.shape[max(b.ndim - 2, 0)]
    if a.shape[-1] != rows:
        raise ShapeError(
            f"{operator}: a has {a.shape[-1]} columns (shape {a.shape}) but b has {rows} rows (shape {b.shape})"
        )
    return _plan(runtime, operator, a, b, None, AddThenActivate(), dtype, method)


def check_linear(operator: str, x: Metadata, weight: Metadata) -> None:
    if weight.ndim not in (1, 2):
        raise ShapeError(f"{operator}: weight must be [out_features, in_features], but its shape is {weight.shape}")
    if x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"{operator}: weight expects {weight.shape[-1]} input features (shape {weight.shape}) "
            f"but x has shape {x.shape}"
        )


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan_linear(
    runtime: Runtime, x: Metadata, weight: Metadata, bias: Metadata | None, formula: AddThenActivate, method: Method
) -> Plan:
    dtype = float_type("linear", x=x, weight=weight, bias=bias)
    check_linear("linear", x, weight)
    if bias is not None and bias.shape not in (weight.shape[:-1], ()):
        raise ShapeError(f"linear: bias must have shape {weight.shape[:-1]} to match weight, got {bias.shape}")
    return _plan(runtime, "linear", x, select_axes(weight, reversed(range(weight.ndim))), bias, formula, dtype, method)


def _plan(
    runtime: Runtime, operator: str, a: Metadata, b: Metadata, bias: Metadata | None, formula: AddThenActivate,
    dtype: DType, method: Method,
) -> Plan:  # fmt: skip
    kept = a.shape[-2:-1] + b.shape[1:][-1:]
    a, b = a if a.ndim > 1 else with_axis(a, 0), b if b.ndim > 1 else with_axis(b, 1)
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], f"{operator}, in the batch axes")
    out, result = dense((*batch, a.shape[-2], b.shape[-1]), dtype), dense(batch + kept, dtype)
    runtime._check_size(operator, out)
    job = Multiplying(a, b, bias, formula, out)
    product, (batches, rows, columns, depth) = job.product, job.product.sizes()
    has_work = bool(out.size and depth)

    if isinstance(strategy := method.strategy, Strategy):
        forced = device_refusal(runtime, strategy, a.dtype, method.precision) or (
            tensor_cores.force(runtime, job, strategy, method.precision)
            if has_work
            else lambda: job.plan_plain(runtime)
        )
        if isinstance(forced, str):
            raise UnsupportedError(f'{operator}: strategy "{strategy}" cannot take this problem: {forced}')
        return Plan(runtime, result, forced())

    names = (None, *(tilings(runtime, product.dtype) if has_work else ()))
    ways: Ways = {name or "heuristic": functools.partial(plan_gemm, runtime, product, name) for name in names}
    if has_work:
        is_wide = rows * columns >= _LEAST_TENSOR_SUMS and depth >= _LEAST_TENSOR_DEPTH
        suits = is_wide and batches * rows * columns * depth >= tensor_cores.LEAST_PRODUCTS
        more, best = tensor_cores.offers(runtime, job, method.precision, suits)
        ways = {**({best: more[best], **more} if best else {}), **ways, **more}
    layouts = map(layout_class, (a, b, bias))
    key = tuple(map(rounded, product.sizes())), *layouts, dtype, formula.cost_class(product.dtype), method.precision
    return choose(_TUNER, runtime, key, job.operands, result, ways, method)[1]
