"""Writing and accumulating by index, with the same bits every time."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, HALVES, SCALARS, DType, category, compute_type, float64, promote, scalar_type
from ruda.core.metadata import dense, expand, memory_order
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import upload
from ruda.kernels.dsl import Value, maximum, minimum, vector
from ruda.kernels.dsl.intrinsics import wrapping
from ruda.kernels.skeletons.indexing.scatter import Rounding, plan_scatter
from ruda.kernels.skeletons.indexing.selection import Selection
from ruda.kernels.skeletons.indexing.updates import Combine
from ruda.kernels.skeletons.map import plan_map, unchanged
from ruda.kernels.skeletons.steps import Step, in_order, picking, shifted, through_scratch
from ruda.kernels.skeletons.streams import as_parts
from ruda.prim import _selections
from ruda.prim._encodings import ScaledProduct
from ruda.prim._gathering import Select
from ruda.prim._plans import PLANS, hashable

_REDUCTIONS: dict[str, Combine | None] = {
    "assign": None, "add": wrapping(operator.add), "mul": wrapping(operator.mul), "min": minimum, "max": maximum,
}  # fmt: skip
_ROUNDINGS: dict[str, Rounding] = {"add": "sum", "mul": ScaledProduct()}
# With this many updates for each element, a CPU sums in a float64 copy of the target.
_CROWDED = 16
_FEW = 128
# With fewer updates than one for this many halves, a table of totals takes less memory than a float32 copy.
_SPARSE = 8
_MOST_COPIES, _LEAST_SHARE = 8, 2**15


def _complex_product(a: Value, b: Value) -> Value:
    return vector([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])


def _working_type(runtime: Runtime, target: Metadata, updates: int, reduce: str) -> DType:
    """A wider copy of the target is the fastest way to precision, if the updates are many enough to pay for it."""
    is_serial = runtime.schedule == "cpu" and runtime.limits.float64
    if reduce == "add" and category(target.dtype) >= 2 and is_serial and updates >= _CROWDED * target.size + _FEW:
        return promote(target.dtype, float64)
    return compute_type(target.dtype) if reduce in ("add", "mul") and _SPARSE * updates >= target.size else target.dtype


def _fitted(name: str, what: str, source: Metadata, shape: tuple[int, ...]) -> Metadata:
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
    try:
        return expand(source, shape)
    except ShapeError:
        raise ShapeError(f"{name}: {what} has shape {source.shape}, but the indices select {shape}") from None


def _plan_in_place(runtime: Runtime, selection: Selection, source: Metadata, reduce: str, distinct: bool) -> Step:
    dtype, op = selection.array.dtype, _REDUCTIONS[reduce]
    rounding = _ROUNDINGS.get(reduce) if category(dtype) >= 2 else None
    plan = functools.partial(plan_scatter, runtime, rounding=rounding, distinct=distinct)
    if dtype not in COMPLEX_PART:
        return plan(selection, source, op)
    in_pairs = reduce == "mul"
    step = plan(selection.in_parts(), as_parts(source), _complex_product if in_pairs else op, in_pairs=in_pairs)
    return lambda arrays: step((*(x._view(as_parts(x._meta)) for x in arrays[:2]), *arrays[2:]))


def _plan_in_copies(runtime: Runtime, selection: Selection, target: Metadata, source: Metadata, copies: int) -> Step:
    """Each core adds its share of the updates to a copy of its own. Adding −0 changes nothing, not even a sign."""
    wide, every = selection.array, dense((copies * target.size,), selection.array.dtype)
    clear, widen = plan_map(runtime, lambda: -0.0, every, []), plan_map(runtime, unchanged, wide, [target])
    join = plan_map(runtime, _total, target, [wide._replace(offset=copy * wide.size) for copy in range(copies)])
    join_copies = picking(shifted(join, {1 + copy: copy * wide.size for copy in range(copies)}), 0, *[1] * copies)
    scatter = plan_scatter(runtime, selection, source, operator.add, copies=copies)
    return through_scratch(runtime, scatter, 0, every, in_order(clear, widen), join_copies)


def _total(*terms: Value) -> Value:
    return functools.reduce(operator.add, terms)


def plan_writing(
    runtime: Runtime, name: str, select: Callable[[Metadata], Selection], target: Metadata, source: Metadata,
    reduce: str, what: str = "source", distinct: bool = False,
) -> Step:  # fmt: skip
    """`select` gives the selection from a layout of the target. The step takes `[target, source, *indices]`."""
    selection = select(target)
    source = _fitted(name, what, source, selection.shape)
    if target.dtype in COMPLEX_PART and reduce in ("min", "max"):
        raise DTypeError(f'{name}: x is {target.dtype}, and complex numbers have no order for reduce="{reduce}"')
    working = _working_type(runtime, target, source.size, reduce)
    if working == target.dtype or distinct or not (source.size and target.size):
        return _plan_in_place(runtime, selection, source, reduce, distinct)
    wide = dense(target.shape, working, memory_order(target))
    copies = min(runtime.limits.compute_units, _MOST_COPIES)
    if working == float64 and source.size >= copies * max(_CROWDED * target.size, _LEAST_SHARE):
        return _plan_in_copies(runtime, select(wide), target, source, copies)
    casts = plan_map(runtime, unchanged, wide, [target]), plan_map(runtime, unchanged, target, [wide])
    return through_scratch(runtime, _plan_in_place(runtime, select(wide), source, reduce, distinct), 0, wide, *casts)


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, name: str, select: Select, target: Metadata, indices: Metadata, source: Metadata,
    axis: int | None, reduce: str,
) -> Step:  # fmt: skip
    return plan_writing(runtime, name, lambda layout: select(name, layout, axis, indices), target, source, reduce)


def as_source(name: str, what: str, x: Tensor, given: Any, reduce: str, casts: bool) -> Tensor:
    """`given` in the type that updates `x`. Only if it `casts` may that lose a fraction.

    Python's numbers do not go by way of float32.
    """
    # Sums and products of halves are rounded only at the end.
    keeps_precision = x.dtype in HALVES and reduce in ("add", "mul")
    wanted = compute_type(x.dtype) if keeps_precision else x.dtype
    if isinstance(given, SCALARS):
        own, tensor = scalar_type(given), Tensor._empty(x._runtime, dense((), wanted))
    elif isinstance(given, list | tuple):
        tensor = upload(given, wanted, x._runtime, name, what)
        own = scalar_type(np.asarray(given).item(0)) if tensor.size else wanted
    else:
        tensor = tensors(name, **{"x": x, what: given})[1]
        own = tensor.dtype
    if category(own) > category(x.dtype) and (own in COMPLEX_PART or not casts):
        raise DTypeError(f"{name}: {what} is {own}, which x, of {x.dtype}, cannot hold; cast one with astype")
    if isinstance(given, SCALARS):
        copying.fill(tensor, given, name)
    return tensor if tensor.dtype == wanted or keeps_precision else tensor.astype(wanted)


def _check_out(name: str, x: Tensor, out: Tensor) -> None:
    if out.shape != x.shape:
        raise ShapeError(f"{name}: out has shape {out.shape}, but must have that of x, {x.shape}")
    if category(x.dtype) > category(out.dtype):
        raise DTypeError(f"{name}: the result is {x.dtype}, which cannot be stored in out, of {out.dtype}")
    copying.check_writable(out, name)


def _scatter(name: str, select: Select, operands: Sequence[Any], axis: int | None, reduce: str) -> Tensor:
    x, indices, source, out = operands
    if isinstance(source, (*SCALARS, list, tuple)):
        x, indices, out = tensors(name, x=x, indices=_selections.as_indices(indices), out=out)
    else:
        x, indices, source, out = tensors(name, x=x, indices=_selections.as_indices(indices), source=source, out=out)
    if out is not None:
        _check_out(name, x, out)
    x._runtime._check_size(name, x._layout)
    source = as_source(name, "source", x, source, reduce, casts=False)
    if out is not None and out.dtype == x.dtype and (axis is not None or x.ndim == 1):
        result: Tensor = out
        indices, source = (each.copy() if copying.shares_memory(out, each) else each for each in (indices, source))
    else:
        result = Tensor._empty(x._runtime, dense(x.shape, x.dtype, None if axis is None else memory_order(x._layout)))
    target = result.reshape(-1) if axis is None else result
    step = _plan(x._runtime, name, select, target._layout, indices._layout, source._layout, hashable(axis), reduce)
    if not copying.same_elements(result, x):
        copying.write(result, copying.apart_from(result, x))
    step((target, source, indices))
    return result if out is None or out is result else copying.write(out, result)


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
