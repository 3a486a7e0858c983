"""Making tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda.core import DTypeError, OptionError
from ruda.core.arguments import as_shape
from ruda.core.dtypes import (
    COMPLEX_PART,
    FLOATS,
    SCALARS,
    DType,
    as_dtype,
    bool_,
    float32,
    float64,
    int64,
    result_type,
    scalar_type,
)
from ruda.core.metadata import dense, memory_order
from ruda.core.numbers import scalar_converter
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.host import allocate, check_on_device, to_numpy, upload, with_weak_floats
from ruda.kernels._tensor.operator import operator
from ruda.kernels._tensor.tensor import CLASSES, Tensor
from ruda.kernels.dsl import Value
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons.map import Position, emit_map

# Anything that `asarray` takes.
TensorLike: TypeAlias = Any
Shape: TypeAlias = int | Sequence[int]
Where: TypeAlias = Runtime | str | None

_OPTIONAL = frozenset(("bias", "mask", "attn_mask", "attn_bias", "residual", "out"))


def asarray(data: TensorLike, dtype: Any = None, *, runtime: Where = None) -> Tensor:
    """A tensor with the values of `data`: a tensor, an array, a number or nested lists.

    Host data is copied. It keeps its dtype, except that Python floats become float32, and the order of its
    axes in memory. A tensor is returned as it is, and a PyOpenCL array, or a CUDA array with `__dlpack__` or
    `__cuda_array_interface__`, is wrapped without a copy, unless another `dtype` or `runtime` is asked for.

    >>> asarray([[1.0, 2.0], [3.0, 4.0]]).dtype
    dtype('float32')
    """
    wanted = None if dtype is None else as_dtype(dtype, "asarray")
    (data,) = Tensor._borrow("asarray", [data], None if runtime is None else get_runtime(runtime))
    if not isinstance(data, Tensor):
        return upload(data, wanted, get_runtime(runtime), "asarray", "data")
    tensor = data if wanted is None or wanted == data.dtype else data.astype(wanted)
    return tensor if runtime is None else tensor.to(runtime)


def tensors(operator: str, **operands: TensorLike) -> list[Any]:
    """An operator's operands on one runtime, where host data joins the others. An absent option stays None.

    An operand named `out` must be on the device already.
    """
    runtime = None
    # The usual case is a tenth of a small call's time if it goes the long way.
    for name, data in operands.items():
        if type(data) in CLASSES and (runtime is None or data._runtime is runtime):
            runtime = data._runtime
        elif data is not None or name not in _OPTIONAL:
            break
    else:
        return list(operands.values())
    given = with_weak_floats(Tensor._borrow(operator, list(operands.values())))
    runtime = shared_runtime(operator, given)
    if "out" in operands:
        check_on_device(given[list(operands).index("out")], operator, "out")
    return [
        data
        if isinstance(data, Tensor) or (data is None and name in _OPTIONAL)
        else upload(data, None, runtime, operator, name)
        for name, data in zip(operands, given, strict=True)
    ]


def _empty(shape: Shape, dtype: Any, runtime: Where, operator: str) -> Tensor:
    layout = dense(as_shape(shape, operator), as_dtype(float32 if dtype is None else dtype, operator))
    return allocate(get_runtime(runtime), layout, operator)


def _empty_like(x: TensorLike, dtype: Any, runtime: Where, operator: str) -> Tensor:
    (x,) = Tensor._borrow(operator, [x])
    like = x._layout if isinstance(x, Tensor) else to_numpy(x, None, operator, "x")[1]
    layout = dense(like.shape, like.dtype if dtype is None else as_dtype(dtype, operator), memory_order(like))
    return allocate(x.runtime if runtime is None and isinstance(x, Tensor) else get_runtime(runtime), layout, operator)


def _filled(tensor: Tensor, value: Any, name: str = "fill") -> Tensor:
    if isinstance(value, SCALARS):
        return copying.assign.named(name)(tensor, value)
    tensor[...] = value
    return tensor


def empty(shape: Shape, dtype: Any = float32, *, runtime: Where = None) -> Tensor:
    """A contiguous tensor whose values are not set."""
    return _empty(shape, dtype, runtime, "empty")


def zeros(shape: Shape, dtype: Any = float32, *, runtime: Where = None) -> Tensor:
    """A contiguous tensor of zeros."""
    return _filled(_empty(shape, dtype, runtime, "zeros"), 0)


def ones(shape: Shape, dtype: Any = float32, *, runtime: Where = None) -> Tensor:
    """A contiguous tensor of ones."""
    return _filled(_empty(shape, dtype, runtime, "ones"), 1)


def full(shape: Shape, fill_value: Any, dtype: Any = None, *, runtime: Where = None) -> Tensor:
    """A contiguous tensor of one value. By default a float gives float32, an int int64, and NumPy's their own type."""
    if not isinstance(fill_value, SCALARS):
        fill_value = asarray(fill_value, dtype, runtime=runtime)
        runtime = fill_value.runtime
    tensor = _empty(shape, result_type(fill_value) if dtype is None else dtype, runtime, "full")
    return _filled(tensor, fill_value, "full")


