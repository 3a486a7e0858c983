"""Writing and accumulating by index. Each operator works in place, at a cost that follows the indices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.dtypes import DType, bool_, category, compute_type, int32, int64
from ruda.core.metadata import dense, is_dense, reshape
from ruda.kernels import Tensor, zeros
from ruda.kernels.storage import shares_memory
from ruda.torch._aten.indexing import cropped, signed, unsigned
from ruda.torch._aten.memory import as_element
from ruda.torch._aten.pointwise import fill_value
from ruda.torch._aten.reductions import axis_of, lifted, positions
from ruda.torch._dispatch import native
from ruda.torch._layouts import Rule, Shape, contiguous, empty_tensor, like
from ruda.torch._tensors import viewed

_SCATTERS = {"assign": "assign", "add": "add", "multiply": "mul"}
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min", "max": "max", "min": "min"}
# A mean is taken in a compact copy of the chosen elements, if those are less than this part of the tensor.
_SPARSE = 1 / 16


def _in_place(
    name: str, *overloads: str, layout: Rule = contiguous
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a function that writes to its first operand as `name_`, and as `name` on a copy."""

    def decorate(write: Callable[..., None]) -> Callable[..., None]:
        def on_copy(x: Tensor, *arguments: Any) -> Tensor:
            result = empty_tensor(dense(x.shape, x.dtype, layout(x.shape, [x])))
            result[...] = x
            write(result, *arguments)
            return result

        for overload in overloads or ("default",):
            native(f"{name}_.{overload}")(write)
            native(f"{name}.{overload}", layout)(on_copy)
        return write

    return decorate


def _kept_if_dense(shape: Shape, arguments: Sequence[Any]) -> Sequence[int]:
    order = like(0)(shape, arguments)
    return order if is_dense(arguments[0].layout, order) else range(len(shape))


def _check_type(x: Tensor, source: Tensor) -> None:
    if source.dtype != x.dtype:
        raise DTypeError(f"the source is {source.dtype}, but must have the tensor's type, {x.dtype}")


def _chosen(reduce: str, choices: dict[str, str]) -> str:
    if reduce not in choices:
        raise OptionError(f"reduce must be one of {', '.join(map(repr, choices))}, got {reduce!r}")
    return choices[reduce]


def _unexpanded(x: Tensor, keep: int | None = None) -> Tensor:
    """`x` without its repeats along any axis but one."""
    return x[tuple(slice(None if stride or axis == keep else 1) for axis, stride in enumerate(x.strides))]


def _by_elements(x: Tensor, dim: int, index: Tensor, source: Any) -> tuple[Tensor, Tensor, Any, int]:
    """The first arguments of `prim.scatter`."""
    axis, places = axis_of(x, dim), unsigned(index)
    if isinstance(source, Tensor):
        _check_type(x, source)
    values = cropped(lifted(source), places.shape) if isinstance(source, Tensor) else as_element(source, x.dtype)
    return cropped(lifted(x), places.shape, axis), places, values, axis


