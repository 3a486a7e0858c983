"""Pointers, local memory and register tiles: the things that a kernel can write to."""

from __future__ import annotations

import math
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ruda.core import KernelError
from ruda.core.dtypes import (
    COMPLEX_PART,
    DType,
    as_dtype,
    bfloat16,
    bool_,
    compute_type,
    float16,
    float32,
    float64,
    uint8,
    uint16,
    uint32,
)
from ruda.core.metadata import dense
from ruda.kernels._ir import Node, Type
from ruda.kernels.dsl._trace import Axes, current
from ruda.kernels.dsl._values import (
    Operand,
    Value,
    as_value,
    check_lanes,
    convert,
    known,
    own_type,
    select,
    value_dtype,
)
from ruda.kernels.dsl.ptx import on_cuda

# Types that memory holds as plain integers, so that no device needs an extension for them.
_STORED_AS = {bool_: uint8, bfloat16: uint16}


def reinterpret(value: Value, dtype: DType) -> Value:
    return Value(current().emit("bitcast", Type(dtype, value.lanes), value._node))


def bfloat16_bits(value: Value) -> Value:
    """A float32, rounded to nearest even, as the uint16 that memory would hold."""
    type = Type(uint16, value.lanes)
    return on_cuda(type, lambda: Value(current().emit("to_bfloat16", type, value._node)), lambda: _round_bits(value))


def _round_bits(value: Value) -> Value:
    bits = reinterpret(value, uint32)
    nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    # Rounding could carry a NaN's payload into the exponent and make an infinity or a zero of it.
    return select(value != value, 0x7FC0, nearest_even).astype(uint16)


def narrowed_for(value: Any, dtype: DType) -> Any:
    """A double that is bound for float16, as a float32 that rounds to the same. Anything else is left as it is.

    It is rounded to odd: rounding to nearest could land on a tie that the double was not on.
    """
    if dtype != float16 or not isinstance(value, Value) or value.dtype != float64 or own_type(value).weak:
        return value
    nearest = value.astype(float32)
    wide = nearest.astype(float64)
    truncated = reinterpret(nearest, uint32) - (abs(wide) > abs(value)).astype(uint32)
    return reinterpret(truncated | (wide != value).astype(uint32), float32)


def rounded_to(value: Any, dtype: DType) -> Any:
    """A value of the type in which `dtype` is computed, as a store and a load would leave it."""
    if dtype == bfloat16:
        return reinterpret(bfloat16_bits(value).astype(uint32) << 16, float32)
    if dtype != float16:
        return value
    # Adding a power of two that is 2**13 times as large rounds away the bits that a float16 lacks.
    bits, size = reinterpret(value, uint32), abs(value)
    exponent = bits & 0x7F800000
    exponent = select(exponent < 0x38800000, 0x38800000, select(exponent > 0x47800000, 0x47800000, exponent))
    power = reinterpret(exponent + (13 << 23), float32)
    nearest = (size + power) - power
    return reinterpret(reinterpret(select(nearest > 65504, math.inf, nearest), uint32) | (bits & 0x80000000), float32)


Index: TypeAlias = Operand | tuple[Operand, ...]


def _position(index: Any) -> Node:
    if isinstance(index, tuple):
        raise KernelError("load, store and + take one flat index; for several, write `x[i, j]`")
    if index is None or index is ... or isinstance(index, slice):
        raise KernelError("a kernel takes one element at a time; loop over the axis, or slice before the launch")
    type = own_type(index)
    if type.dtype.kind not in "iu" or type.lanes != 1:
        fix = "; divide with //, or convert with .astype(np.int32)" * (type.dtype.kind == "f")
        raise KernelError(f"an index must be a scalar integer, not {type}{fix}")
    return as_value(index)._node


