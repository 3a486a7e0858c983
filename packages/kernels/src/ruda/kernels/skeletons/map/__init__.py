"""The map skeleton: a formula applied at every position of arrays of one shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.core import DTypeError
from ruda.core.dtypes import UNSIGNED, DType, category, compute_type, scalar_type
from ruda.core.metadata import dense, expand, memory_order, reshape
from ruda.kernels.dsl import Value
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.map import cpu, gpu
from ruda.kernels.skeletons.map.problem import Operands
from ruda.kernels.skeletons.streams import Position, Source, as_bits

__all__ = [
    "FusedMap",
    "Position",
    "as_element",
    "as_input",
    "copied",
    "emit_copy",
    "emit_fill",
    "emit_map",
    "reshaped",
    "unchanged",
]


def unchanged(value: Value) -> Value:
    """The formula of a copy."""
    return value


def emit_map(plan: Builder, formula: Callable[..., Any], out: Ref | Sequence[Ref], inputs: Sequence[Source]) -> None:
    """`out = formula(*inputs)`, with the inputs broadcast. For several outputs of one shape, it gives a tuple.

    An element's inputs are all read before its outputs are written, so an output may be an input.
    """
    outputs = [out] if isinstance(out, Ref) else out
    spread = [expand(x, outputs[0].shape, plan.name) if isinstance(x, Ref) else x for x in inputs]
    if plan.is_dry:
        plan.note_map(formula, outputs, spread)
    else:
        (cpu if plan.runtime.schedule == "cpu" else gpu).emit(plan, Operands(formula, outputs, spread))


@dataclass(frozen=True)
class FusedMap:
    """A map over an operator's result, which a graph hands to an operator that has a parameter of this type.

    The operator then gives `formula(result, *operands)` as `dtype`, in the layout that its result would have had. The
    `operands` have the result's shape, with any strides. They, the result and `dtype` are floats of one compute type.
    `formula` is a struct that may hold run-time arguments, and takes vectors and scalars in any mix.
    """

    formula: Callable[..., Value]
    operands: tuple[Ref, ...]
    dtype: DType

    def emit(self, plan: Builder, result: Ref) -> Ref:
        """Apply it in a launch of its own, for an algorithm that cannot fuse it. `result` may be overwritten."""
        out = result if result.dtype == self.dtype else plan.empty_like(result, self.dtype)
        emit_map(plan, self.formula, out, [result, *self.operands])
        return out


def emit_copy(plan: Builder, target: Ref, source: Ref) -> None:
    """Broadcast and cast `source` into `target`."""
    # A graph fuses values, and not their bits.
    if target.dtype == source.dtype and not plan.is_dry:
        target, source = as_bits(target), as_bits(source)
    emit_map(plan, unchanged, target, [source])


def copied(plan: Builder, x: Ref, dtype: DType | None = None, order: Sequence[int] | None = None) -> Ref:
    """A dense copy of `x` as `dtype`. `order` lists its axes from the slowest, and by default is that of `x`."""
    copy = plan.empty(dense(x.shape, x.dtype if dtype is None else dtype, memory_order(x) if order is None else order))
    emit_copy(plan, copy, x)
    return copy


def reshaped(plan: Builder, x: Ref, shape: tuple[int, ...]) -> Ref:
    """The elements of `x`, in row-major order, in another shape: a view if there is one, and else a copy."""
    return reshape(x, shape) or copied(plan, x, order=range(x.ndim)).view(dense(shape, x.dtype))


def _fitted(name: str, value: Scalar | complex, dtype: DType) -> Scalar:
    number = value if isinstance(value, Scalar) else Scalar.of(value, scalar_type(value))

    def refuse(given: complex) -> None:
        raise DTypeError(f"{name}: {given!r} does not fit {dtype}; take .real first")

    if category(number.dtype) == 3 and category(dtype) in (1, 2):
        number = number.map(refuse)
    return number.to(dtype, name)


def as_element(plan: Builder, value: Scalar | complex, dtype: DType) -> Scalar:
    """The bits of `value` as a `dtype`, to store through `as_bits`. A number that does not fit is an error."""
    bits = UNSIGNED.get(dtype.itemsize, dtype)
    return _fitted(plan.name, value, dtype).map(lambda fitting: np.array(fitting, dtype).view(bits).item(), bits)


def as_input(plan: Builder, value: Scalar | complex, dtype: DType) -> Scalar:
    """`value` as a formula would load it from an array of `dtype`. A number that does not fit is an error."""
    return _fitted(plan.name, value, dtype)._replace(dtype=compute_type(dtype))


def emit_fill(plan: Builder, target: Ref, value: Scalar | complex) -> None:
    """Set every element of `target`. A number that does not fit its type is an error."""
    if plan.is_dry:
        emit_map(plan, unchanged, target, [as_input(plan, value, target.dtype)])
    else:
        emit_map(plan, unchanged, as_bits(target), [as_element(plan, value, target.dtype)])
