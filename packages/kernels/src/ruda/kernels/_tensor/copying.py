"""Copies, casts and fills."""

from __future__ import annotations

from collections.abc import Sequence

from ruda.core import DTypeError
from ruda.core.dtypes import COMPLEX_PART, DType, bool_
from ruda.core.metadata import expand
from ruda.kernels._tensor.operator import operator
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons.map import copied, emit_copy, emit_fill


def _check_cast(source: DType, target: DType) -> None:
    if source in COMPLEX_PART and target not in COMPLEX_PART and target != bool_:
        raise DTypeError(f"cast: {source} to {target} would lose the imaginary part; take .real first")


@operator(name="assignment", in_place=True)
def assign(plan: Builder, target: Out, source: Ref | Scalar) -> Ref:
    """Broadcast and cast `source` into `target`."""
    if isinstance(source, Scalar):
        emit_fill(plan, target, source)
        return target
    _check_cast(source.dtype, target.dtype)
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
    if source != target:
        emit_copy(plan, target, expand(source, target.shape, plan.name))
    return target


@operator
def copy(plan: Builder, x: Ref, dtype: DType | None = None, order: Sequence[int] | None = None) -> Ref:
    """A dense copy, by default with the axes of `x` in the same order in memory."""
    _check_cast(x.dtype, x.dtype if dtype is None else dtype)
    return copied(plan, x, dtype, order)
