"""The `Array` class."""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import wrapt

import ruda.array as xp
from ruda.core import DTypeError, Metadata, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import as_dtype
from ruda.core.metadata import is_dense, overlaps_itself
from ruda.kernels import Runtime, Tensor, empty
from ruda.kernels.graph import Trace

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_SEQUENCES = frozenset((list, tuple, str))


def _forms(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator, with its reflected and its in-place form."""

    def update(self: Array, other: Any) -> Any:
        function = getattr(xp, name)
        if self._storage.loan is not None and hasattr(self, "_origin"):
            return _subscripts.updated(*self._origin, lambda x: function._of_two(x, x, other, True))
        return function._of_two(self, self, other, bool(self._layout.shape) or hasattr(self, "_tag"))

    return (
        lambda self, other: getattr(xp, name)._of_two(self, self, other),
        lambda self, other: getattr(xp, name)._of_two(self, other, self),
        update,
    )


def _or_repetition(multiply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Leaves `[0] * n` to the list, if `n` stands for one of NumPy's integers."""

    def method(self: Array, other: Any) -> Any:
        if type(other) in _SEQUENCES and is_scalar(self) and self.dtype.kind in "iu":
            return NotImplemented
        return multiply(self, other)

    return method


def _method(name: str) -> Callable[..., Any]:
    """The function of that name, of the array."""

    def method(self: Array, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(xp, name)(self, *args, **kwargs)

    method.__name__, method.__qualname__, method.__doc__ = name, f"Array.{name}", f"`ruda.array.{name}` of this array."
    return method


@functools.cache
def _dispatch() -> Any:
    return importlib.import_module("ruda.array._dispatch")


class Flags(NamedTuple):
    """What `Array.flags` tells. `flags["C_CONTIGUOUS"]` works too."""

    c_contiguous: bool
    f_contiguous: bool
    contiguous: bool
    writeable: bool

    def __getitem__(self, name: Any) -> Any:
        full = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable"}.get(name, name)
        return self._asdict()[full.lower()]


class Array(Tensor):
    """A `Tensor` with NumPy 2's promotion, methods and subscripts. Make one with `asarray`, `zeros` and their kin.

    Where NumPy gives a scalar, as for `a[0]` or `a.sum()`, this is 0-d, and acts as a scalar: it has its own memory,
    `+=` replaces it, and it can be hashed. One from `asarray`, `zeros` or `a[..., 0]` is updated in place.
    Unlike NumPy's, the `strides` count elements.
    """

    # A 0-d array that is no scalar has a `_tag`. A copy that stands for a view has the array and key of its `_origin`.
    __slots__ = ("_origin", "_tag")
    _origin: tuple[Array, Any]
    _tag: bool
    _is_like_numpy = True

    @property
    def device(self) -> Runtime:
        return self._runtime

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def flags(self) -> Flags:
        layout, loan = self._layout, self._storage.loan
        is_fixed = (loan is not None and loan.read_only) or overlaps_itself(layout)
        return Flags(is_dense(layout), is_dense(layout, range(self.ndim)[::-1]), is_dense(layout), not is_fixed)

    @property
    def flat(self) -> _subscripts.Flat:
        """The elements in row-major order, to iterate over, read and write."""
        return _subscripts.Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _dispatch().array_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatch().array_function(self, function, types, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> types.ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise OptionError(f"api_version must be one of {', '.join(_API_VERSIONS)}; got {api_version!r}")
        return xp

    def to_device(self, device: Runtime | str, /, *, stream: None = None) -> Array:
        """This array if it is on `device` already, else a copy there."""
        if stream is not None:
            raise OptionError("to_device: stream is not supported; pass runtime_for(stream) as the device")
        return xp.astype(self, self.dtype, copy=False, device=device)

    def __getitem__(self, key: Any) -> Array:
        view = self._cached_view(key)
        if view is not None and view._layout.shape and self._layout.shape:
            return view
        return _subscripts.read(self, key, view)

    def __setitem__(self, key: Any, value: Any) -> None:
        _subscripts.write(self, key, value, self._cached_view(key))

    def __delitem__(self, key: Any) -> None:
        raise OptionError("an array's elements cannot be deleted; ruda.array.delete gives a copy without them")

    def __contains__(self, value: Any) -> bool:
        return bool(xp.any(self == value))

    def item(self, *index: Any) -> Any:
        """An element as a Python number: the only one, or that at a flat index or at an index for each axis."""
        if not index:
            return Tensor.item(self)
        if len(index) == 1:
            index = index[0] if isinstance(index[0], tuple) else _subscripts.unraveled(index[0], self.shape)
        return Tensor.__getitem__(self, index).item()

    def tobytes(self, order: Any = "C") -> bytes:
        """The elements' bytes, read to the host."""
        return self.numpy().tobytes(order)

    def tofile(self, fid: Any, sep: str = "", format: str = "%s") -> None:
        """Read the elements to the host, and write their bytes to a file, or with a `sep` their text."""
        self.numpy().tofile(fid, sep, format)

    def is_integer(self) -> bool:
        """Whether the only element is a whole number."""
        return float(self).is_integer()

    def fill(self, value: Any) -> None:
        """Set every element."""
        if xp.ndim(value):
            raise ShapeError(f"fill: needs one value, got the shape {xp.shape(value)}; assign to array[...]")
        self[...] = value

    def astype(
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Array:
        """`ruda.array.astype` of this array."""
        return xp.astype(self, dtype, order=order, casting=casting, copy=copy)

    def copy(self, order: Any = "C") -> Array:
        """A copy, by default in row-major order."""
        return xp.astype(self, self.dtype, order=order)

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Array:
        """`ruda.array.reshape` of this array. The sizes may come one by one."""
        if order == "C" and copy is None and self._layout.shape:
            return Tensor.reshape(self, *shape)  # type: ignore[return-value]
        return xp.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Any) -> Array:
        """`ruda.array.transpose` of this array. The axes may come one by one."""
        return xp.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Array:
        """A copy of the elements along one axis."""
        line = xp.ravel(self, order)
        return line.copy() if line._storage is self._storage else line

    def view(self, dtype: Any = None) -> Array:
        """The same memory as another type. If the width differs, the last axis takes that up, and can have no gaps."""
        shape, strides, offset, own = self.layout
        wanted = own if dtype is None or dtype is Array else as_dtype(dtype, "view")
        empty(0, wanted, runtime=self._runtime)  # It refuses a type that the device lacks.
        old, new = own.itemsize, wanted.itemsize
        if old != new:
            if not shape or (shape[-1] != 1 and self.size and strides[-1] != 1):
                raise ShapeError(f"view: to go from {own} to {wanted}, there must be a last axis, without gaps")
            steps = [stride if n > 1 else 0 for n, stride in zip(shape[:-1], strides[:-1], strict=True)]
            if any(count * old % new for count in (shape[-1], offset, *steps)):
                raise ShapeError(f"view: the rows of this {own} array do not begin and end at multiples of {new} bytes")
            shape, strides = (*shape[:-1], shape[-1] * old // new), (*(step * old // new for step in steps), 1)
        view = self._view(Metadata(shape, strides, offset * old // new, wanted))
        return view if is_scalar(self) else as_0d_array(view)

    def sort(self, axis: int = -1, kind: Any = None, order: None = None, *, stable: bool | None = None) -> None:
        """Sort in place."""
        self[...] = xp.sort(self, as_axis(axis, self.ndim, "sort"), kind, order, stable=stable)

    def partition(self, kth: Any, axis: int = -1, kind: str = "introselect", order: None = None) -> None:
        """Partition in place."""
        self[...] = xp.partition(self, kth, as_axis(axis, self.ndim, "partition"), kind, order)

    def compress(self, condition: Any, axis: int | None = None, out: Array | None = None) -> Array:
        """`ruda.array.compress` of this array."""
        return xp.compress(condition, self, axis, out)

    def clip(self, min: Any = None, max: Any = None, out: Array | None = None, **options: Any) -> Array:
        """`ruda.array.clip` of this array."""
        return xp.clip(self, min, max, out, **options)

    all, any, argmax, argmin, max, min = map(_method, ("all", "any", "argmax", "argmin", "max", "min"))
    sum, prod, mean, std, var, trace = map(_method, ("sum", "prod", "mean", "std", "var", "trace"))
    cumsum, cumprod, argsort, argpartition = map(_method, ("cumsum", "cumprod", "argsort", "argpartition"))
    take, put, choose, nonzero, searchsorted = map(_method, ("take", "put", "choose", "nonzero", "searchsorted"))
    ravel, squeeze, repeat, diagonal = map(_method, ("ravel", "squeeze", "repeat", "diagonal"))
    conj, conjugate, round, dot = map(_method, ("conj", "conjugate", "round", "dot"))

    def __repr__(self) -> str:
        if Trace.current():
            return f"Array(<being recorded>, shape={self.shape}, dtype={self.dtype})"
        return "Array" + repr(self.numpy()).removeprefix("array")

    def __str__(self) -> str:
        return repr(self) if Trace.current() else str(self.numpy())

    def __hash__(self) -> int:  # type: ignore[override]
        if not is_scalar(self):
            raise DTypeError("unhashable type: 'Array'; only a scalar, such as a[0], has a hash")
        return hash(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None and not self.shape else xp.round(self, ndigits or 0)

    def __trunc__(self) -> int:
        return int(self)

    def __copy__(self) -> Array:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy("K")

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickling.load, (self.as_subclass(Tensor), is_scalar(self))

    def __matmul__(self, other: Any) -> Any:
        return xp.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return xp.matmul(other, self)

    def __imatmul__(self, other: Any) -> Any:
        return xp.matmul(self, other, out=self)

    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "bitwise_invert"))
    __add__, __radd__, __iadd__ = _forms("add")
    __sub__, __rsub__, __isub__ = _forms("subtract")
    __mul__, __rmul__, __imul__ = map(_or_repetition, _forms("multiply"))
    __truediv__, __rtruediv__, __itruediv__ = _forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _forms("floor_divide")
    __mod__, __rmod__, __imod__ = _forms("remainder")
    __pow__, __rpow__, __ipow__ = _forms("pow")
    __lshift__, __rlshift__, __ilshift__ = _forms("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _forms("bitwise_right_shift")
    __xor__, __rxor__, __ixor__ = _forms("bitwise_xor")
    __and__, __rand__, __iand__ = _forms("bitwise_and")
    __or__, __ror__, __ior__ = _forms("bitwise_or")
    __divmod__, __rdivmod__ = _forms("divmod")[:2]
    __lt__, __le__ = _forms("less")[0], _forms("less_equal")[0]
    __gt__, __ge__ = _forms("greater")[0], _forms("greater_equal")[0]
    __eq__, __ne__ = _forms("equal")[0], _forms("not_equal")[0]


ndarray = Array


def is_scalar(x: Any) -> bool:
    """Whether it is a 0-d `Array` that stands for one of NumPy's scalars."""
    return isinstance(x, Array) and not x.shape and not hasattr(x, "_tag")


def as_0d_array(x: Array) -> Array:
    """`x`, or for a scalar a view of it that is updated in place."""
    if not is_scalar(x):
        return x
    view = x.as_subclass(Array)
    view._tag = True
    return view


wrapt.register_post_import_hook(lambda _: importlib.import_module("ruda.array._einops"), "einops")

# These make arrays, so they import this module in turn.
from ruda.array import _pickling, _subscripts  # noqa: E402
