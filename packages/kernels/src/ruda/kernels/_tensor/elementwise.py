"""Applies a formula to tensors and scalars: broadcasting, promotion and `out=`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, NumberOverflowError, OptionError, ShapeError
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import (
    COMPLEX_PART,
    DOUBLE,
    FLOATS,
    INTEGERS,
    SCALARS,
    SINGLE,
    DType,
    bool_,
    category,
    compute_type,
    float32,
    scalar_type,
)
from ruda.core.metadata import dense, expand, memory_order
from ruda.core.numbers import scalar_converter
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._tensor.aliasing import check_writable
from ruda.kernels._tensor.host import check_on_device, upload, with_weak_floats
from ruda.kernels._tensor.operator import operator
from ruda.kernels._tensor.parameters import parameters_of
from ruda.kernels._tensor.signatures import Described, Rule, Signature, Typed
from ruda.kernels._tensor.tensor import CLASSES, Tensor
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._trace import float_type
from ruda.kernels.dsl._values import convert as convert_value
from ruda.kernels.dsl._values import own_type, saturated
from ruda.kernels.dsl.complex import Complex, cast, from_members, members
from ruda.kernels.plan import Builder, Out, Ref, Scalar, plans
from ruda.kernels.plan._tracers import tracers
from ruda.kernels.skeletons.map import emit_map

_NUMBERS = frozenset((bool, int, float, complex))
# With NumPy's. A warm call looks for an operand's class here, which is quicker than `isinstance`.
NUMBER_CLASSES = _NUMBERS | {dtype.type for dtype in (bool_, *INTEGERS, *FLOATS, *COMPLEX_PART)}


def _check_out(operator: str, out: Metadata, shape: tuple[int, ...], result: DType) -> None:
    if broadcast_shapes([shape, out.shape], operator) != out.shape:
        raise ShapeError(f"{operator}: the result has shape {shape}, which does not fit the output's {out.shape}")
    if category(result) > category(out.dtype):
        raise DTypeError(f"{operator}: the result is {result}, which cannot be stored in {out.dtype}")


def _has_no_precision(operands: Described) -> bool:
    """Whether there are only scalars and integers, so that any floats which come of them are float32 by default."""
    return all(isinstance(x, Scalar) or category(x.dtype) < 2 for x in operands)


def _in_double(signature: Signature, outs: Sequence[Metadata | None]) -> Signature:
    """With double precision for the inputs, and for the results that go to `outs`."""
    pairs = zip(signature.outputs, outs, strict=True)
    outputs = tuple(dtype if out is None else DOUBLE.get(dtype, dtype) for dtype, out in pairs)
    return signature._replace(inputs=tuple(DOUBLE.get(dtype, dtype) for dtype in signature.inputs), outputs=outputs)


def _in_single(signature: Signature) -> Signature:
    inputs, outputs = (tuple(SINGLE.get(x, x) for x in dtypes) for dtypes in (signature.inputs, signature.outputs))
    return signature._replace(inputs=inputs, outputs=outputs)


def emit_elementwise(
    plan: Builder, rule: Rule, operands: Sequence[Ref | Scalar], outs: Sequence[Out | None] = ()
) -> Any:
    """The result of `rule`, or a tuple of them. `outs` is empty, or has a view or None for each result."""
    name, signature = rule.name, rule.signature(operands)
    if outs and len(outs) != len(signature.outputs):
        raise OptionError(
            f"{name}: out needs an entry for each of the {len(signature.outputs)} results, got {len(outs)}"
        )
    if signature.narrows and not plan.runtime.limits.float64:
        signature = _in_single(signature)
    for dtype in signature.outputs:
        plan.runtime._require(dtype, name)
    shape = broadcast_shapes([x.shape for x in operands if isinstance(x, Metadata)], name)
    given = [out for out in outs if out is not None]
    for out, result in zip(outs, signature.outputs, strict=False):
        if out is not None:
            _check_out(name, out, shape, result)
    if len({out.shape for out in given}) > 1:
        raise ShapeError(f"{name}: the outputs must have one shape, got {' and '.join(str(x.shape) for x in given)}")
    if _has_no_precision(operands) and any(out.dtype in SINGLE for out in given):
        signature = _in_double(signature, outs)
    shape = given[0].shape if given else shape
    inputs = [
        expand(x, shape)
        if isinstance(x, Ref)
        else x.map(scalar_converter(dtype, name, signature.saturates), compute_type(dtype))
        for x, dtype in zip(operands, signature.inputs, strict=True)
    ]
    order = memory_order(*(x for x in inputs if isinstance(x, Ref)), dense(shape, float32))
    pairs = itertools.zip_longest(outs, signature.outputs)
    results = tuple(out or plan.empty(dense(shape, dtype, order)) for out, dtype in pairs)
    emit_map(plan, Typed(signature), results, inputs)
    return results if signature.is_tuple else results[0]


_apply = operator(in_place=True)(emit_elementwise)


def _is_weak(x: Any) -> bool:
    """Whether an operand in a formula brings no precision of its own."""
    return isinstance(x, SCALARS) or category(x.dtype) < 2 or own_type(members(x)[0]).weak


def _described(x: Any) -> Metadata | Scalar:
    if isinstance(x, SCALARS):
        return Scalar(scalar_type(x))
    return dense((1,), SINGLE.get(x.dtype, x.dtype) if _is_weak(x) else x.dtype)


def _weakened(x: Any) -> Any:
    """A float that no operand gave its precision, as one that takes that of what it meets."""
    if category(x.dtype) < 2:
        return x
    return from_members([convert_value(part, float_type()._replace(lanes=part.lanes)) for part in members(x)])


def _inline(rule: Rule, operands: Sequence[Any], out: Any) -> Any:
    """Inside a formula, an operator becomes part of it."""
    if out is not None or not all(isinstance(x, (Value, Complex, *SCALARS)) for x in operands):
        raise DTypeError(
            f"{rule.name}: in a formula it takes device values and numbers, and no out; "
            "pass tensors to the formula as operands"
        )
    signature = rule.signature([_described(x) for x in operands])
    gives_weak = float_type().weak and all(map(_is_weak, operands))
    if gives_weak:
        signature = _in_double(signature, [dense((1,), dtype) for dtype in signature.outputs])
    if signature.compares:
        operands = [saturated(x, compute_type(signature.inputs[0])) for x in operands]
    values = [cast(x, compute_type(dtype)) for x, dtype in zip(operands, signature.inputs, strict=True)]
    results = tuple(_weakened(x) if gives_weak else x for x in Typed(signature)(*values))
    return results if signature.is_tuple else results[0]


def _on_one_runtime(name: str, operands: Sequence[Any], outs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    everything = with_weak_floats(Tensor._borrow(name, (*outs, *operands)))
    outs, operands = list(everything[: len(outs)]), everything[len(outs) :]
    for out in outs:
        check_on_device(out, name, "out")
    runtime = shared_runtime(name, everything)
    given = [x if isinstance(x, (Tensor, *SCALARS)) else upload(x, None, runtime, name, "an operand") for x in operands]
    return typed_if_alone(name, given, runtime), outs


def typed_if_alone(name: str, operands: list[Any], runtime: Runtime) -> list[Any]:
    """If there are only scalars, NumPy's become 0-d tensors, which keep their type as they do in `asarray`."""
    if not all(isinstance(x, SCALARS) for x in operands):
        return operands
    return [upload(x, None, runtime, name, "an operand") if isinstance(x, np.generic) else x for x in operands]


