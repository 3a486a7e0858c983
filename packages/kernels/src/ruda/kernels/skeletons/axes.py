"""Index arithmetic: shares of work on the host, and coordinates, offsets and strided vectors on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ruda.core import Metadata
from ruda.core.dtypes import DType, bfloat16, compute_type, float32, int32, uint16, uint32, uint64
from ruda.core.metadata import merge_axes, select_axes
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Pointer, Value, constant, group_size, local_id, shuffle, vector
from ruda.kernels.dsl.arguments import fixed, index, on_host, size
from ruda.kernels.dsl.intrinsics import as_value, assume_nonnegative, bfloat16_bits, recast

# A Python int is part of the compiled kernel; a Value is an argument.
Index: TypeAlias = Value | int

GPU_ACCESS_BYTES = 16
# Enough work-groups per core to even out cores that are slowed or start late.
_TASKS_PER_CORE = 8
_AHEAD_BYTES = 2048


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two_below(n: int) -> int:
    """The largest power of two that is at most `n`, and at least 1."""
    return 1 << (max(n, 1).bit_length() - 1)


def cpu_lanes(runtime: Runtime, *dtypes: DType) -> int:
    """The lanes of one native vector of the widest of these types, as computed."""
    return min(runtime.limits.vector_bytes // max(compute_type(dtype).itemsize for dtype in dtypes), 16)


def cpu_share(runtime: Runtime, count: int, least: int) -> int:
    """How many of `count` pieces of work one CPU work-group takes, if fewer than `least` are not worth one."""
    return max(ceil_div(count, _TASKS_PER_CORE * runtime.limits.compute_units), least, 1)


def channel_parts(runtime: Runtime, images: int, channels: int, unit: int) -> tuple[int, int]:
    """The fewest parts of each image that keep the cores evenly busy, and the channels in each but the last.

    Those are a multiple of `unit`, so that two cores need not fight over a cache line.
    """
    cores = runtime.limits.compute_units
    parts = max(min(cores // math.gcd(images, cores) if images < 2 * cores else 1, channels // unit), 1)
    return parts, channels // unit // parts * unit if parts > 1 else channels


def gpu_group(runtime: Runtime, wanted: int = 256) -> int:
    return min(wanted, power_of_two_below(min(runtime.limits.group_items, runtime.limits.group_shape[0])))


def gpu_local_bytes(runtime: Runtime) -> int:
    """The local memory that a work-group may plan with. Arrays are aligned, and a driver may add a few bytes."""
    return runtime.limits.local_bytes - 256


def stride_of(stride: int) -> Index:
    """Strides of 0 and 1 choose other instructions, so they are compiled in."""
    return stride if stride in (0, 1) else index(stride)


def is_unit(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 1


def alignment(layout: Metadata) -> int:
    """How many elements the first lies after one that every access is aligned at."""
    return layout.offset % ALIGNMENT_CLASSES


def is_aligned(layout: Metadata, axis: int, lanes: int) -> bool:
    """Whether every `lanes` elements along `axis` can be one aligned access, or one shared element."""
    others = (s for a, (n, s) in enumerate(zip(layout.shape, layout.strides, strict=True)) if a != axis and n > 1)
    stride = layout.strides[axis]
    return stride == 0 or (stride == 1 and all(step % lanes == 0 for step in (layout.offset, *others)))


def merged(layouts: Sequence[Metadata], chosen: Sequence[int]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The sizes of the `chosen` axes of arrays of one shape, merged but at least one; and each array's strides."""
    parts = [select_axes(layout, chosen) for layout in layouts]
    shape, strides = merge_axes(parts[0].shape, (part.strides for part in parts))
    return (shape, strides) if shape else ((1,), [(0,)] * len(parts))


@dataclass(frozen=True)
class Divisor:
    """A run-time size that 32-bit indices are divided by with a multiplication and a shift."""

    size: Value
    magic: Value
    shift: Value

    @staticmethod
    def of(number: int) -> Divisor:
        number = max(number, 1)
        shift = 31 + (number - 1).bit_length()
        # Only a number that takes 64-bit indices, which do not use it, can have a larger one.
        magic = min(ceil_div(1 << shift, number), 2**32 - 1)
        return Divisor(size(number), fixed(magic, uint32), fixed(shift, uint32))

    def divmod(self, flat: Index) -> tuple[Value, Value]:
        """`flat` must not be negative."""
        flat = as_value(flat)
        if not flat.dtype == self.size.dtype == int32:
            quotient = assume_nonnegative(flat) // self.size
        elif group_size() == 1:
            quotient = ((flat.astype(uint32).astype(uint64) * self.magic) >> self.shift).astype(int32)
        else:
            # A GPU has the high word of a product at once. Intel's would take two branches to shift 64 bits.
            high = ((flat.astype(uint32) << 1).astype(uint64) * self.magic >> 32).astype(uint32)
            quotient = (high >> (self.shift - 31)).astype(int32)
        return assume_nonnegative(quotient), assume_nonnegative(flat - quotient * self.size)


