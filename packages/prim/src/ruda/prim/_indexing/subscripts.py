"""NumPy's indexing by integer and boolean arrays, for reading and for writing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import DTypeError, IndexingError
from ruda.core.arguments import is_basic_index, is_integer
from ruda.core.dtypes import INTEGERS, SCALARS, bool_
from ruda.core.metadata import reshape, subscript
from ruda.kernels import Tensor, TensorLike, operator, tensors
from ruda.kernels.dsl import where
from ruda.kernels.plan import Builder, InOut, Ref, Scalar
from ruda.kernels.skeletons.indexing import Selection
from ruda.kernels.skeletons.map import as_element, emit_map
from ruda.kernels.skeletons.streams import as_bits
from ruda.prim._errors import blaming
from ruda.prim._indexing.gathering import emit_reading
from ruda.prim._indexing.scattering import Update, emit_writing
from ruda.prim._indexing.searching import coordinates
from ruda.prim._indexing.selections import as_indices, by_axes


class _Picking(NamedTuple):
    """Which axes of a view have index arrays, what to call them, and where their shape goes in the result."""

    axes: tuple[int, ...]
    labels: tuple[str, ...]
    at: int
    is_distinct: bool

    def select(self, name: str, view: Ref, indices: Sequence[Ref]) -> Selection:
        return by_axes(name, view, self.axes, indices, self.at, self.labels)


def _entries(name: str, x: Tensor, key: Any) -> list[Any]:
    """The entries of a key, with every array among them as a tensor beside `x`."""
    items = list(key) if isinstance(key, tuple) else [key]
    for position, item in enumerate(items):
        if not is_basic_index(item):
            _, items[position] = tensors(name, x=x, key=as_indices(item))
            if items[position].dtype not in (*INTEGERS, bool_):
                raise IndexingError(f"{name}: arrays in a key must be integers or bools, got {items[position].dtype}")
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
    with blaming(name):
        view = Tensor.__getitem__(x, tuple(basic))

    arrays: list[tuple[Tensor, int, int]] = []
    skipped, own, seen, at = x.ndim - sum(map(_axes_taken, items)), 0, 0, -1
    for item in items:
        if at < 0 and (isinstance(item, Tensor) or is_integer(item)):
            at = seen
        if isinstance(item, Tensor):
            arrays.append((item, own, seen))
            if item.dtype == bool_ and any(n not in (0, m) for n, m in zip(item.shape, x.shape[own:], strict=False)):
                raise IndexingError(
                    f"{name}: a mask of shape {item.shape} does not fit axis {own} on of shape {x.shape}"
                )
        own += skipped if item is Ellipsis else _axes_taken(item)
        seen += skipped if item is Ellipsis else 0 if is_integer(item) else max(_axes_taken(item), 1)
    # As in NumPy, integers count as arrays here, and arrays that anything stands between put their shape first.
    positions = [position for position, item in enumerate(items) if isinstance(item, Tensor) or is_integer(item)]
    at = at if positions and positions[-1] - positions[0] == len(positions) - 1 else 0

    picked: list[int] = []
    indices, labels, merged = [], [], 0
    for item, own, axis in arrays:
        found, axis = [item], axis - merged
        if item.dtype == bool_:
            flat = None
            if item.ndim != 1 and item.size:
                flat = reshape(view.layout, (*view.shape[:axis], item.size, *view.shape[axis + max(item.ndim, 1) :]))
            if flat is not None and item.ndim:
                view, merged = view.reshape(flat.shape), merged + item.ndim - 1
            found = list(coordinates(item if flat is None else item.reshape(-1)))
        indices += found
        picked += range(axis, axis + len(found))
        labels += [f"axis {own + n}" for n in range(len(found))]
    is_distinct = len(arrays) == 1 and arrays[0][0].dtype == bool_
    return view, indices, _Picking(tuple(picked), tuple(labels), at, is_distinct)


@operator(name="index")
def _read(plan: Builder, x: Ref, indices: Sequence[Ref], picking: _Picking) -> Ref:
    return emit_reading(plan, picking.select(plan.name, x, indices))


@operator(name="index_put")
def _write(
    plan: Builder, x: InOut, indices: Sequence[Ref], values: Ref | Scalar, picking: _Picking, update: Update
) -> None:
    update = update._replace(distinct=picking.is_distinct)
    emit_writing(plan, lambda array: picking.select(plan.name, array, indices), x, values, update)


@operator(name="index_put")
def _fill_masked(plan: Builder, x: InOut, mask: Ref, values: Ref | Scalar, update: Update) -> None:
    """One value for all needs no count of the selected elements, and so does not wait."""
    update.check_type(plan.name, values.dtype, x.dtype)
    leading = subscript(mask, (..., *[None] * (x.ndim - mask.ndim)))
    if isinstance(values, Ref):
        values = as_bits(update.emit_source(plan, values, x.dtype))
    else:
        values = as_element(plan, values, x.dtype)
    emit_map(plan, where, as_bits(x), [leading, values, as_bits(x)])


def _on_device(name: str, x: TensorLike) -> Tensor:
    try:
        (found,) = tensors(name, out=x)
    except DTypeError as error:
        if "out must be" not in str(error):
            raise
        found = None
    if not isinstance(found, Tensor):
        raise DTypeError(f"{name}: x is written to, so it must be a tensor or a device array, not {type(x).__name__}")
    return found


def index(x: TensorLike, key: Any) -> Tensor:
    """NumPy's `x[key]` as a new tensor. `key` may hold integer and boolean arrays beside what gives a view.

    A mask waits for the number of elements that it selects.

    >>> index([[1, 2, 3], [4, 5, 6]], ([1, 0], slice(1, None))).numpy().tolist()
    [[5, 6], [2, 3]]
    """
    (x,) = tensors("index", x=x)
    view, indices, picking = _parse("index", x, _entries("index", x, key))
    return _read(view, indices, picking) if indices else Tensor.copy(view)


def index_put(x: TensorLike, key: Any, values: TensorLike, *, accumulate: bool = False) -> Tensor:
    """NumPy's `x[key] = values` or, with `accumulate`, `np.add.at(x, key, values)`. It writes to `x` and returns it.

    The last of equal indices wins. If one is out of range, nothing is written.

    A mask waits for the device to count it, unless it is the whole key and one value is assigned.

    >>> from ruda.kernels import asarray
    >>> x = asarray([1, -2, 3, -4])
    >>> index_put(x, x < 0, 0).numpy().tolist()
    [1, 0, 3, 0]
    """
    name, update = "index_put", Update("add" if accumulate else "assign", "values", casts=not accumulate)
    target = _on_device(name, x)
    if isinstance(values, list | tuple):
        values = update.upload(name, values, target)
    elif not isinstance(values, SCALARS):
        _, values = tensors(name, x=target, values=values)
    items = _entries(name, target, key)
    if not accumulate and not getattr(values, "ndim", 0) and len(items) == 1 and _is_leading_mask(items[0], target):
        _fill_masked(target, items[0], values, update)
    else:
        view, indices, picking = _parse(name, target, items)
        _write(view, indices, values, picking, update)
    return target
