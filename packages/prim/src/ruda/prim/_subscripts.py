"""NumPy's indexing by integer and boolean arrays, for reading and for writing."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ruda.core import DTypeError, IndexingError, Metadata
from ruda.core.dtypes import INTEGERS, bool_
from ruda.core.metadata import reshape
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels._tensor import copying
from ruda.kernels.skeletons.indexing.selection import Selection
from ruda.kernels.skeletons.steps import Step
from ruda.prim import _selections
from ruda.prim._gathering import plan_reading
from ruda.prim._logic import where
from ruda.prim._plans import PLANS, Plan
from ruda.prim._scattering import as_source, plan_writing
from ruda.prim._searching import coordinates


class _Picking(NamedTuple):
    """Which axes of a view have index arrays, what to call them, and where their shape goes in the result."""

    axes: tuple[int, ...]
    labels: tuple[str, ...]
    at: int
    indices: tuple[Metadata, ...]
    is_distinct: bool

    def select(self, name: str, view: Metadata) -> Selection:
        return _selections.by_axes(name, view, self.axes, self.indices, self.at, self.labels)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice) or _is_integer(item)


def _entries(name: str, x: Tensor, key: Any) -> list[Any]:
    """The entries of a key, with every array among them as a tensor beside `x`."""
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if not _is_basic(item):
            _, items[place] = tensors(name, x=x, key=_selections.as_indices(item))
            if items[place].dtype not in (*INTEGERS, bool_):
                raise IndexingError(f"{name}: arrays in a key must be integers or bools, got {items[place].dtype}")
    return items


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == bool_:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _is_leading_mask(item: Any, x: Tensor) -> bool:
    return isinstance(item, Tensor) and item.dtype == bool_ and item.shape == x.shape[: item.ndim]


def _parse(name: str, x: Tensor, items: list[Any]) -> tuple[Tensor, list[Tensor], _Picking]:
    """The view that the key's slices and integers give, and the index arrays for its other axes."""
    basic: list[Any] = []
    for item in items:
        basic += ([slice(None)] * _axes_taken(item) or [None]) if isinstance(item, Tensor) else [item]
    try:
        view = x[tuple(basic)]
    except IndexingError as error:
        raise IndexingError(f"{name}:{str(error).partition(':')[2]}") from None

    arrays: list[tuple[Tensor, int, int]] = []
    skipped, own, seen, at = x.ndim - sum(map(_axes_taken, items)), 0, 0, -1
    for item in items:
        if at < 0 and (isinstance(item, Tensor) or _is_integer(item)):
            at = seen
        if isinstance(item, Tensor):
            arrays.append((item, own, seen))
            if item.dtype == bool_ and item.shape != x.shape[own : own + item.ndim]:
                raise IndexingError(
                    f"{name}: a mask of shape {item.shape} does not fit axis {own} on of shape {x.shape}"
                )
        own += skipped if item is Ellipsis else _axes_taken(item)
        seen += skipped if item is Ellipsis else 0 if _is_integer(item) else max(_axes_taken(item), 1)
    # As in NumPy, integers count as arrays here, and arrays that anything stands between put their shape first.
    places = [place for place, item in enumerate(items) if isinstance(item, Tensor) or _is_integer(item)]
    at = at if places and places[-1] - places[0] == len(places) - 1 else 0

    picked: list[int] = []
    indices, labels, merged = [], [], 0
    for item, own, axis in arrays:
        found, axis = [item], axis - merged
        if item.dtype == bool_:
            flat = None
            if item.ndim != 1:
                flat = reshape(view._meta, (*view.shape[:axis], item.size, *view.shape[axis + max(item.ndim, 1) :]))
            if flat is not None and item.ndim:
                view, merged = view._view(flat), merged + item.ndim - 1
            found = list(coordinates(item if flat is None else item.reshape(-1)))
        indices += found
        picked += range(axis, axis + len(found))
        labels += [f"axis {own + n}" for n in range(len(found))]
    is_distinct = len(arrays) == 1 and arrays[0][0].dtype == bool_
    layouts = tuple(each._layout for each in indices)
    return view, indices, _Picking(tuple(picked), tuple(labels), at, layouts, is_distinct)


@functools.lru_cache(maxsize=PLANS)
def _plan_read(runtime: Runtime, view: Metadata, picking: _Picking) -> Plan:
    return plan_reading(runtime, "index", picking.select("index", view))


@functools.lru_cache(maxsize=PLANS)
def _plan_write(runtime: Runtime, view: Metadata, picking: _Picking, values: Metadata, reduce: str) -> Step:
    select = functools.partial(picking.select, "index_put")
    return plan_writing(runtime, "index_put", select, view, values, reduce, "values", picking.is_distinct)


def index(x: TensorLike, key: Any) -> Tensor:
    """NumPy's `x[key]` as a new tensor. `key` may hold integer and boolean arrays beside what gives a view.

    A mask waits for the number of elements that it selects.

    >>> index([[1, 2, 3], [4, 5, 6]], ([1, 0], slice(1, None))).numpy().tolist()
    [[5, 6], [2, 3]]
    """
    (x,) = tensors("index", x=x)
    view, indices, picking = _parse("index", x, _entries("index", x, key))
    return _plan_read(x._runtime, view._layout, picking)(view, *indices) if indices else view.copy()


def index_put(x: TensorLike, key: Any, values: TensorLike, *, accumulate: bool = False) -> Tensor:
    """NumPy's `x[key] = values` or, with `accumulate`, `np.add.at(x, key, values)`. It writes to `x` and returns it.

    The last of equal indices wins. If one is out of range, nothing is written.

    >>> from ruda.kernels import asarray
    >>> x = asarray([1, -2, 3, -4])
    >>> index_put(x, x < 0, 0).numpy().tolist()
    [1, 0, 3, 0]
    """
    name, reduce = "index_put", "add" if accumulate else "assign"
    (x,) = Tensor._borrow(name, [x])
    if not isinstance(x, Tensor):
        raise DTypeError(f"{name}: x is written to, so it must be a tensor or a device array, not {type(x).__name__}")
    source = as_source(name, "values", x, values, reduce, casts=not accumulate)
    items = _entries(name, x, key)
    if not accumulate and not source.ndim and len(items) == 1 and _is_leading_mask(items[0], x):
        # One value for all needs no count of the selected elements, and so does not wait.
        copying.check_writable(x, name)
        return where(items[0][(..., *[None] * (x.ndim - items[0].ndim))], source, x, out=x)
    view, indices, picking = _parse(name, x, items)
    copying.check_writable(view, name)
    source, *indices = (each.copy() if copying.shares_memory(view, each) else each for each in (source, *indices))
    picking = picking._replace(indices=tuple(each._layout for each in indices))
    _plan_write(x._runtime, view._layout, picking, source._layout, reduce)((view, source, *indices))
    return x