def empty_like(x: TensorLike, dtype: Any = None, *, runtime: Where = None) -> Tensor:
    """`empty` with the shape, dtype, runtime and memory order of `x`."""
    return _empty_like(x, dtype, runtime, "empty_like")


def zeros_like(x: TensorLike, dtype: Any = None, *, runtime: Where = None) -> Tensor:
    """`zeros` with the shape, dtype, runtime and memory order of `x`."""
    return _filled(_empty_like(x, dtype, runtime, "zeros_like"), 0)


def ones_like(x: TensorLike, dtype: Any = None, *, runtime: Where = None) -> Tensor:
    """`ones` with the shape, dtype, runtime and memory order of `x`."""
    return _filled(_empty_like(x, dtype, runtime, "ones_like"), 1)


def full_like(x: TensorLike, fill_value: Any, dtype: Any = None, *, runtime: Where = None) -> Tensor:
    """`full` with the shape, dtype, runtime and memory order of `x`."""
    return _filled(_empty_like(x, dtype, runtime, "full_like"), fill_value, "full_like")


def _ramp(position: Value, start: Value, step: Value) -> Value:
    return start + position.astype(step.dtype) * step


@operator
def _arange(plan: Builder, out: Out, start: Scalar, step: Scalar, precise: DType) -> Ref:
    emit_map(plan, _ramp, out, [Position((1,)), start._replace(dtype=precise), step._replace(dtype=precise)])
    return out


def _progression(start: Any, stop: Any, step: Any) -> tuple[float, float, int]:
    """The start and the step, both ints or both floats, and how many numbers lie before `stop`."""
    bounds = start, stop, step
    is_real = all(isinstance(n, SCALARS) and not np.iscomplexobj(n) for n in bounds)
    if not (is_real and all(map(math.isfinite, bounds)) and step):
        raise OptionError(f"arange: needs finite real numbers and a step other than 0, got {bounds}")
    if any(scalar_type(n) in FLOATS for n in bounds):
        return float(start), float(step), max(math.ceil((float(stop) - float(start)) / float(step)), 0)
    return int(start), int(step), max(-((int(start) - int(stop)) // int(step)), 0)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, *, runtime: Where = None
) -> Tensor:
    """`start`, `start + step` and so on, below `stop`.

    By default ints give int64, and floats float32, or float64 if one of them is NumPy's float64.
    """
    if stop is None:
        start, stop = 0, start
    is_double = any(isinstance(n, np.float64) for n in (start, stop, step))
    start, step, length = _progression(start, stop, step)
    usual = float64 if is_double else scalar_type(start)
    wanted = as_dtype(usual if dtype is None else dtype, "arange")
    if length:
        for end in (start, start + (length - 1) * step):
            scalar_converter(wanted, "arange")(end)
    if wanted in COMPLEX_PART or wanted == bool_:
        raise DTypeError(f"arange: dtype must be an integer or a float type, got {wanted}")
    tensor = _empty(length, wanted, runtime, "arange")
    precise = float64 if tensor.runtime.limits.float64 else float32
    # Integers are computed modulo 2**64, which also serves uint64.
    if isinstance(start, int) and (wanted not in FLOATS or abs(start) + abs(step) * length < 2**63):
        start, step, precise = (start + 2**63) % 2**64 - 2**63, (step + 2**63) % 2**64 - 2**63, int64
    return _arange(tensor, start, step, precise)
