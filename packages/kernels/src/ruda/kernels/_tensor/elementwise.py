"""Applies a formula to tensors and scalars: broadcasting, `out=` and the plan cache."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core._dtypes import COMPLEX_PART, HALVES, SCALARS, DType, category, compute_type, float32, scalar_type
from ruda.core._metadata import dense, expand, memory_order
from ruda.core._shapes import broadcast_shapes
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.map import plan_maps
from ruda.kernels._skeletons.streams import Queue, Scalar
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import check_on_device, upload
from ruda.kernels._tensor.signatures import Rule, Typed
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._complex import Complex, cast

_PLAIN = {type(number): Scalar(scalar_type(number)) for number in (False, 0, 0.0, 0j)}


class _Plan(NamedTuple):
    """`numbers` has the place of each scalar operand, and what prepares it for the launch."""

    launch: Queue
    layouts: list[Metadata]
    numbers: list[tuple[int, Callable[[Any], Any]]]
    is_tuple: bool


def _wrapping(dtype: DType, operator: str) -> Callable[[Any], int]:
    span, low = 1 << 8 * dtype.itemsize, int(np.iinfo(dtype).min)

    def wrap(number: Any) -> int:
        if not -(2**63) <= int(number) < (2**64 if span == 2**64 and low == 0 else 2**63):
            raise DTypeError(f"{operator}: the scalar {number} does not fit {dtype}")
        return (int(number) - low) % span + low

    return wrap


def _rounding(dtype: DType, operator: str) -> Callable[[Any], float]:
    largest, is_half = float(np.finfo(compute_type(dtype)).max), dtype in HALVES

    def round_once(given: Any) -> float:
        try:
            number = float(given)
        except OverflowError:
            raise DTypeError(f"{operator}: an integer scalar is too large for {dtype}") from None
        if not is_half and -largest <= number <= largest:
            return number
        with np.errstate(over="ignore"):
            return float(dtype.type(number))

    return round_once


def scalar_converter(dtype: DType, operator: str) -> Callable[[Any], Any]:
    """Turns a scalar into the Python number that a launch packs as `dtype`."""
    if dtype in COMPLEX_PART:
        part = _rounding(COMPLEX_PART[dtype], operator)
        return lambda number: complex(part(number.real), part(number.imag))
    return (lambda *_: bool, _wrapping, _rounding)[category(dtype)](dtype, operator)


def _check_out(operator: str, out: Metadata, shape: tuple[int, ...], result: DType) -> None:
    if broadcast_shapes([shape, out.shape], operator) != out.shape:
        raise ShapeError(f"{operator}: the result has shape {shape}, which does not fit the output's {out.shape}")
    if category(result) > category(out.dtype):
        raise DTypeError(f"{operator}: the result is {result}, which cannot be stored in {out.dtype}")


@functools.lru_cache(maxsize=4096)
def _plan(
    runtime: Runtime, rule: Rule, outs: tuple[Metadata | None, ...], in_place: bool, *operands: Metadata | Scalar
) -> _Plan:
    name, signature = rule.name, rule.signature(operands)
    if outs and len(outs) != len(signature.outputs):
        raise OptionError(
            f"{name}: out needs an entry for each of the {len(signature.outputs)} results, got {len(outs)}"
        )
    for dtype in signature.outputs:
        runtime._require(dtype, name)
    shape = broadcast_shapes([x.shape for x in operands if isinstance(x, Metadata)], name)
    given = [out for out in outs if out is not None]
    for out, result in zip(outs, signature.outputs, strict=False):
        if out is not None:
            _check_out(name, out, shape, result)
    if len({out.shape for out in given}) > 1:
        raise ShapeError(f"{name}: the outputs must have one shape, got {' and '.join(str(x.shape) for x in given)}")
    shape = given[0].shape if given else shape
    typed = list(zip(operands, signature.inputs, strict=True))
    inputs = [expand(x, shape) if isinstance(x, Metadata) else Scalar(compute_type(dtype)) for x, dtype in typed]
    order = memory_order(*(x for x in inputs if isinstance(x, Metadata)), dense(shape, float32))
    layouts = [out or dense(shape, dtype, order) for out, dtype in itertools.zip_longest(outs, signature.outputs)]
    for layout in layouts:
        runtime._check_size(name, layout)
    numbers = [
        (place, scalar_converter(dtype, name))
        for place, (x, dtype) in enumerate(typed, len(layouts))
        if isinstance(x, Scalar)
    ]
    return _Plan(plan_maps(runtime, Typed(signature), layouts, inputs, in_place), layouts, numbers, signature.is_tuple)


def _inline(rule: Rule, operands: Sequence[Any], out: Any) -> Any:
    """Inside a formula, an operator becomes part of it."""
    if out is not None or not all(isinstance(x, (Value, Complex, *SCALARS)) for x in operands):
        raise DTypeError(f"{rule.name}: in a formula it takes device values and numbers, and no out; "
                         "pass tensors to the formula as operands")  # fmt: skip
    described = [Scalar(scalar_type(x)) if isinstance(x, SCALARS) else dense((1,), x.dtype) for x in operands]
    signature = rule.signature(described)
    values = [cast(x, compute_type(dtype)) for x, dtype in zip(operands, signature.inputs, strict=True)]
    results = Typed(signature)(*values)
    return results if signature.is_tuple else results[0]


def _on_one_runtime(name: str, operands: Sequence[Any], outs: Sequence[Any]) -> tuple[Runtime, list[Any], list[Any]]:
    everything = Tensor._borrow(name, (*outs, *operands))
    outs, operands = list(everything[: len(outs)]), everything[len(outs) :]
    for out in outs:
        check_on_device(out, name)
    runtime = shared_runtime(name, everything)
    given = [x if isinstance(x, (Tensor, *SCALARS)) else upload(x, None, runtime, name, "an operand") for x in operands]
    return runtime, given, outs


def _safe_to_write(name: str, outs: Sequence[Tensor], operands: list[Any]) -> list[Any]:
    """The operands, with a copy in place of each that an output would spoil."""
    for place, out in enumerate(outs):
        copying.check_writable(out, name)
        if any(copying.may_collide(out, other) for other in outs[:place]):
            raise ShapeError(f"{name}: two of the outputs overlap; give each its own memory")
        operands = [copying.apart_from(out, x) if isinstance(x, Tensor) else x for x in operands]
    return operands


def apply(rule: Rule, operands: Sequence[Any], out: Any = None) -> Any:
    """The result, or a tuple of them. `out` may be a tuple too, with None for a result that gets new memory."""
    outs = [] if out is None else list(out) if isinstance(out, tuple) else [out]
    runtime, given = None, list(operands)
    for x in (*given, *outs):
        if type(x) is Tensor and (runtime is None or x._runtime is runtime):
            runtime = x._runtime
        elif type(x) not in _PLAIN or any(x is each for each in outs):
            runtime = None
            break
    if runtime is None:
        if any(isinstance(x, Value | Complex) for x in given):
            return _inline(rule, given, out)
        runtime, given, outs = _on_one_runtime(rule.name, given, outs)
    targets: tuple[Metadata | None, ...] = ()
    in_place = False
    if outs:
        written = [each for each in outs if each is not None]
        given = _safe_to_write(rule.name, written, given)
        targets = tuple([None if each is None else each._layout for each in outs])
        in_place = any(type(x) is Tensor and x._storage is each._storage for x in given for each in written)
    described = [x._layout if type(x) is Tensor else _PLAIN.get(type(x)) or Scalar(scalar_type(x)) for x in given]
    plan = _plan(runtime, rule, targets, in_place, *described)
    arguments = (outs or [None] * len(plan.layouts)) + given
    for place, convert in plan.numbers:
        arguments[place] = convert(arguments[place])
    for place, layout in enumerate(plan.layouts):
        if arguments[place] is None:
            arguments[place] = Tensor._empty(runtime, layout)
    plan.launch(arguments, arguments)
    return tuple(arguments[: len(plan.layouts)]) if plan.is_tuple else arguments[0]
