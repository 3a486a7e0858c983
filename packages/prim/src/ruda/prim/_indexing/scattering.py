"""Writing and accumulating by index, with the same bits every time."""

from collections.abc import Callable
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import COMPLEX_PART, HALVES, DType, category, compute_type, float32, float64, promote, scalar_type
from ruda.core.metadata import dense, expand, memory_order
from ruda.kernels import Tensor, TensorLike, asarray, operator, tensors
from ruda.kernels.dsl import Value, maximum, minimum, vector
from ruda.kernels.dsl.intrinsics import wrapping
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons.fold import Monoid, emit_fold
from ruda.kernels.skeletons.indexing import Reduction, Selection, emit_scatter, wants_wider_copy
from ruda.kernels.skeletons.map import copied, emit_copy, emit_fill, reshaped
from ruda.kernels.skeletons.streams import as_parts
from ruda.prim._encodings import ScaledProduct
from ruda.prim._errors import blaming
from ruda.prim._indexing.selections import Select, along_axis, as_indices, of_slices

_REDUCTIONS = {
    "assign": Reduction(None),
    "add": Reduction(wrapping(add), "sum"),
    "mul": Reduction(wrapping(mul), ScaledProduct()),
    "min": Reduction(minimum),
    "max": Reduction(maximum),
}
# With this many updates for each element, a CPU sums in a float64 copy of the target.
_CROWDED = 16
_FEW = 128
_MOST_COPIES, _LEAST_SHARE = 8, 2**15
# So many doubles add up within 1e-12 with no compensation.
_LONGEST_CHAIN = 2**12


def _complex_product(a: Value, b: Value) -> Value:
    return vector([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])


def _working_type(plan: Builder, selection: Selection, source: Ref, reduce: str) -> DType:
    """A wider copy of the target is the fastest way to precision, if the updates are many enough to pay for it."""
    target, updates = selection.array, source.size
    is_serial = plan.runtime.schedule == "cpu" and plan.runtime.limits.float64
    if reduce == "add" and category(target.dtype) >= 2 and is_serial and updates >= _CROWDED * target.size + _FEW:
        return promote(target.dtype, float64)
    is_rounded = target.dtype in HALVES and reduce in ("add", "mul") and updates
    return float32 if is_rounded and wants_wider_copy(plan, selection, source, _REDUCTIONS[reduce]) else target.dtype


class Update(NamedTuple):
    """How a source is combined with its target, and what errors call it.

    Only if it `casts` may the source lose a fraction. `distinct` promises that no element is selected twice.
    """

    reduce: str
    what: str = "source"
    casts: bool = False
    distinct: bool = False

    def source_type(self, target: DType) -> DType:
        """Sums and products of halves are rounded only at the end."""
        return compute_type(target) if self.reduce in ("add", "mul") else target

    def check_type(self, name: str, source: DType, target: DType) -> None:
        if category(source) > category(target) and (source in COMPLEX_PART or not self.casts):
            raise DTypeError(
                f"{name}: {self.what} is {source}, which x, of {target}, cannot hold; cast one with astype"
            )

    def upload(self, name: str, numbers: list[Any] | tuple[Any, ...], x: Tensor) -> Tensor:
        """Python's numbers go straight to the type that updates `x`, not by way of float32."""
        with blaming(name, self.what):
            source = asarray(numbers, self.source_type(x.dtype), runtime=x.runtime)
        if source.size:
            self.check_type(name, scalar_type(np.asarray(numbers).item(0)), x.dtype)
        return source

    def emit_source(self, plan: Builder, given: Ref | Scalar, target: DType) -> Ref:
        """`given` as an array of a type that updates `target`."""
        self.check_type(plan.name, given.dtype, target)
        wanted = self.source_type(target)
        if isinstance(given, Scalar):
            source = plan.empty(dense((), wanted))
            emit_fill(plan, source, given)
            return source
        return given if given.dtype == wanted or wanted != target else copied(plan, given, wanted)


def _fitted(name: str, what: str, source: Ref, shape: tuple[int, ...]) -> Ref:
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source._replace(shape=source.shape[1:], strides=source.strides[1:])
    try:
        return expand(source, shape)
    except ShapeError:
        raise ShapeError(f"{name}: {what} has shape {source.shape}, but the indices select {shape}") from None


def _emit_in_place(plan: Builder, selection: Selection, source: Ref, update: Update) -> None:
    dtype, reduction = selection.array.dtype, _REDUCTIONS[update.reduce]
    if category(dtype) < 2:
        reduction = reduction._replace(rounding=None)
    if dtype in COMPLEX_PART:
        selection, source = selection.in_parts(), as_parts(source)
        if update.reduce == "mul":
            reduction = reduction._replace(op=_complex_product, in_pairs=True)
    emit_scatter(plan, selection, source, reduction, distinct=update.distinct)


def _emit_in_copies(plan: Builder, select: Callable[[Ref], Selection], target: Ref, source: Ref, copies: int) -> None:
    """Each share of the updates is added to a float64 copy of its own. Adding −0 changes not even a sign."""
    every = plan.empty(dense((copies * target.size,), float64))
    wide = every.view(dense(target.shape, float64, memory_order(target)))
    emit_fill(plan, every, -0.0)
    emit_copy(plan, wide, target)
    emit_scatter(plan, select(wide), source, Reduction(add), copies=copies)
    stacked = wide._replace(shape=(copies, *wide.shape), strides=(wide.size, *wide.strides))
    emit_fold(plan, Monoid((float64,), (-0.0,), add, float64), [stacked], target, [0])