def _vector(index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise ShapeError(f"the index must be a vector, but its shape is {index.shape}")
    return lifted(index)


def _by_slices(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first arguments of `prim.index_add`."""
    _check_type(x, source)
    axis, x, places, source = axis_of(x, dim), lifted(x), unsigned(_vector(index)), lifted(source)
    if source.shape != (shape := (*x.shape[:axis], places.size, *x.shape[axis + 1 :])):
        raise ShapeError(f"the source has shape {source.shape}, but the index selects {shape}")
    return x, places, source, axis


@_in_place("scatter", "src", "value", "reduce", "value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "assign") -> None:
    axis_of(x, dim)
    if index.size:
        target, *rest = _by_elements(x, dim, index, source)
        prim.scatter(target, *rest, reduce=_chosen(reduce, _SCATTERS), out=target)  # type: ignore[arg-type]


_in_place("scatter_add")(functools.partial(scatter, reduce="add"))


@_in_place("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    x, places, source, axis = _by_slices(x, dim, index, source)
    prim.index_put(x, (*[slice(None)] * axis, places), source)


@_in_place("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> None:
    x, places, source, axis = _by_slices(x, dim, index, source)
    if alpha != 1:
        source = source.astype(compute_type(x.dtype)) * as_element(alpha, x.dtype)
    prim.index_add(x, places, source, axis, out=x)


@_in_place("index_fill", "int_Scalar", "int_Tensor", layout=_kept_if_dense)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> None:
    key = (*[slice(None)] * axis_of(x, dim), signed(_vector(index)))
    prim.index_put(lifted(x), key, fill_value(value, x.dtype))


def _identity(dtype: DType, reduce: str) -> Any:
    if reduce not in ("max", "min") or dtype == bool_:
        return reduce in ("mul", "min")
    ends = (-math.inf, math.inf) if category(dtype) > 1 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return ends[reduce == "min"]


def _average(x: Tensor, places: Tensor, source: Tensor, axis: int, include_self: bool) -> None:
    sums = x if compute_type(x.dtype) == x.dtype else x.astype(compute_type(x.dtype))
    if not include_self:
        prim.scatter(sums, places, False, axis, out=sums)
    prim.scatter(sums, places, source, axis, reduce="add", out=sums)
    shape = (*places.shape[:axis], x.shape[axis], *places.shape[axis + 1 :])
    counts = zeros(shape, int32 if places.shape[axis] < 2**31 - 1 else int64, runtime=x.runtime)
    prim.scatter(counts, places, 1, axis, reduce="add", out=counts)
    (prim.add if include_self else prim.maximum)(counts, 1, out=counts)
    (prim.floor_divide if category(x.dtype) < 2 else prim.divide)(sums, counts, out=x)


def _average_few(x: Tensor, places: Tensor, source: Tensor, axis: int, include_self: bool) -> None:
    """Equal indices share the slot of the compact copy at which the first of them stands when they are sorted."""
    order = prim.argsort(places, axis)
    ordered, ranks = prim.take_along_axis(places, order, axis), positions(places, axis)
    previous = prim.take_along_axis(ordered, prim.maximum(ranks - 1, 0).expand(places.shape), axis)
    first = prim.cummax(prim.where(ordered != previous, ranks, 0), axis)
    compact = prim.take_along_axis(x, ordered, axis)
    _average(compact, prim.scatter(order, order, first, axis), source, axis, include_self)
    prim.scatter(x, ordered, prim.take_along_axis(compact, first, axis), axis, out=x)


def _reduce(operands: tuple[Tensor, Tensor, Tensor, int], reduce: str, include_self: bool) -> None:
    (x, places, source, axis), combine = operands, _chosen(reduce, _REDUCTIONS)
    places, source = (each.copy() if shares_memory(x, each) else each for each in (places, source))
    if reduce == "mean" and source.size:
        average = _average_few if source.size < _SPARSE * x.size else _average
        return average(x, _unexpanded(places, axis), source, axis, include_self)
    if not include_self:
        prim.scatter(x, places, _identity(x.dtype, combine), axis, out=x)
    prim.scatter(x, places, source, axis, reduce=combine, out=x)


@_in_place("scatter_reduce", "two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> None:
    axis_of(x, dim)
    if index.size:
        _reduce(_by_elements(x, dim, index, source), reduce, include_self)


@_in_place("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> None:
    x, places, source, axis = _by_slices(x, dim, index, source)
    places = places.reshape([places.size if each == axis else 1 for each in range(x.ndim)])
    _reduce((x, places, source, axis), reduce, include_self)


@native("put_")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> None:
    _check_type(x, source)
    if index.size != source.size:
        raise IndexError(f"put_(): the index has {index.size} elements, but the source has {source.size}")
    flat = reshape(x.layout, (x.size,))
    x, key = x if flat is None else viewed(x, flat), [signed(index).reshape(-1)]
    # The first coordinate is not wrapped, so it is out of range if the index is.
    for length in reversed(x.shape[1:]):
        key[:1] = key[0] // length, key[0] % length
    prim.index_put(x, tuple(key), source.reshape(-1), accumulate=accumulate)


@native("masked_scatter_")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> None:
    _check_type(x, source)
    if mask.dtype != bool_:
        raise DTypeError(f"the mask must be bool, got {mask.dtype}")
    x, mask = lifted(x), lifted(mask.expand(x.shape))
    # A mask that repeats along its last axes selects whole slices.
    while mask.ndim > 1 and mask.size and (mask.shape[-1] == 1 or not mask.strides[-1]):
        mask = mask[..., 0]
    shape = int(prim.sum(mask)), *x.shape[mask.ndim :]
    if (count := math.prod(shape)) > source.size:
        raise ShapeError(f"the mask selects {count} elements, but the source has {source.size}")
    prim.index_put(x, mask, source.reshape(-1)[:count].reshape(shape))


@native("embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    table, places = zeros((count, grad.shape[-1]), grad.dtype, runtime=grad.runtime), unsigned(indices)
    if by_frequency:
        counts = prim.index_add(zeros(count, int64, runtime=grad.runtime), places, 1, 0)
        grad = grad.astype(compute_type(grad.dtype)) / prim.take(counts, places)[..., None]
    prim.index_add(table, places, grad, 0, out=table)
    if padding >= 0:
        table[padding] = 0
    return table