def _compares_with_one_number(rule: Rule, operands: Sequence[Any]) -> bool:
    numbers = [x for x in operands if isinstance(x, SCALARS)]
    described = [Scalar(scalar_type(x)) if isinstance(x, SCALARS) else x._layout for x in operands]
    return len(numbers) == 1 and not np.iscomplexobj(numbers[0]) and rule.signature(described).compares


def apply_binary(rule: Rule, a: Any, b: Any, in_place: bool = False) -> Any:
    """`apply`, with `a` for `out` if it is `in_place`. For `Tensor`'s operators, the shortest way to the plan."""
    if tracers:
        return apply(rule, (a, b), a if in_place else None)
    left: Any
    right: Any
    number: Any = None
    if type(a) in CLASSES and type(b) in CLASSES and b._runtime is a._runtime:
        tensors, left, right = [a, b], a._layout, b._layout
    elif type(a) in CLASSES and type(b) in NUMBER_CLASSES:
        tensors, left, right, number = [a], a._layout, type(b), b
    elif type(b) in CLASSES and type(a) in NUMBER_CLASSES:
        tensors, left, right, number = [b], type(a), b._layout, a
    else:
        return apply(rule, (a, b), a if in_place else None)
    if in_place:
        last = tensors[-1]._storage
        if a._storage.loan is not None or last.loan is not None or (last is a._storage and number is None):
            return apply(rule, (a, b), a)
        tensors.append(a)
    runtime = tensors[0]._runtime
    key: Any = rule, left, right, in_place, runtime
    planned = plans.get(key)
    if planned is None:
        if in_place:
            check_writable(a, rule.name)
        given = list(zip(parameters_of(emit_elementwise).values(), (rule, (a, b), (a,) * in_place), strict=True))
        planned = _apply.named(rule.name)._plan(runtime, tensors, {0: len(tensors) - 1} if in_place else {}, given)
        plans.add(key, planned, planned.executor.plan)
    try:
        numbers = () if number is None else planned.executor.convert((number,))
    except NumberOverflowError:
        return apply(rule, (a, b), a if in_place else None)
    return planned.run(tensors, numbers)


def apply(rule: Rule, operands: Sequence[Any], out: Any = None) -> Any:
    """The result, or a tuple of them. `out` may be a tuple too, with None for a result that gets new memory."""
    outs: Sequence[Any] = () if out is None else out if type(out) is tuple else (out,)
    is_usual = out is None or type(out) in CLASSES or all(x is None or type(x) in CLASSES for x in outs)
    for x in operands:
        if type(x) not in CLASSES and type(x) not in _NUMBERS:
            is_usual = False
    if not is_usual:
        if any(isinstance(x, Value | Complex) for x in operands):
            return _inline(rule, operands, out)
        operands, outs = _on_one_runtime(rule.name, operands, out if isinstance(out, tuple) else outs)
    run = _apply.named(rule.name)
    try:
        return run(rule, operands, outs) if outs else run(rule, operands)
    except NumberOverflowError:
        if not _compares_with_one_number(rule, operands):
            raise
    # An infinity compares with the elements as this number does.
    infinite = [(math.inf if x.real > 0 else -math.inf) if isinstance(x, SCALARS) else x for x in operands]
    return run(rule, infinite, outs)
