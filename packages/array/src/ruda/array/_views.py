"""The same elements in another shape or order, without a copy where NumPy makes none."""

from collections.abc import Callable, Sequence
from typing import Any

from ruda.array._array import Array, as_0d_array, is_scalar
from ruda.array._operands import ArrayLike, arrays, downloaded, taken, wrapped
from ruda.core import OptionError, ShapeError, arguments, metadata
from ruda.core.arguments import as_axis, as_integers, as_shape
from ruda.kernels import Tensor

Axes = int | Sequence[int]


def distinct_axes(given: Axes, rank: int, function: str, name: str = "axis") -> list[int]:
    """Each of the `given` axes, counted from the front."""
    axes = [as_axis(axis, rank, function) for axis in as_integers(given, function, name)]
    if len(set(axes)) < len(axes):
        raise OptionError(f"{function}: {name} {given} names an axis twice")
    return axes


def along(x: Array, axis: int, key: int | slice | None) -> Array:
    """The view that `key` gives of one axis, which is counted from the front."""
    return wrapped(Tensor.__getitem__(x, (*[slice(None)] * axis, key) if axis else key))


def require_rank(function: str, x: Array, least: int) -> None:
    if x.ndim < least:
        raise ShapeError(f"{function}: needs {least} or more axes, but the shape is {x.shape}")


def _permuted(x: Array, axes: Sequence[int]) -> Array:
    return wrapped(x.permute(axes))


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """A view whose axis `i` is axis `axes[i]` of `a`. By default the axes are reversed."""
    x = taken(a)
    return _permuted(x, range(x.ndim)[::-1] if axes is None else axes)


