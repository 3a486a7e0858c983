"""The `Tensor` class."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ruda.core import DeviceError, DTypeError, IndexingError, Metadata, OptionError, ShapeError, metadata
from ruda.core.arguments import as_axis, as_integers, as_shape
from ruda.core.dtypes import COMPLEX_PART, INTEGERS, SCALARS, as_dtype
from ruda.kernels._runtime import interop
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES, DeviceArray
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.loan import Loan
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels._tensor import protocols
from ruda.kernels.plan import Recording
from ruda.kernels.plan._tracers import current_tracer, refuse_if_traced

S = TypeVar("S", bound="Tensor")
# `Tensor` and its subclasses. A warm call looks for an operand's class here, which is quicker than `isinstance`.
CLASSES: set[type] = set()


def _binary(name: str, form: str = "plain") -> Callable[[Tensor, Any], Tensor]:
    is_reflected, in_place = form == "reflected", form == "in place"

    def method(self: Tensor, other: Any) -> Any:
        if type(other) not in CLASSES and (other is None or isinstance(other, str) or type(other) is object):
            return NotImplemented
        if not is_reflected:
            return elementwise.apply_binary(operations.OPERATIONS[name], self, other, in_place)
        if not isinstance(other, SCALARS):
            protocols.refuse_rebinding(other, name, sys._getframe().f_back)
        return elementwise.apply_binary(operations.OPERATIONS[name], other, self)

    return method


def _forms(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _binary(name), _binary(name, "reflected"), _binary(name, "in place")


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda self: elementwise.apply(operations.OPERATIONS[name], (self,))


def _integers(given: tuple[Any, ...], method: str, name: str) -> tuple[int, ...]:
    """Accepts both `f(2, 3)` and `f((2, 3))`."""
    return as_integers(given[0] if len(given) == 1 else given, method, name)


def _countable(method: str, view: Metadata) -> Metadata:
    if max((view.size, *view.shape)) >= 2**62:
        raise ShapeError(f"{method}: shape {view.shape} has too many elements to index; the limit is 2**62")
    return view


@functools.lru_cache(maxsize=4096)
def _reshaped(layout: Metadata, shape: tuple[int, ...]) -> Metadata | None:
    return metadata.reshape(layout, metadata.infer_shape(layout, shape))


@functools.lru_cache(maxsize=4096)
def _expanded(layout: Metadata, shape: tuple[int, ...]) -> Metadata:
    return _countable("expand", metadata.expand(layout, shape))


@functools.lru_cache(maxsize=4096)
def _subscripted(layout: Metadata, *items: Any) -> tuple[Metadata, int]:
    """The layout of a view, and how far on it starts. A slice comes as a tuple."""
    view = metadata.subscript(layout, tuple(slice(*item) if type(item) is tuple else item for item in items))
    return view._replace(offset=view.offset % ALIGNMENT_CLASSES), view.offset - layout.offset


_BOUNDS = frozenset((int, type(None)))
_BASIC = _BOUNDS | {type(...)}
_permuted = functools.lru_cache(maxsize=4096)(metadata.permute)


class Tensor(DeviceArray):
    """A strided array in a device's memory. Make one with `asarray`, `zeros` and their kin.

    Operators broadcast as NumPy's do and promote as PyTorch's do. They only queue work; reading a result
    waits for it. If an operand is of a subclass, as `ruda.array.Array` is, then so are an operator's results.
    """

    __slots__ = ()
    # Libraries with arrays of their own then leave `array + tensor` to us, instead of reading the tensor back.
    __array_priority__ = 1000
    # Whether `jit` may let a tensor of this class stand for one of NumPy's arrays.
    _is_like_numpy = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a Tensor with ruda.kernels.asarray, empty, zeros, ones, full or arange")

    def __init_subclass__(cls) -> None:
        CLASSES.add(cls)

    def as_subclass(self, cls: type[S]) -> S:
        """A view of the whole tensor, whose class is `cls`: `Tensor` or a subclass of it."""
        if cls not in CLASSES:
            raise DTypeError(f"as_subclass: needs Tensor or a subclass of it, got {cls!r}")
        view = object.__new__(cls)
        view._runtime, view._storage = self._runtime, self._storage
        view._layout, view._offset = self._layout, self._offset
        return view

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, not bytes."""
        return self._layout.strides

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def nbytes(self) -> int:
        """The bytes that the elements would take without gaps."""
        return self._layout.size * self.dtype.itemsize

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._moved(_permuted(self._layout, tuple(range(self.ndim)[::-1])), self._offset)

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ShapeError(f"mT: needs two or more axes, but the shape is {self.shape}")
        return self._moved(_permuted(self._layout, (*range(self.ndim - 2), -1, -2)), self._offset)

    @property
    def layout(self) -> Metadata:
        """The shape, the strides, the dtype, and the offset of the first element in the underlying memory."""
        return self._meta

    @property
    def runtime(self) -> Runtime:
        return self._runtime

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, with the axes in the same order in memory."""
        refuse_if_traced("read a tensor's values")
        order = metadata.memory_order(self._layout)
        source = self if metadata.is_dense(self._layout, order) else copying.copy(self)
        data = self._runtime._host_bytes(self.size * self.dtype.itemsize, "for a copy of the tensor")
        Recording.abandon()
        self._runtime._download(source._storage, source._offset * self.dtype.itemsize, data)
        stored = data.view(self.dtype).reshape([self.shape[axis] for axis in order])
        return stored.transpose([order.index(axis) for axis in range(self.ndim)])

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"item: needs exactly one element, but the shape is {self.shape}")
        refuse_if_traced("read a tensor's values")
        Recording.abandon()
        data = np.empty(self.dtype.itemsize, np.uint8)
        self._runtime._download(self._storage, self._offset * data.size, data)
        return data.view(self.dtype).item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python's numbers, or as one number if there are no axes."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor is on a device, so NumPy cannot see it without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`array + tensor` is a tensor. Anything else, `array += tensor` included, NumPy computes on the host."""
        name = protocols.OPERATORS.get(ufunc)
        if name and method == "__call__" and not options and isinstance(inputs[0], np.ndarray | np.generic):
            return elementwise.apply(operations.OPERATIONS[name], inputs)
        return protocols.run_on_host(ufunc, method, inputs, options)

    def __repr__(self) -> str:
        if current_tracer():
            return f"Tensor(<being recorded>, shape={self.shape}, dtype={self.dtype})"
        body = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        shape = f"shape={self.shape}, " if self.size == 0 or "..." in body else ""
        return f"Tensor({body}, {shape}dtype={self.dtype}, runtime={self._runtime.device.spec!r})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ShapeError(f"bool: the truth of a tensor of shape {self.shape} is ambiguous")
        return bool(self.item())

    def _number(self, kind: str) -> Any:
        if self.size != 1:
            raise DTypeError(f"{kind}: needs exactly one element, but the shape is {self.shape}")
        return self.item()

    def __int__(self) -> int:
        return int(self._number("int"))

    def __index__(self) -> int:
        if self.shape or self.dtype not in INTEGERS:
            raise DTypeError(f"only a 0-d integer tensor serves as an int, not {self.dtype} of shape {self.shape}")
        return int(self.item())

    def __float__(self) -> float:
        return float(self._number("float"))

    def __complex__(self) -> complex:
        return complex(self._number("complex"))

    def __format__(self, spec: str) -> str:
        return format(self._number("format"), spec) if spec else str(self)

    def __getitem__(self, key: Any) -> Tensor:
        if (view := self._cached_view(key)) is not None:
            return view
        for item in key if isinstance(key, tuple) else (key,):
            if isinstance(item, Tensor | np.ndarray | list | bool | np.bool_):
                raise IndexingError(
                    "index: a Tensor takes integers, slices, None and ... only; for a mask or an index array, call "
                    "ruda.prim.index or ruda.prim.index_put, or subscript ruda.array.asarray(tensor)"
                )
        return self._view(metadata.subscript(self._meta, key))

    def _cached_view(self, key: Any) -> Self | None:
        """The view for a key of Python's own ints, slices of those, None and `...`. Any other key gives None."""
        shape, strides, _, dtype = self._layout
        if type(key) is int and shape and -shape[0] <= key < shape[0]:
            distance = key % shape[0] * strides[0]
            layout = Metadata(shape[1:], strides[1:], (self._offset + distance) % ALIGNMENT_CLASSES, dtype)
        else:
            items: list[Any] = []
            for item in key if type(key) is tuple else (key,):
                if type(item) in _BASIC:
                    items.append(item)
                # A slice cannot be hashed, and one of floats would pass for one of ints.
                elif type(item) is slice and _BOUNDS.issuperset(
                    map(type, bounds := (item.start, item.stop, item.step))
                ):
                    items.append(bounds)
                else:
                    return None
            layout, distance = _subscripted(self._layout, *items)
        view = object.__new__(type(self))
        view._runtime, view._storage = self._runtime, self._storage
        view._layout, view._offset = layout, self._offset + distance
        return view

    def _moved(self, layout: Metadata, offset: int) -> Self:
        """A view at `offset`, whose alignment class `layout` has already."""
        view = object.__new__(type(self))
        view._runtime, view._storage = self._runtime, self._storage
        view._layout, view._offset = layout, offset
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        Tensor.__getitem__(self, key)._assign(value)

    def _assign(self, value: Any) -> None:
        if isinstance(value, Tensor) and value._storage is self._storage and value._meta == self._meta:
            return  # The second half of `t[key] += x`.
        if not isinstance(value, (Tensor, *SCALARS)):
            _, value = Tensor._borrow("assignment", (self, value))
            if not isinstance(value, Tensor):
                value = host.upload(value, self.dtype, self._runtime, "assignment", "the value")
        copying.assign(self, value)

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        """A view whose axis `i` is this tensor's axis `axes[i]`."""
        return self._moved(_permuted(self._layout, _integers(axes, "permute", "axes")), self._offset)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """A view with two axes exchanged."""
        order, (a, b) = (list(range(self.ndim)), (as_axis(axis, self.ndim, "swapaxes") for axis in (axis1, axis2)))
        order[a], order[b] = b, a
        return self._view(metadata.select_axes(self._meta, order))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements, in row-major order, in another shape: a view if possible. One size may be -1."""
        sizes = _integers(shape, "reshape", "shape")
        view = _reshaped(self._layout, sizes)
        return self.contiguous().reshape(sizes) if view is None else self._moved(view, self._offset)

    def expand(self, *shape: int | Sequence[int]) -> Tensor:
        """A view broadcast to `shape`, in which -1 keeps a size."""
        return self._moved(_expanded(self._layout, _integers(shape, "expand", "shape")), self._offset)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
        """Any view that stays inside the underlying array. `offset` counts from this tensor's first element."""
        sizes, steps = as_shape(shape, "as_strided"), as_integers(strides, "as_strided", "strides")
        if len(sizes) != len(steps):
            raise ShapeError(f"as_strided: shape {sizes} and strides {steps} must have the same length")
        meta = _countable("as_strided", Metadata(sizes, steps, self._offset + operator.index(offset), self.dtype))
        (low, high), length = metadata.extent(meta), self._storage.nbytes // self.dtype.itemsize
        first = 0 if self._storage.loan is None else self._storage.loan.start // self.dtype.itemsize
        if meta.size and (low < first or high > length):
            raise ShapeError(f"as_strided: the view reaches elements {low} to {high - 1} of an array of {length}")
        return self._view(meta if meta.size else meta._replace(offset=self._offset))

    def _part(self, part: int) -> Tensor:
        strides = tuple(2 * stride for stride in self.strides)
        return self._view(Metadata(self.shape, strides, 2 * self._offset + part, COMPLEX_PART[self.dtype]))

    @property
    def real(self) -> Tensor:
        """A view of the real parts."""
        return self._part(0) if self.dtype in COMPLEX_PART else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        """A view of the imaginary parts; for a real tensor, read-only zeros."""
        if self.dtype in COMPLEX_PART:
            return self._part(1)
        return creation.zeros_like(self).as_subclass(type(self))._sealed()

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    def _sealed(self) -> Self:
        """This tensor, whose memory must be its own, made read-only: a write to it would be lost."""
        self._storage.loan = Loan(None, read_only=True)
        return self

    def astype(self, dtype: Any) -> Tensor:
        """A copy in another type. Floats round to nearest even, or truncate on their way to an integer."""
        return copying.copy.named("astype")(self, as_dtype(dtype, "astype"))

    def copy(self) -> Tensor:
        """A copy without gaps, with the axes in the same order in memory."""
        return copying.copy(self)

    def contiguous(self, memory_format: str = "contiguous") -> Tensor:
        """This tensor if it has the format "contiguous" or "channels_last" already, else a copy that has."""
        if memory_format not in ("contiguous", "channels_last"):
            raise OptionError(f'contiguous: memory_format is "contiguous" or "channels_last", got {memory_format!r}')
        if memory_format == "channels_last" and self.ndim < 3:
            raise ShapeError(f"contiguous: channels_last needs a shape [N, C, ...], got {self.shape}")
        order = tuple(range(self.ndim)) if memory_format == "contiguous" else metadata.channels_last_order(self.ndim)
        return self if metadata.is_dense(self._layout, order) else copying.copy(self, None, order)

    def to(self, runtime: Runtime | str) -> Tensor:
        """This tensor if it is on `runtime` already, else a copy there."""
        target = get_runtime(runtime)
        if target is self._runtime:
            return self
        return host.upload(self.numpy(), None, target, "to", "the tensor").as_subclass(type(self))

    def _exported(self, backend: str, form: str, error: type[Exception], name: str, *options: Any) -> Any:
        if self._runtime.device.backend != backend:
            raise error(f'{name}: this tensor is on {self._runtime}; move it with .to("{backend}") first')
        refuse_if_traced("share a tensor with another library")
        Recording.abandon()
        return getattr(interop.module(backend), form)(self._runtime, self._storage, self._meta, *options)

    def to_pyopencl(self) -> Any:
        """A `pyopencl.array.Array` on the same memory and the same queue.

        Its buffer never returns to the pool: the driver frees it when the last user lets go.
        """
        return self._exported("opencl", "export", DeviceError, "to_pyopencl")

    def to_pycuda(self) -> Any:
        """A `pycuda.gpuarray.GPUArray` on the same memory. To use it, the runtime's context must be current."""
        return self._exported("cuda", "export", DeviceError, "to_pycuda")

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._exported("cuda", "array_interface", AttributeError, "__cuda_array_interface__")

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule of a CUDA tensor, which `stream` may use at once, or of any tensor's copy on the host."""
        return exchange.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exchange.device_of(self)

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        pickling = importlib.import_module("ruda.kernels._pickling")
        return pickling.load, pickling.dump(self)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, Tensor | list | tuple):
            return NotImplemented
        raise DTypeError("@: a Tensor has no such operator; call ruda.dnn.matmul, or use ruda.array.asarray(tensor)")

    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("invert")
    __add__, __radd__, __iadd__ = _forms("add")
    __sub__, __rsub__, __isub__ = _forms("sub")
    __mul__, __rmul__, __imul__ = _forms("mul")
    __truediv__, __rtruediv__, __itruediv__ = _forms("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _forms("floordiv")
    __mod__, __rmod__, __imod__ = _forms("mod")
    __pow__, __rpow__, __ipow__ = _forms("pow")
    __and__, __rand__, __iand__ = _forms("and")
    __or__, __ror__, __ior__ = _forms("or")
    __xor__, __rxor__, __ixor__ = _forms("xor")
    __lshift__, __rlshift__, __ilshift__ = _forms("lshift")
    __rshift__, __rrshift__, __irshift__ = _forms("rshift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]


CLASSES.add(Tensor)


def class_of(operands: Sequence[Tensor]) -> type[Tensor]:
    """That of an operator's results."""
    return next((type(x) for x in reversed(operands) if type(x) is not Tensor), Tensor)


def tag_of(x: Tensor) -> Hashable:
    """What a subclass has noted in the slot `_tag` of a 0-d instance. `jit` keeps it for arguments and results."""
    return None if x._layout.shape else getattr(x, "_tag", None)


def tagged(x: S, tag: Hashable) -> S:
    if tag is not None:
        x._tag = tag  # type: ignore[attr-defined]
    return x


# These make tensors, so they import this module in turn.
from ruda.kernels._tensor import copying, creation, elementwise, exchange, host, operations  # noqa: E402
