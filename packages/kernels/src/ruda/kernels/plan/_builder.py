"""Collects the launches of a plan."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ruda.core import Metadata, OutOfMemoryError
from ruda.core.dtypes import DType, as_dtype, int32
from ruda.core.metadata import dense, memory_order
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES, DeviceArray
from ruda.kernels._runtime.faults import RECORD, BadIndexError, BadValueError
from ruda.kernels._runtime.interface import ZERO_BYTES, Runtime
from ruda.kernels._runtime.tensor_maps import TensorMap
from ruda.kernels.plan._data import Array, Call, Check, Plan, Ref, Scalar
from ruda.kernels.plan._nesting import Renaming

_constants: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
# The `source` of the number of a slice, until `Builder.slices` replaces it. Those of a call's numbers count from 0.
_slice_sources = itertools.count(-1, -1)


class _Kernel(Protocol):
    def _call(self, grid: Any, group: Any, work: float, arguments: dict[str, Any]) -> Call: ...


def _copied(call: Call, moves: dict[Array, tuple[Array, int]], source: int, number: int) -> Call:
    """`call` with another array and a distance for each of `moves`, and with `number` for the scalar at `source`."""

    def moved(ref: Ref) -> Ref:
        if ref.array not in moves:
            return ref
        array, distance = moves[ref.array]
        return Ref.of(array, ref.shifted(distance))

    return call._rebound(moved, lambda x: Scalar.of(x.convert(number), x.dtype) if x.source == source else x)


class Builder:
    """A plan in the making, for one runtime. `name` is that of its operator, for error messages.

    Plans nest by concatenation: a function that is given the builder adds its launches to those so far.

    A graph first runs an operator's body on a builder that `is_dry`, to learn its results. That one traces no kernel.
    """

    is_dry = False

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.runtime, self.name = runtime, name
        self.calls: list[Call] = []
        self._unused: list[Scalar] = []
        self._made: list[Array] = []
        self._steady: set[Array] = set()
        self._prepared: set[Array] = set()

    def empty(self, layout: Metadata) -> Ref:
        """New memory with a dense layout. It is a result if the operator returns it, and otherwise scratch.

        Scratch lives from the first launch that uses it to the last.
        """
        self.runtime._require(layout.dtype, self.name)
        if layout.size * layout.dtype.itemsize > (most := self.runtime.limits.allocation_bytes):
            raise OutOfMemoryError(
                f"{self.name}: a result of shape {layout.shape} exceeds the device's largest buffer, {most >> 20:,} MiB"
            )
        ref = Ref.new(layout._replace(offset=0))
        self._made.append(ref.array)
        return ref

    def empty_like(self, x: Metadata, dtype: DType | None = None) -> Ref:
        """`empty` with the shape of `x`, and its order of axes in memory."""
        return self.empty(dense(x.shape, x.dtype if dtype is None else dtype, memory_order(x)))

    def constant(self, make: Callable[..., NDArray[Any] | DeviceArray], *arguments: Hashable) -> Ref:
        """A table on the device with the values of `make(*arguments)`, which the plans that ask for it share."""
        # 1, 1.0 and True are equal, and so are the two zeros.
        key = self.runtime, make, arguments, *[repr(x) for x in arguments if isinstance(x, int | float | complex)]
        if (array := _constants.get(key)) is None:
            table = make(*arguments)
            data = table if isinstance(table, DeviceArray) else self._upload(table)
            array = _constants.setdefault(key, Array(data._layout, data))
        return Ref.of(array)

    def _upload(self, table: NDArray[Any]) -> DeviceArray:
        data = DeviceArray._empty(self.runtime, dense(table.shape, as_dtype(table.dtype, self.name)))
        self.runtime._upload(data._storage, 0, np.ascontiguousarray(table).reshape(-1).view(np.uint8))
        return data

    def zeros(self, dtype: DType) -> Ref:
        """A row of 64 KiB that always reads as zero."""
        layout = dense((ZERO_BYTES // dtype.itemsize,), dtype)
        return Ref.of(Array(layout, DeviceArray._over(self.runtime, self.runtime._zero_storage(), layout)))

    def check(self, message: str, *, of_index: bool = True, spoils: Iterable[Ref] = ()) -> Ref:
        """A record to which kernels can `report` a bad value. `message` may quote `{value}` and `{bound}`.

        A report becomes an IndexError or, unless it is `of_index`, a RuntimeError, at the thread's next read. It spoils
        what the kernels that are given the record write, the arrays in `spoils`, and all that is computed from those.
        """
        kind = BadIndexError if of_index else BadValueError
        return Ref.of(Array(RECORD, check=Check(message, kind, tuple(ref.array for ref in spoils))))

    def is_steady(self, x: Ref) -> bool:
        """Whether `x` is expected to hold the same values at the next call, as a weight does under `jit`.

        It may then pay to `prepare` another form of it. The results' layouts must not depend on the answer.
        """
        return x.array in self._steady or x.array.data is not None

    def prepare(self, x: Ref) -> None:
        """Keep the array of `x` from call to call, if it has been computed from steady arrays alone.

        Its launches then run only when one of those has been written. In an eager call this does nothing.
        """
        self._prepared.add(x.array)

    def fork(self) -> Builder:
        """An empty builder that knows the same arrays, for launches that this one may `extend` itself with."""
        other = Builder(self.runtime, self.name)
        other._steady = self._steady.copy()
        return other

    def launch(
        self, kernel: _Kernel, grid: int | Sequence[int], group: int | Sequence[int], work: float, /, **arguments: Any
    ) -> None:
        """Add `grid` work-groups of `group` items. `work` is a rough count of multiply-adds.

        On a GPU, a launch with much work is split, so its work-groups must not wait for one another.

        Run-time arguments are made with `ruda.kernels.dsl.arguments`. Anything else is a compile-time constant.
        """
        self._add_launch(kernel._call(grid, group, work, arguments))

    def _add_launch(self, call: Call) -> None:
        if 0 in call.grid:
            self._unused += call.scalars
        else:
            self._add(call)

    def _add(self, call: Call) -> None:
        self.calls.append(call)
        if self._steady:
            written = {ref.array for ref in call.writes}
            is_steady = all(self.is_steady(ref) or ref.array in written or ref.array.check for ref in call.refs)
            (self._steady.update if is_steady else self._steady.difference_update)(written)

    def slices(
        self, length: int, step: int = 1, strides: Mapping[Ref, int] | None = None
    ) -> Iterator[tuple[range, Scalar]]:
        """Loop over `range(length)`, `step` indices at a time: each slice, and its number as an int32 for kernels.

        The loop's body runs only for a few slices, and the others get copies of their launches. So slices of one size
        may differ only in that number, and in that the arrays of `strides` lie so many elements further on for each
        index, in the dtype that all their views must have. What the body takes from `empty` is scratch of one slice.
        """
        source, distances = next(_slice_sources), {ref.array: step * by for ref, by in (strides or {}).items()}
        # Kernels are chosen by the alignment of their views, which recurs after so many slices.
        period = ALIGNMENT_CLASSES // math.gcd(ALIGNMENT_CLASSES, *distances.values())
        planned: list[tuple[list[Call], list[Array]]] = []
        for number, start in enumerate(range(0, length, step)):
            if number < period or start + step > length:
                first_call, first_array = len(self.calls), len(self._made)
                yield range(start, min(start + step, length)), Scalar(int32, source)
                planned.append((self.calls[first_call:], self._made[first_array:]))
                del self.calls[first_call:]
                calls, moves = planned[-1][0], {}
            else:
                calls, scratch = planned[number % period]
                moves = {array: (array, (number - number % period) * by) for array, by in distances.items()}
                moves |= {array: (Array(array.layout), 0) for array in scratch}
                self._made += [moves[array][0] for array in scratch]
            self.calls += [_copied(call, moves, source, number) for call in calls]
        self._unused = [scalar for scalar in self._unused if scalar.source != source]

    def extend(self, other: Builder) -> None:
        """Add the launches that another builder has collected."""
        for call in other.calls:
            self._add(call)
        self._prepared |= other._prepared
        self._unused += other._unused
        self._made += other._made

    def include(self, plan: Plan, rename: Renaming) -> None:
        """Add the launches of a finished plan."""
        for call in plan.calls:
            self._add(call._rebound(rename.ref, rename.scalar))
        self._unused += map(rename.scalar, plan.unused)
        self._prepared.update(map(rename.array, plan.prepared))

    def note_map(self, formula: Callable[..., Any], outputs: Sequence[Ref], inputs: Sequence[Any]) -> None:
        """Tell a dry builder of a map, in place of its launch."""
        raise NotImplementedError

    def note_boxes(self, out: Ref, boxes: Sequence[tuple[Sequence[range], Any]]) -> None:
        """Tell a dry builder of the spans and the source of each box of `out`, in place of their launch."""
        raise NotImplementedError

    def note_call(self, operator: Any, arguments: dict[str, Any]) -> list[Ref]:
        """Tell a dry builder of a call of another operator, in place of its launches. It gives the results."""
        raise NotImplementedError

    def skip(self) -> None:
        """Tell a dry builder that there would be launches here."""
        raise NotImplementedError

    def map_tensors(self, *maps: tuple[TensorMap, Ref]) -> None:
        """Give the last launch these tensor maps, each of the array from the first element of a view on."""
        self.calls[-1] = self.calls[-1]._replace(tensor_maps=maps)

    def finish(self, inputs: Iterable[Ref], results: Iterable[Ref]) -> Plan:
        """The plan of the launches so far, which takes the whole array of each of `inputs`."""
        arrays = tuple(ref.array for ref in inputs)
        return Plan(
            self.runtime, arrays, tuple(results), tuple(self.calls), tuple(self._unused), frozenset(self._prepared)
        )