def permute_dims(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """The standard's name for `transpose`."""
    return transpose(a, axes)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """A view with two axes exchanged."""
    return wrapped(Tensor.swapaxes(taken(a), axis1, axis2))


def matrix_transpose(x: ArrayLike, /) -> Array:
    """A view with the last two axes exchanged."""
    x = taken(x)
    require_rank("matrix_transpose", x, 2)
    return swapaxes(x, -1, -2)


def moveaxis(a: ArrayLike, source: Axes, destination: Axes) -> Array:
    """A view with the axes `source` at `destination`, and the others in their old order."""
    x = taken(a)
    sources = distinct_axes(source, x.ndim, "moveaxis", "source")
    targets = distinct_axes(destination, x.ndim, "moveaxis", "destination")
    if len(sources) != len(targets):
        raise OptionError(f"moveaxis: source {source} and destination {destination} must name as many axes")
    moved, others = dict(zip(targets, sources, strict=True)), (n for n in range(x.ndim) if n not in sources)
    return _permuted(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """A view with `axis` just before what was axis `start`."""
    x = taken(a)
    axis = as_axis(axis, x.ndim, "rollaxis")
    start = start if start == x.ndim else as_axis(start, x.ndim, "rollaxis")
    return moveaxis(x, axis, start - (axis < start))


def _is_by_columns(function: str, x: Array, order: str | None) -> bool:
    if order in ("A", "a"):
        return metadata.is_dense(x.layout, range(x.ndim)[::-1]) and not metadata.is_dense(x.layout)
    if order not in ("C", "c", "F", "f", None):
        raise OptionError(f'{function}: order must be "C", "F" or "A", got {order!r}')
    return order in ("F", "f")


def reshape(a: ArrayLike, /, shape: Axes, order: str | None = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape, in which one size may be -1: a view if there is one, or as `copy` says."""
    x = taken(a)
    if order != "C" and _is_by_columns("reshape", x, order):
        sizes = metadata.infer_shape(x.layout, as_integers(shape, "reshape", "shape"))
        return transpose(reshape(transpose(x), sizes[::-1], copy=copy))
    if copy is not None:
        sizes = metadata.infer_shape(x.layout, as_integers(shape, "reshape", "shape"))
        if copy:
            return as_0d_array(wrapped(Tensor.reshape(row_major_copy(x), sizes)))
        if metadata.reshape(x.layout, sizes) is None:
            raise ShapeError(f"reshape: this view of shape {x.shape} takes shape {sizes} only by a copy; copy is False")
    view = wrapped(Tensor.reshape(x, shape))
    if is_scalar(x):
        return wrapped(Tensor.copy(view)) if view.shape and copy is None else view
    return view if view.shape else as_0d_array(view)


def row_major_copy(x: Tensor) -> Array:
    return wrapped(Tensor.copy(x) if metadata.is_dense(x.layout) else x.contiguous())


def ravel(a: ArrayLike, order: str | None = "C") -> Array:
    """The elements along one axis, without gaps: a view if they lie so already."""
    x = taken(a)
    if order in ("K", "k"):
        x = _permuted(x, metadata.memory_order(x.layout))
    elif _is_by_columns("ravel", x, order):
        x = transpose(x)
    return reshape(x.contiguous() if x.ndim else x, x.size)


def expand_dims(a: ArrayLike, axis: Axes = 0) -> Array:
    """A view with new axes of size 1, which are at `axis` in the result."""
    x = taken(a)
    rank = x.ndim + len(as_integers(axis, "expand_dims", "axis"))
    new, sizes = distinct_axes(axis, rank, "expand_dims"), iter(x.shape)
    return reshape(x, [1 if n in new else next(sizes) for n in range(rank)])


def squeeze(a: ArrayLike, axis: Axes | None = None) -> Array:
    """A view without the given axes, which must have size 1, or without all of that size."""
    x = taken(a)
    gone = [n for n in range(x.ndim) if x.shape[n] == 1] if axis is None else distinct_axes(axis, x.ndim, "squeeze")
    if any(x.shape[n] != 1 for n in gone):
        raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} must have size 1")
    return reshape(x, [size for n, size in enumerate(x.shape) if n not in gone])


def _each_reshaped(given: Sequence[ArrayLike], rank: int, shape: Callable[..., tuple[int, ...]]) -> Any:
    found = tuple(x if x.ndim >= rank else reshape(x, shape(*x.shape)) for x in arrays(*given))
    return found[0] if len(found) == 1 else found


def atleast_1d(*arys: ArrayLike) -> Any:
    """Each argument with one axis or more. Several give a tuple."""
    return _each_reshaped(arys, 1, lambda: (1,))


def atleast_2d(*arys: ArrayLike) -> Any:
    """Each argument with two axes or more, a vector being a row. Several give a tuple."""
    return _each_reshaped(arys, 2, lambda n=1: (1, n))


def atleast_3d(*arys: ArrayLike) -> Any:
    """Each argument with three axes or more: `atleast_2d` with a last axis of size 1. Several give a tuple."""
    return _each_reshaped(arys, 3, lambda *sizes: (*(1, 1, *sizes)[-2:], 1))


def broadcast_shapes(*args: Axes) -> tuple[int, ...]:
    """The shape that arrays of these shapes broadcast to."""
    return arguments.broadcast_shapes([as_shape(shape, "broadcast_shapes") for shape in args], "broadcast_shapes")


def broadcast_to(array: ArrayLike, shape: Axes, subok: bool = False) -> Array:
    """A view that repeats `array` to fill `shape`. If it has an element twice, writing to it is an error."""
    x = taken(array)
    view = metadata.expand(x.layout, as_shape(shape, "broadcast_to"), "broadcast_to")
    return wrapped(x.expand(view.shape))


def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[Array, ...]:
    """Views of the arguments, all of the shape that they broadcast to."""
    given = arrays(*args)
    shape = arguments.broadcast_shapes([x.shape for x in given], "broadcast_arrays")
    return tuple(wrapped(x.expand(shape)) for x in given)


def flip(m: ArrayLike, axis: Axes | None = None) -> Array:
    """A view that is reversed along some axes, or along all."""
    x = taken(m)
    axes = range(x.ndim) if axis is None else distinct_axes(axis, x.ndim, "flip")
    return wrapped(Tensor.__getitem__(x, tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim))))


def flipud(m: ArrayLike) -> Array:
    """A view that is reversed along axis 0."""
    return flip(m, 0)


def fliplr(m: ArrayLike) -> Array:
    """A view that is reversed along axis 1."""
    return flip(m, 1)


def rot90(m: ArrayLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """A view after `k` quarter turns, from the first of the two `axes` towards the second."""
    x = taken(m)
    plane = distinct_axes(axes, x.ndim, "rot90", "axes")
    if len(plane) != 2:
        raise OptionError(f"rot90: axes must be two, got {axes}")
    flipped = flip(x, ([], plane[1:], plane, plane[:1])[k % 4])
    return swapaxes(flipped, *plane) if k % 2 else flipped


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view of each slice along `axis`."""
    x = taken(x)
    axis = as_axis(axis, x.ndim, "unstack")
    x = x if x.ndim > 1 else x.copy()  # Scalars have memory of their own.
    return tuple(along(x, axis, n) for n in range(x.shape[axis]))


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views of `ary`, cut along `axis` before the given indices, or into that many nearly equal parts."""
    x = taken(ary)
    axis = as_axis(axis, x.ndim, "split")
    if _is_count(indices_or_sections):
        count = int(indices_or_sections)
        if count < 1:
            raise OptionError(f"split: the number of sections must be 1 or more, got {count}")
        size, longer = divmod(x.shape[axis], count)
        cuts = [n * size + min(n, longer) for n in range(1, count)]
    else:
        cuts = list(downloaded(indices_or_sections))
    return [along(x, axis, slice(start, stop)) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def _is_count(given: Any) -> bool:
    return not getattr(given, "ndim", isinstance(given, Sequence))


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As `array_split`, but a number of sections must divide the axis."""
    parts = array_split(ary, indices_or_sections, axis)
    if _is_count(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError(f"split: {len(parts)} sections do not divide axis {axis} equally; use array_split")
    return parts


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 0, of a matrix or more."""
    x = taken(ary)
    require_rank("vsplit", x, 2)
    return split(x, indices_or_sections, 0)


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 1, or along the only one."""
    x = taken(ary)
    return split(x, indices_or_sections, int(x.ndim > 1))


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 2."""
    return split(ary, indices_or_sections, 2)