@dataclass(frozen=True)
class Shape:
    """Splits a flat index into coordinates. The first is not wrapped, so its size is not needed."""

    inner: tuple[Divisor | int, ...]
    rank: int

    @staticmethod
    def of(sizes: Sequence[int], compiled_in: bool = False) -> Shape:
        return Shape(tuple(n if compiled_in else Divisor.of(n) for n in sizes[1:]), len(sizes))

    def coordinates(self, flat: Index) -> list[Index]:
        found: list[Index] = []
        for length in reversed(self.inner):
            if isinstance(length, int):
                flat, coordinate = divmod(flat, length)
            else:
                flat, coordinate = length.divmod(flat)
            found.append(coordinate)
        return [flat, *reversed(found)][: self.rank]


def dot(coordinates: Sequence[Index], strides: Sequence[Index]) -> Index:
    offset: Index = 0
    for coordinate, stride in zip(coordinates, strides, strict=True):
        offset = offset + coordinate * stride
    return offset


@dataclass(frozen=True)
class Axes:
    """Some axes of an array, walked in row-major order by one flat index."""

    shape: Shape
    strides: tuple[Index, ...]

    @staticmethod
    def of(sizes: Sequence[int], strides: Sequence[int]) -> Axes:
        merged, (steps,) = merge_axes(sizes, [strides])
        return Axes(Shape.of(merged), tuple(map(stride_of, steps)))

    @staticmethod
    def coarse(sizes: Sequence[int], strides: Sequence[int]) -> Axes:
        """As `of`, for axes outside every hot loop: sizes of 1 and strides of 0 compile no new kernel."""
        merged, (steps,) = merge_axes(sizes, [strides])
        return Axes(Shape.of(merged or (1,)), tuple(map(index, steps or (0,))))

    def offset(self, flat: Index) -> Index:
        return dot(self.shape.coordinates(flat), self.strides)

    @property
    def stride(self) -> Index | None:
        """The distance between neighbours, if it is the same everywhere."""
        return None if len(self.strides) > 1 else self.strides[0] if self.strides else 0

    def multiples_of(self, lanes: int) -> bool:
        """On the host: whether every offset is a multiple of `lanes`."""
        return all(on_host(stride) % lanes == 0 for stride in self.strides)

    def runs_of(self, lanes: int) -> bool:
        """On the host: whether each `lanes` indices from a multiple of `lanes` make one aligned vector."""
        length = self.shape.inner[-1] if self.shape.inner else lanes
        whole = on_host(length if isinstance(length, int) else length.size) % lanes == 0
        outer = all(on_host(stride) % lanes == 0 for stride in self.strides[:-1])
        return bool(self.strides) and is_unit(self.strides[-1]) and whole and outer


def fresh_local_id(counter: Index, length: Value) -> Value:
    """`local_id()`, in a form that seems to depend on a loop's `counter`, since the sign of a `length` is not known.

    What is derived from it is computed where it is used. A compiler would do that once, and keep it all in registers.
    """
    total = length + counter
    return assume_nonnegative(local_id() ^ (total >> (8 * total.dtype.itemsize - 1)).astype(int32))


def lane_numbers(lanes: int) -> Value:
    return vector(list(range(lanes)))


def load_lanes(data: Pointer, offset: Index, stride: Index, lanes: int, aligned: bool = False) -> Value:
    """Elements `stride` apart. With a stride of 0 this is a scalar, which stands for every lane."""
    if lanes == 1 or (isinstance(stride, int) and stride == 0):
        return data[offset]
    if is_unit(stride):
        return data.load(offset, lanes, aligned=aligned)
    return vector([data[offset + lane * stride] for lane in range(lanes)])


def store_lanes(data: Pointer, offset: Index, stride: Index, value: Value, lanes: int, aligned: bool = False) -> None:
    value = constant(value, value.dtype, lanes)
    if is_unit(stride):
        data.store(offset, value, aligned=aligned and lanes > 1)
    else:
        if (data.dtype, value.dtype) == (bfloat16, float32):
            # A CPU rounds all the lanes in the time of one.
            data, value = recast(data, uint16), bfloat16_bits(value)
        for lane in range(lanes):
            data[offset + lane * stride] = value[lane]


def read_ahead(data: Pointer, offset: Index, stride: Index, count: int) -> None:
    """For a loop on a CPU that reads `count` consecutive elements at each trip."""
    if is_unit(stride) and count > 1:
        for ahead in range(_AHEAD_BYTES, _AHEAD_BYTES + count * data.dtype.itemsize, 64):
            data.prefetch(offset + ahead // data.dtype.itemsize)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose as many vectors as each has lanes.

    Each step is one x86 instruction that needs no index register: first within groups of four lanes, then
    between those groups.
    """
    n, vectors = len(rows), list(rows)

    def exchange(distance: int, low: Sequence[int], high: Sequence[int]) -> None:
        for first in (i for i in range(n) if not i & distance):
            a, b = vectors[first], vectors[first + distance]
            vectors[first], vectors[first + distance] = shuffle(a, b, low), shuffle(a, b, high)

    if n == 2:
        exchange(1, (0, 2), (1, 3))
    if n <= 2:
        return vectors
    quads = range(0, n, 4)
    exchange(1, *([q + i for q in quads for i in (h, n + h, h + 1, n + h + 1)] for h in (0, 2)))
    exchange(2, *([q + i for q in quads for i in (h, h + 1, n + h, n + h + 1)] for h in (0, 2)))
    vectors = [vectors[q + i] for q in quads for i in (0, 2, 1, 3)]
    for distance in (4, 8)[: n // 8]:
        exchange(distance, *([q + i for q in range(h, 2 * n, 8) for i in range(4)] for h in (0, 4)))
    return vectors
