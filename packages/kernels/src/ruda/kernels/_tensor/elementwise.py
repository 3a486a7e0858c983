"""Applies a formula to tensors and scalars: broadcasting, promotion, `out=` and the plan cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core._dtypes import (
    COMPLEX_PART,
    HALVES,
    SCALARS,
    DType,
    bool_,
    category,
    compute_type,
    float32,
    int64,
    result_type,
    scalar_type,
)
from ruda.core._metadata import dense, expand, memory_order
from ruda.core._shapes import broadcast_shapes
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.map import Scalar, plan_map
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import upload
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._kernel import Launch

_CATEGORY_NAMES = ("bool", "integer", "float")


@dataclass(frozen=True, eq=False)
class Operation:
    """`formula` gets its operands in their promoted type, whose category must be among `takes`.

    It gives that type, or bool for a "comparison". A "float" operation turns integers into float32 first.
    """

    name: str
    formula: Callable[..., Value]
    kind: Literal["same", "float", "comparison"] = "same"
    takes: tuple[int, ...] = (0, 1, 2)


@dataclass(frozen=True)
class _Promoted:
    formula: Callable[..., Value]
    dtype: DType

    def __call__(self, *values: Value) -> Value:
        result = self.formula(*(value.astype(self.dtype) for value in values))
        return result.astype(bool_) if self.dtype == bool_ else result


class _Plan(NamedTuple):
    launch: Launch
    layout: Metadata
    number: Callable[[Any], Any]


def _wrapping(dtype: DType, operator: str) -> Callable[[Any], int]:
    span, low = 1 << 8 * dtype.itemsize, int(np.iinfo(dtype).min)

    def wrap(number: Any) -> int:
        if not -(2**63) <= int(number) < (2**64 if span == 2**64 and low == 0 else 2**63):
            raise DTypeError(f"{operator}: the scalar {number} does not fit {dtype}")
        return (int(number) - low) % span + low

    return wrap


def _rounding(dtype: DType) -> Callable[[Any], float]:
    largest = float(np.finfo(compute_type(dtype)).max)

    def round_once(number: Any) -> float:
        if dtype not in HALVES and -largest <= (number := float(number)) <= largest:
            return float(number)
        with np.errstate(over="ignore"):
            return float(dtype.type(float(number)))

    return round_once


@functools.lru_cache(maxsize=4096)
def _plan(runtime: Runtime, op: Operation, out: Metadata | None, *operands: Metadata | Scalar) -> _Plan:
    layouts = [x for x in operands if isinstance(x, Metadata)]
    scalars = [x.dtype.type(0) for x in operands if isinstance(x, Scalar)]
    try:
        dtype = result_type(*layouts, *scalars, *[0.0] * (op.kind == "float"))
    except DTypeError as error:
        raise DTypeError(f"{op.name}: {error}") from None
    if dtype in COMPLEX_PART or category(dtype) not in op.takes:
        allowed = " or ".join(_CATEGORY_NAMES[number] for number in op.takes)
        raise DTypeError(f"{op.name}: needs {allowed} operands, got {dtype}")
    shape = broadcast_shapes([layout.shape for layout in layouts], op.name)
    result = bool_ if op.kind == "comparison" else dtype
    if out is not None:
        if broadcast_shapes([shape, out.shape], op.name) != out.shape:
            raise ShapeError(f"{op.name}: the result has shape {shape}, which does not fit the output's {out.shape}")
        if category(result) > category(out.dtype) or out.dtype in COMPLEX_PART:
            raise DTypeError(f"{op.name}: the result is {result}, which cannot be stored in {out.dtype}")
        shape = out.shape
    computed = compute_type(dtype)
    if op.kind == "comparison" and scalars and category(dtype) == 1 and dtype.itemsize < 8:
        computed = int64  # A scalar that is out of range must not wrap around into it.
    inputs = [expand(x, shape) if isinstance(x, Metadata) else Scalar(computed) for x in operands]
    expanded = [x for x in inputs if isinstance(x, Metadata)] or [dense(shape, float32)]
    layout = out or dense(shape, result, memory_order(*expanded))
    number: Callable[[Any], Any] = bool
    if category(computed) == 1:
        number = _wrapping(computed, op.name)
    elif category(computed) == 2:
        # A half-precision 0.1 equals the scalar 0.1, as it does in PyTorch and NumPy.
        number = _rounding(dtype if op.kind == "comparison" else computed)
    return _Plan(plan_map(runtime, _Promoted(op.formula, computed), layout, inputs), layout, number)


def apply(op: Operation, operands: Sequence[Any], out: Any = None) -> Tensor:
    out, *operands = Tensor._borrow(op.name, (out, *operands))
    if out is not None and not isinstance(out, Tensor):
        raise DTypeError(f"{op.name}: out must be a tensor or a device array, not {type(out).__name__}")
    runtime = shared_runtime(op.name, (out, *operands))
    given = [
        x if isinstance(x, (Tensor, *SCALARS)) else upload(x, None, runtime, op.name, "an operand") for x in operands
    ]
    if out is not None:
        copying.check_writable(out, op.name)
    plan = _plan_for(runtime, op, given, out)
    numbers = [None, *(None if isinstance(x, Tensor) else plan.number(x) for x in given)]
    if out is None:
        out = Tensor._empty(runtime, plan.layout)
    elif any(isinstance(x, Tensor) and copying.overlap(out, x) for x in given):
        given = [copying.apart_from(out, x) if isinstance(x, Tensor) else x for x in given]
        plan = _plan_for(runtime, op, given, out)
    plan.launch((out, *given), numbers)
    return cast(Tensor, out)


def _plan_for(runtime: Runtime, op: Operation, operands: Sequence[Any], out: Tensor | None) -> _Plan:
    described = [x._layout if isinstance(x, Tensor) else Scalar(scalar_type(x)) for x in operands]
    return _plan(runtime, op, None if out is None else out._layout, *described)
