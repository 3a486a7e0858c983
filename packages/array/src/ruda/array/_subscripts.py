"""`array[key]`, read and written, for all but the plain views that `Array` finds by itself."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array import _array, _operands
from ruda.core import DTypeError, IndexingError, NumberOverflowError, OptionError
from ruda.core.arguments import is_basic_index, is_integer
from ruda.core.dtypes import INTEGERS, SCALARS, bool_
from ruda.core.metadata import overlaps_itself, reshape
from ruda.kernels import Tensor
from ruda.kernels.graph import Trace

if TYPE_CHECKING:
    from ruda.array._array import Array

_repeats_elements = functools.lru_cache(maxsize=4096)(overlaps_itself)


def _entry(x: Array, item: Any) -> Any:
    """One of a key, as a basic one or an array beside `x`."""
    if is_basic_index(item) or isinstance(item, Tensor):
        return item
    if hasattr(item, "__index__") and not isinstance(item, np.ndarray | bool | np.bool_):
        return operator.index(item)
    try:
        found = _operands.taken(item, None, x.runtime)
    except DTypeError:
        message = f"index: use integers, slices, None, ..., masks and integer arrays, not {item!r:.80}"
        raise IndexingError(message) from None
    # An empty list has no type of its own.
    return found if found.size or hasattr(item, "dtype") else xp.empty(found.shape, int, device=x.runtime)


def _entries(x: Array, key: Any) -> tuple[Any, ...]:
    return tuple(_entry(x, item) for item in (key if isinstance(key, tuple) else (key,)))


def _has_ellipsis(key: Any) -> bool:
    return key is Ellipsis or (isinstance(key, tuple) and any(item is Ellipsis for item in key))


def _is_view_by_scalars(x: Array, items: tuple[Any, ...]) -> bool:
    """Whether NumPy would give a view, since each array in the key stands for one of its integers."""
    arrays = [item for item in items if not is_basic_index(item)]
    if not all(_array.is_scalar(item) and item.dtype in INTEGERS for item in arrays):
        return False
    return len(items) != x.ndim or len(arrays) + sum(map(is_integer, items)) != x.ndim


def read(x: Array, key: Any, view: Any) -> Array:
    """`x[key]`. `view` is that of a basic key, if it has been found."""
    if view is None:
        key = _entries(x, key)
        if not all(map(is_basic_index, key)):
            if not _is_view_by_scalars(x, key):
                return _operands.wrapped(prim.index(x, key))
            if Trace.current():
                return _for_view(x, key)
            key = tuple(item if is_basic_index(item) else item.item() for item in key)
        view = Tensor.__getitem__(x, key)
    if view.shape or _has_ellipsis(key):
        return _array.as_0d_array(Tensor.copy(view) if _array.is_scalar(x) else view)  # type: ignore[arg-type]
    return x if _array.is_scalar(x) else Tensor.copy(view)  # type: ignore[return-value]


def _for_view(x: Array, key: Any) -> Array:
    """Under `jit`, no view can begin at a position that is on the device. This copy is written only by `updated`."""
    copy = _operands.wrapped(prim.index(x, key))._sealed()
    copy._origin = x, key
    return copy


def updated(x: Array, key: Any, update: Callable[[Array], Array]) -> Array:
    """An in-place operator on what `_for_view` gave."""
    x[key] = update(_operands.wrapped(prim.index(x, key)))
    return _for_view(x, key)


def _under_mask(x: Array, items: tuple[Any, ...]) -> tuple[Tensor, Any]:
    """If a mask is the key's only array, a view that begins with its axes, and the mask. Else `x` and the key.

    One value is written there without a count of the elements.
    """
    at, *others = (at for at, item in enumerate(items) if not is_basic_index(item))
    mask, before, after = items[at], items[:at], items[at + 1 :]
    if others or mask.dtype != bool_ or len(items) == 1:
        return x, items
    view = Tensor.__getitem__(x, (*before, *[slice(None)] * mask.ndim, *after))
    ahead, behind = (len(part) - sum(map(is_integer, part)) for part in (before, after))
    first = view.ndim - behind - mask.ndim if _has_ellipsis(before) else ahead
    if view.shape[first : first + mask.ndim] != mask.shape:
        return x, items
    return view.permute(*range(first, view.ndim), *range(first)), mask


def write(x: Array, key: Any, value: Any, view: Any) -> None:
    """`x[key] = value`. `view` is that of a basic key, if it has been found."""
    if x._storage.loan is not None and hasattr(x, "_origin"):
        raise OptionError("under jit, a[i] is a copy if i is on the device; write a[i, j] = ..., not a[i][j] = ...")
    if _repeats_elements(x._layout):
        raise OptionError("assignment: this view repeats elements, as broadcast_to's does, so it is read-only; copy it")
    if view is None:
        key = _entries(x, key)
        view = Tensor.__getitem__(x, key) if all(map(is_basic_index, key)) else None
    if isinstance(value, Tensor) and view is not None:
        view._assign(_operands.castable(value, x.dtype))
        return
    if not isinstance(value, SCALARS):
        value = _operands.taken(value, x.dtype, x.runtime)
    try:
        _store(x, key, value, view)
    except NumberOverflowError:
        # A float rounds to an infinity, and one of NumPy's integers wraps around. Other numbers are still refused.
        number = value.item() if isinstance(value, np.inexact) else value
        _store(x, key, _operands.on_host(number, x.dtype, "assignment").item(), view)


def _store(x: Array, items: Any, value: Any, view: Any) -> None:
    if view is not None:
        view._assign(value)
    elif getattr(value, "ndim", 0):
        prim.index_put(x, items, value)
    else:
        prim.index_put(*_under_mask(x, items), value)


def unraveled(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The index along each axis of the element that is at `index` in row-major order."""
    position, size = operator.index(index), int(np.prod(shape))
    if not -size <= position < size:
        raise IndexingError(f"index: {position} is out of range for {size} elements")
    return np.unravel_index(position % size, shape)


class Flat:
    """An iterator over an array's elements in row-major order, which also takes subscripts."""

    def __init__(self, base: Array) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __getitem__(self, key: Any) -> Array:
        if is_integer(key):
            return self.base[unraveled(key, self.base.shape)]
        found = self.base.reshape(-1)[key]
        return found.copy() if xp.may_share_memory(found, self.base) else found

    def __setitem__(self, key: Any, values: Any) -> None:
        """As in NumPy, the values repeat if they are too few."""
        base, line = self.base, _array.as_0d_array(self.base).reshape(-1)
        if not isinstance(values, SCALARS):
            values = _operands.taken(values, base.dtype, base.runtime)
            if not values.size:
                return
            values = values.reshape(()) if values.size == 1 else xp.resize(values, line[key].shape)
        line[key] = values
        if reshape(base.layout, (base.size,)) is None:
            base[...] = line.reshape(base.shape)

    def copy(self) -> Array:
        return self.base.flatten()
