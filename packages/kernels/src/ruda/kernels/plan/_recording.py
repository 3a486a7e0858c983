"""Joins the plans that a Python function runs into one, which can then run without the function."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, TypeVar

from ruda.core import Metadata
from ruda.kernels._runtime.array import DeviceArray
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import Storage
from ruda.kernels.plan._data import Array, Call, Plan, Ref, Scalar
from ruda.kernels.plan._nesting import Renaming

R = TypeVar("R")

# By the thread that each listens to.
recordings: dict[int, Recording] = {}


class Recording:
    """Listens to what one thread does with `inputs`, which are tensors, and with the memory that it allocates.

    The plan is right for other inputs that have the same layouts, up to the remainder of each offset by 16, and that
    share storages in the same way and at the same distances. A number that an operator is given is fixed in the plan,
    unless it is the very object of one of `variables`. Whatever else the function's choices depend on is for the caller
    to tell apart. Unlike an assignment, the plan does not mend a spoiled input by overwriting it.
    """

    def __init__(self, runtime: Runtime, inputs: Sequence[DeviceArray], variables: Sequence[Any] = ()) -> None:
        self._runtime, self._variables = runtime, variables
        self._inputs = tuple(Array(x._layout) for x in inputs)
        # Each storage's array, and the byte from which that counts its offsets.
        self._arrays: weakref.WeakKeyDictionary[Storage, tuple[Array, int]] = weakref.WeakKeyDictionary()
        self._calls: list[Call] = []
        self._unused: list[Scalar] = []
        self._unseen = set(range(len(variables)))
        self._is_faithful = True
        for x, array in zip(inputs, self._inputs, strict=True):
            first, _ = self._arrays.setdefault(x._storage, (array, (x._offset - x._layout.offset) * x.dtype.itemsize))
            if x._runtime is not runtime or x._storage.loan is not None or first.layout.dtype != x.dtype:
                self._is_faithful = False

    @staticmethod
    def current() -> Recording | None:
        """The one that listens to this thread."""
        return recordings.get(get_ident())

    @staticmethod
    def abandon() -> None:
        """Say that this thread is doing what no plan can repeat. Uploads and reads say so themselves."""
        if recordings and (recording := recordings.get(get_ident())):
            recording._is_faithful = False

    def run(self, function: Callable[[], R]) -> R:
        """Call `function`, which does its work as always. Recordings do not nest: an outer one is abandoned."""
        thread, outer = get_ident(), self.current()
        self.abandon()
        try:
            recordings[thread] = self
            return function()
        finally:
            # No call comes first, in which Ctrl-C could leave the thread recording.
            if outer is None:
                del recordings[thread]
            else:
                recordings[thread] = outer

    def finish(self, results: Sequence[DeviceArray]) -> Plan | None:
        """The plan that gives `results`, or None if the function did more than a plan can, or ignored a variable."""
        if not self._is_faithful or self._unseen or any(x._storage not in self._arrays for x in results):
            return None
        refs = tuple(self._ref(x._storage, x._meta) for x in results)
        return Plan(self._runtime, self._inputs, refs, tuple(self._calls), tuple(self._unused))

    def _ref(self, storage: Storage, view: Metadata, start: int = 0) -> Ref:
        """`view` of `storage`, `start` elements further on, as a view of its array."""
        array, origin = self._arrays[storage]
        return Ref.of(array, view).shifted(start - origin // view.dtype.itemsize)

    def _allocated(self, x: DeviceArray) -> None:
        self._arrays[x._storage] = Array(x._layout), 0

    def _ran(self, plan: Plan, storages: Sequence[Any], starts: Sequence[int] | None, numbers: Sequence[Any]) -> None:
        """`storages` are those of `plan.arrays()`, and `numbers` those that the operator was given."""
        if plan.runtime is not self._runtime or any(x not in self._arrays for x in storages[: len(plan.inputs)]):
            self._is_faithful = False
        if not self._is_faithful:
            return
        layouts = [array.layout for array in plan.inputs]
        operands = list(map(self._ref, storages, layouts, starts or itertools.repeat(0)))
        # The alignment of wider elements depends on more of an input's offset than the plan knows.
        if any(x.dtype.itemsize > x.array.layout.dtype.itemsize and x.array in self._inputs for x in operands):
            self._is_faithful = False
        rename = Renaming(plan.inputs, operands)
        made = {x.array for x in plan.results if x.array.data is None}.difference(plan.inputs)
        for array, storage in zip(plan.arrays(), storages, strict=True):
            if array in made:
                self._arrays[storage] = rename.array(array), 0

        def scalar(old: Scalar) -> Scalar:
            if old.source is None:
                return old
            for source, variable in enumerate(self._variables):
                if variable is numbers[old.source]:
                    self._unseen.discard(source)
                    return old._replace(source=source)
            return Scalar.of(old.convert(numbers[old.source]), old.dtype)

        self._calls += [call._rebound(rename.ref, scalar) for call in plan.calls]
        self._unused += map(scalar, plan.unused)