class Pointer:
    """The address of an element in global or local memory. Loading a half type gives float32, and storing rounds.

    An argument or a local array also has a `shape`. `x[i, j]` takes an index for each axis, follows the strides, and
    counts a negative index from the end. `x[i]`, `x + i`, `load` and `store` count elements of contiguous memory. But
    in a kernel that *uses shapes*, by reading one or by several indices, `x[i]` of a 1-D array is along its axis.
    """

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def dtype(self) -> DType:
        return self._node.type.dtype

    def _axes(self) -> Axes:
        trace = current()
        if self._node not in trace.axes:
            raise KernelError(
                "a pointer that was moved with +, or chosen at run time, has no shape and takes one flat index; "
                "subscript the array itself, or pass it to a @device function in each branch"
            )
        trace.uses_shapes = True
        return trace.axes[self._node]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis: device values for an argument, and Python ints for a local array."""
        return self._axes().shape

    @property
    def ndim(self) -> int:
        """The number of axes, known at compile time."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(self.shape)

    def _subscript(self, index: Index) -> Value:
        """What stands for `index` until the whole kernel is traced; see `_subscripts`."""
        trace = current()
        if isinstance(index, tuple):
            indices = tuple(map(_position, index))
            if len(indices) != self.ndim:
                name = self._node.name or "the array"
                raise KernelError(f"`{name}` is {self.ndim}-D and takes an index for each axis, not {len(indices)}")
            return Value(trace.emit("subscript", Type(trace.index_type), *indices, attr=False))
        position, axes = _position(index), trace.axes.get(self._node)
        if axes is None or axes.is_raw:
            return Value(position)
        is_negative = isinstance(index, int | np.integer) and int(index) < 0
        if len(axes.shape) != 1:
            return self._subscript((index,)) if is_negative else Value(position)
        trace.uses_shapes |= is_negative
        return Value(trace.emit("subscript", position.type, position, attr=True))

    def __add__(self, elements: Operand) -> Pointer:
        step = _position(elements)
        if known(Value(step)) == 0:
            return self
        return Pointer(current().emit("offset", self._node.type, self._node, step))

    def load(self, index: Operand, lanes: int = 1, *, aligned: bool = False) -> Value:
        """`lanes` consecutive elements. `aligned` promises an address that is a multiple of their size."""
        stored = Type(_STORED_AS.get(self.dtype, compute_type(self.dtype)), check_lanes(lanes))
        value = Value(current().emit("load", stored, self._node, _position(index), attr=aligned))
        if self.dtype == bfloat16:
            return reinterpret(value.astype(uint32) << 16, float32)
        return value.astype(compute_type(self.dtype))

    def store(self, index: Operand, value: Operand, *, aligned: bool = False) -> None:
        """Write the lanes of `value`, converted to this pointer's type, to consecutive elements."""
        current().effect("store", self._node, _position(index), self._stored(value), attr=aligned)

    def stream(self, index: Operand, value: Operand, wanted: Value) -> None:
        """As `store`. If `wanted` holds and the vector is aligned, a CPU writes it past its caches.

        That saves reading each line before it is overwritten, but only if whole lines are written in turn.
        """
        current().effect("stream", self._node, _position(index), self._stored(value), wanted._node)

    def _stored(self, value: Operand) -> Node:
        stored = convert(narrowed_for(value, self.dtype), Type(compute_type(self.dtype), own_type(value).lanes))
        if self.dtype == bfloat16:
            stored = bfloat16_bits(stored)
        elif self.dtype == bool_:
            stored = stored.astype(uint8)
        return stored._node

    def prefetch(self, index: Operand) -> None:
        """Hint that this element will be used soon. Any index is safe. Only CPU devices act on it."""
        current().effect("prefetch", self._node, _position(index))

    def __getitem__(self, index: Index) -> Value:
        return self.load(self._subscript(index))

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.store(self._subscript(index) if own_type(value).lanes == 1 else index, value)  # type: ignore[arg-type]

    def __len__(self) -> NoReturn:
        raise KernelError("len() needs an array with an axis, and a function marked @device; or write `x.shape[0]`")

    def __iter__(self) -> Any:
        raise KernelError("a pointer cannot be iterated; write `for i in range(len(x))`")

    def __bool__(self) -> bool:
        raise KernelError("a pointer has no truth value; for an optional one, test `is not None`")

    def __repr__(self) -> str:
        return f"<{self._node.type}>"


def recast(pointer: Pointer, dtype: DType) -> Pointer:
    """The same address, for elements of another type."""
    return Pointer(current().emit("recast", pointer._node.type._replace(dtype=dtype), pointer._node))


def local_array(dtype: Any, length: int | tuple[int, ...]) -> Pointer:
    """Uninitialised memory that a work-group shares, aligned for any vector. `length` may be a shape."""
    if isinstance(dtype, int | tuple):
        raise KernelError("local_array takes the dtype first, and then the shape")
    element, shape = as_dtype(dtype, "local_array"), length if isinstance(length, tuple) else (length,)
    if not all(isinstance(size, int) and size > 0 for size in shape) or element in COMPLEX_PART:
        raise KernelError(
            f"local_array needs a real dtype and a positive Python int, or a tuple of them, got {element}, {length!r}"
        )
    trace, node = current(), Node("local", Type(element, 1, "local"), attr=math.prod(shape))
    trace.locals.append(node)
    if trace.sites is not None:
        trace.axes[node] = Axes(shape, dense(shape, element).strides)
    return Pointer(node)


def spill_registers() -> None:
    """Hint that a loop which needs every vector register of a CPU follows.

    LLVM would otherwise hold the constants of later code in registers throughout, and keep a sum in memory instead.
    """
    current().effect("spill")


class RegisterTile:
    """A grid of device variables, indexed by Python ints. Unlike a list, it may change in a run-time loop."""

    __slots__ = ("_cells", "rows", "vectors")

    def __init__(self, rows: int, vectors: int, dtype: Any = float32, lanes: int = 1, fill: Operand = 0):
        self.rows, self.vectors = rows, vectors
        type = Type(value_dtype(dtype), check_lanes(lanes))
        initial = convert(fill, type)._node
        self._cells = {
            (row, v): current().emit("variable", type, initial) for row in range(rows) for v in range(vectors)
        }

    def _cell(self, index: tuple[int, int]) -> Node:
        if not (isinstance(index, tuple) and all(isinstance(i, int) for i in index) and index in self._cells):
            raise KernelError(f"a {self.rows} x {self.vectors} tile takes two Python ints, not {index!r}")
        return self._cells[index]

    def __getitem__(self, index: tuple[int, int]) -> Value:
        cell = self._cell(index)
        return Value(current().emit("read", cell.type, cell))

    def __setitem__(self, index: tuple[int, int], value: Operand) -> None:
        cell = self._cell(index)
        current().effect("assign", cell, convert(value, cell.type)._node)

    def _call(self, name: str) -> None:
        for (row, v), cell in self._cells.items():
            cell.name = cell.name or f"{name}_{row}_{v}"
