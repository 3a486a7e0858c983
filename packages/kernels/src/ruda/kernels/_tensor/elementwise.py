"""Applies a formula to tensors and scalars: broadcasting, `out=` and the plan cache."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core._dtypes import DOUBLE, SCALARS, SINGLE, DType, category, compute_type, float32, scalar_type
from ruda.core._errors import NumberOverflowError
from ruda.core._metadata import dense, expand, memory_order
from ruda.core._numbers import scalar_converter as scalar_converter
from ruda.core._shapes import broadcast_shapes
from ruda.kernels._runtime.array import shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.map import plan_maps
from ruda.kernels._skeletons.streams import Queue, Scalar
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import check_on_device, upload
from ruda.kernels._tensor.host import with_weak_floats
from ruda.kernels._tensor.signatures import Described, Rule, Signature, Typed
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels.dsl import Value
from ruda.kernels.dsl._complex import Complex, cast, from_members, members
from ruda.kernels.dsl._trace import float_type
from ruda.kernels.dsl._values import convert as convert_value
from ruda.kernels.dsl._values import own_type, saturated

_PLAIN = {type(number): Scalar(scalar_type(number)) for number in (False, 0, 0.0, 0j)}


class _Plan(NamedTuple):
    """`numbers` has the place of each scalar operand, and what prepares it for the launch."""

    launch: Queue
    layouts: list[Metadata]
    numbers: list[tuple[int, Callable[[Any], Any]]]
    is_tuple: bool
    compares: bool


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
    if _has_no_precision(operands) and any(out.dtype in SINGLE for out in given):
        signature = _in_double(signature, outs)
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
    launch = plan_maps(runtime, Typed(signature), layouts, inputs, in_place)
    return _Plan(launch, layouts, numbers, signature.is_tuple, signature.compares)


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
        raise DTypeError(f"{rule.name}: in a formula it takes device values and numbers, and no out; "
                         "pass tensors to the formula as operands")  # fmt: skip
    signature = rule.signature([_described(x) for x in operands])
    gives_weak = float_type().weak and all(map(_is_weak, operands))
    if gives_weak:
        signature = _in_double(signature, [dense((1,), dtype) for dtype in signature.outputs])
    if signature.compares:
        operands = [saturated(x, compute_type(signature.inputs[0])) for x in operands]
    values = [cast(x, compute_type(dtype)) for x, dtype in zip(operands, signature.inputs, strict=True)]
    results = tuple(_weakened(x) if gives_weak else x for x in Typed(signature)(*values))
    return results if signature.is_tuple else results[0]


def _on_one_runtime(name: str, operands: Sequence[Any], outs: Sequence[Any]) -> tuple[Runtime, list[Any], list[Any]]:
    everything = with_weak_floats(Tensor._borrow(name, (*outs, *operands)))
    outs, operands = list(everything[: len(outs)]), everything[len(outs) :]
    for out in outs:
        check_on_device(out, name)
    runtime = shared_runtime(name, everything)
    given = [x if isinstance(x, (Tensor, *SCALARS)) else upload(x, None, runtime, name, "an operand") for x in operands]
    return runtime, typed_if_alone(name, given, runtime), outs


def typed_if_alone(name: str, operands: list[Any], runtime: Runtime) -> list[Any]:
    """If there are only scalars, NumPy's become 0-d tensors, which keep their type as they do in `asarray`."""
    if not all(isinstance(x, SCALARS) for x in operands):
        return operands
    return [upload(x, None, runtime, name, "an operand") if isinstance(x, np.generic) else x for x in operands]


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
        try:
            arguments[place] = convert(arguments[place])
        except NumberOverflowError:
            number = arguments[place]
            if not plan.compares or len(plan.numbers) > 1 or np.iscomplexobj(number):
                raise
            # An infinity compares with the elements as this number does.
            return apply(rule, [(math.inf if number > 0 else -math.inf) if x is number else x for x in given], out)
    for place, layout in enumerate(plan.layouts):
        if arguments[place] is None:
            arguments[place] = Tensor._empty(runtime, layout)
        elif not in_place and arguments[place]._storage.faults:
            copying.unspoil(arguments[place])
    plan.launch(arguments, arguments)
    return tuple(arguments[: len(plan.layouts)]) if plan.is_tuple else arguments[0]
