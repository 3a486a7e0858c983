"""Writing and accumulating by index, with the same bits every time."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core._dtypes import COMPLEX_PART, HALVES, SCALARS, DType, category, compute_type, float64, scalar_type
from ruda.core._metadata import dense, expand, memory_order
from ruda.kernels import Runtime, Tensor
from ruda.kernels._skeletons.indexing.scatter import plan_scatter
from ruda.kernels._skeletons.indexing.selection import Selection, in_parts
from ruda.kernels._skeletons.indexing.updates import Combine
from ruda.kernels._skeletons.map import plan_map, unchanged
from ruda.kernels._skeletons.steps import Step, through_scratch
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import TensorLike, tensors, upload
from ruda.kernels.dsl import Value, maximum, minimum, vector
from ruda.prim import _selections
from ruda.prim._gathering import Select
from ruda.prim._plans import PLANS, hashable

_REDUCTIONS: dict[str, Combine | None] = {
    "assign": None, "add": operator.add, "mul": operator.mul, "min": minimum, "max": maximum,
}  # fmt: skip
# With this many updates for each element, a sum that takes them one by one needs more than float32.
_CROWDED = 64


def _complex_product(a: Value, b: Value) -> Value:
    return vector([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])


def _working_type(runtime: Runtime, target: Metadata, updates: int, reduce: str) -> DType:
    is_serial = runtime.schedule == "cpu" and runtime.limits.float64
    if reduce == "add" and category(target.dtype) == 2 and is_serial and updates >= _CROWDED * target.size:
        return float64
    return compute_type(target.dtype) if reduce in ("add", "mul") else target.dtype


def _fitted(name: str, what: str, source: Metadata, shape: tuple[int, ...]) -> Metadata:
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
    try:
        return expand(source, shape)
    except ShapeError:
        raise ShapeError(f"{name}: {what} has shape {source.shape}, but the indices select {shape}") from None


def plan_writing(
    runtime: Runtime, name: str, select: Any, target: Metadata, source: Metadata, reduce: str,
    what: str = "source", distinct: bool = False,
) -> Step:  # fmt: skip
    """`select` gives the selection from a layout of the target. The step takes `[target, source, *indices]`."""
    selection: Selection = select(target)
    source, op = _fitted(name, what, source, selection.shape), _REDUCTIONS[reduce]
    if target.dtype in COMPLEX_PART:
        if reduce in ("min", "max"):
            raise DTypeError(f'{name}: x is {target.dtype}, and complex numbers have no order for reduce="{reduce}"')
        op, in_pairs = (_complex_product, True) if reduce == "mul" else (op, False)
        step = plan_scatter(runtime, selection.in_parts(), in_parts(source), op, distinct=distinct, in_pairs=in_pairs)
        return lambda arrays: step((arrays[0].real, arrays[1].real, *arrays[2:]))
    working = _working_type(runtime, target, source.size, reduce)
    if working == target.dtype or distinct or not (source.size and target.size):
        return plan_scatter(runtime, selection, source, op, distinct=distinct)
    wide = dense(target.shape, working, memory_order(target))
    casts = plan_map(runtime, unchanged, wide, [target]), plan_map(runtime, unchanged, target, [wide])
    return through_scratch(runtime, plan_scatter(runtime, select(wide), source, op), 0, wide, *casts)


def source_type(x: DType, source: DType, reduce: str) -> DType:
    """What the source is cast to first. Sums and products of halves take it as it is, to round only once."""
    return source if x in HALVES and reduce in ("add", "mul") else x


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, name: str, select: Select, target: Metadata, indices: Metadata, source: Metadata,
    axis: int | None, reduce: str,
) -> Step:  # fmt: skip
    return plan_writing(runtime, name, lambda layout: select(name, layout, axis, indices), target, source, reduce)


def check_source(name: str, what: str, x: DType, source: DType) -> None:
    if category(source) > category(x):
        raise DTypeError(f"{name}: {what} is {source}, which x, of {x}, cannot hold; cast one with astype")


def as_source(name: str, what: str, x: Tensor, source: Any, reduce: str) -> Tensor:
    """A scalar is weak: it goes straight to the type of `x`."""
    if isinstance(source, SCALARS):
        number = Tensor._empty(x._runtime, dense((), source_type(x.dtype, compute_type(x.dtype), reduce)))
        copying.fill(number, source)
        return number
    if isinstance(source, list | tuple):
        return upload(source, source_type(x.dtype, compute_type(x.dtype), reduce), x._runtime, name, what)
    wanted = source_type(x.dtype, source.dtype, reduce)
    return source if wanted == source.dtype else source.astype(wanted)  # type: ignore[no-any-return]


def _scatter(name: str, select: Select, given: Sequence[Any], axis: int | None, reduce: str) -> Tensor:
    x, indices, source, out = given
    is_scalar = isinstance(source, SCALARS)
    operands = {"x": x, "indices": _selections.as_indices(indices), "out": out} | (
        {} if is_scalar else {"source": source}
    )
    x, indices, out, *rest = tensors(name, **operands)
    check_source(name, "source", x.dtype, scalar_type(source) if is_scalar else rest[0].dtype)
    if out is not None:
        if out.shape != x.shape:
            raise ShapeError(f"{name}: out has shape {out.shape}, but must have that of x, {x.shape}")
        if category(x.dtype) > category(out.dtype):
            raise DTypeError(f"{name}: the result is {x.dtype}, which cannot be stored in out, of {out.dtype}")
        copying.check_writable(out, name)
    if not (is_scalar or (isinstance(source, list | tuple) and rest[0].dtype != x.dtype)):
        source = rest[0]
    source = as_source(name, "source", x, source, reduce)

    is_direct = out is not None and out.dtype == x.dtype and (axis is not None or x.ndim == 1)
    order = None if axis is None else memory_order(x._layout)
    result = out if is_direct else Tensor._empty(x._runtime, dense(x.shape, x.dtype, order))
    if is_direct:
        indices, source = (each.copy() if copying.shares_memory(out, each) else each for each in (indices, source))
    target = result.reshape(-1) if axis is None else result
    step = _plan(x._runtime, name, select, target._layout, indices._layout, source._layout, hashable(axis), reduce)
    if not copying.same_elements(result, x):
        copying.write(result, copying.apart_from(result, x))
    step((target, source, indices))
    return result if out is None or is_direct else copying.write(out, result)


def scatter(
    x: TensorLike, indices: TensorLike, source: TensorLike, axis: int | None, *,
    reduce: str = "assign", out: TensorLike | None = None,
) -> Tensor:  # fmt: skip
    """`x` with `source` put where `take_along_axis(x, indices, axis)` would read. `out=x` writes in place.

    With "assign" the last of equal indices wins. "add", "mul", "min" and "max" combine them all with what is there.
    If an index is out of range, nothing is put, and the next read or `synchronize` raises IndexError.

    >>> scatter([0, 0, 0], [0, 2, 0, 0], [1, 2, 4, 8], 0, reduce="add").numpy().tolist()
    [13, 0, 2]
    """
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise OptionError(f"scatter: reduce must be one of {', '.join(map(repr, _REDUCTIONS))}, got {reduce!r}")
    return _scatter("scatter", _selections.along_axis, (x, indices, source, out), axis, reduce)


def index_add(
    x: TensorLike, indices: TensorLike, source: TensorLike, axis: int | None, *, out: TensorLike | None = None
) -> Tensor:
    """`x` with the slices of `source` added where `take(x, indices, axis)` would read. `out=x` writes in place.

    >>> index_add([[0, 0], [0, 0]], [1, 1], [[1, 2], [10, 20]], 0).numpy().tolist()
    [[0, 0], [11, 22]]
    """
    return _scatter("index_add", _selections.of_slices, (x, indices, source, out), axis, "add")