def emit_writing(
    plan: Builder, select: Callable[[Ref], Selection], target: Ref, given: Ref | Scalar, update: Update
) -> None:
    """Update the elements that `select` picks from `target`, or from a copy of it."""
    source, selection = update.emit_source(plan, given, target.dtype), select(target)
    source, reduce = _fitted(plan.name, update.what, source, selection.shape), update.reduce
    if target.dtype in COMPLEX_PART and reduce in ("min", "max"):
        raise DTypeError(f'{plan.name}: x is {target.dtype}, and complex numbers have no order for reduce="{reduce}"')
    working = _working_type(plan, selection, source, reduce)
    copies = min(plan.runtime.limits.compute_units, _MOST_COPIES)
    is_few_doubles = target.dtype == float64 and 0 < 4 * target.size <= _LONGEST_CHAIN and source.size >= _LEAST_SHARE
    if is_few_doubles and reduce == "add" and plan.runtime.schedule == "cpu" and not update.distinct:
        _emit_in_copies(plan, select, target, source, -(-source.size // _LONGEST_CHAIN))
    elif working == target.dtype or update.distinct or not (source.size and target.size):
        _emit_in_place(plan, selection, source, update)
    elif working == float64 and source.size >= copies * max(_CROWDED * target.size, _LEAST_SHARE):
        _emit_in_copies(plan, select, target, source, copies)
    else:
        wide = copied(plan, target, working)
        _emit_in_place(plan, select(wide), source, update)
        emit_copy(plan, target, wide)


@operator(in_place=True)
def _scatter(
    plan: Builder, x: Ref, indices: Ref, source: Ref | Scalar, out: Out | None, axis: Any, how: tuple[Select, Any]
) -> Ref:
    name, (select, reduce) = plan.name, how
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise OptionError(f"{name}: reduce must be one of {', '.join(map(repr, _REDUCTIONS))}, got {reduce!r}")
    if out is not None and out.shape != x.shape:
        raise ShapeError(f"{name}: out has shape {out.shape}, but must have that of x, {x.shape}")
    if out is not None and category(x.dtype) > category(out.dtype):
        raise DTypeError(f"{name}: the result is {x.dtype}, which cannot be stored in out, of {out.dtype}")
    if out is not None and out.dtype == x.dtype and (axis is not None or x.ndim == 1):
        result = out
        indices = copied(plan, out) if indices == out else indices
        source = copied(plan, out) if out == source else source
    else:
        result = plan.empty(dense(x.shape, x.dtype, None if axis is None else memory_order(x)))
    if result != x:
        emit_copy(plan, result, x)
    target = reshaped(plan, result, (x.size,)) if axis is None else result
    emit_writing(plan, lambda array: select(name, array, axis, indices), target, source, Update(reduce))
    if out is not None and out != result:
        emit_copy(plan, out, result)
    return out or result


def _run(name: str, operands: tuple[Any, ...], axis: int | None, select: Select, reduce: str) -> Tensor:
    x, indices, source, out = operands
    indices = as_indices(indices)
    if isinstance(source, list | tuple):
        x, indices, out = tensors(name, x=x, indices=indices, out=out)
        source = Update(reduce).upload(name, source, x)
    return _scatter.named(name)(x, indices, source, out, axis, (select, reduce))


def scatter(
    x: TensorLike,
    indices: TensorLike,
    source: TensorLike,
    axis: int | None,
    *,
    reduce: str = "assign",
    out: TensorLike | None = None,
) -> Tensor:
    """`x` with `source` put where `take_along_axis(x, indices, axis)` would read. `out=x` writes in place.

    With "assign" the last of equal indices wins. "add", "mul", "min" and "max" combine them all with what is there.
    If an index is out of range, nothing is put, and the next read or `synchronize` raises IndexError.

    `source` broadcasts, and is cast to the type of `x`, but cannot be of a higher category. "min" and "max" give NaN if
    any term is. Repeated indices give the same bits every time. A sum of floats is within about 1e-5 of the sum of its
    terms' sizes, or 1e-12 in float64, however many go to one element. In place, time and memory follow the number of
    updates: about 5 bytes of scratch for each on a CPU, and 28 on a GPU.

    >>> scatter([0, 0, 0], [0, 2, 0, 0], [1, 2, 4, 8], 0, reduce="add").numpy().tolist()
    [13, 0, 2]
    """
    return _run("scatter", (x, indices, source, out), axis, along_axis, reduce)


def index_add(
    x: TensorLike, indices: TensorLike, source: TensorLike, axis: int | None, *, out: TensorLike | None = None
) -> Tensor:
    """`x` with the slices of `source` added where `take(x, indices, axis)` would read. `out=x` writes in place.

    >>> index_add([[0, 0], [0, 0]], [1, 1], [[1, 2], [10, 20]], 0).numpy().tolist()
    [[0, 0], [11, 22]]
    """
    return _run("index_add", (x, indices, source, out), axis, of_slices, "add")
