"""Strided memory on a device: the part of a tensor that a launch needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

from ruda.core import DeviceError, Metadata
from ruda.core.dtypes import DType
from ruda.kernels._runtime import interop
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.pool import Storage
from ruda.kernels._runtime.selection import get_runtime, runtime_in_use

# No access is wider than this many elements, so one plan serves all arrays that start alike within it.
ALIGNMENT_CLASSES = 16


class DeviceArray:
    """`_layout` keeps only the alignment class of the offset, so that it can key a plan."""

    __slots__ = ("__weakref__", "_layout", "_offset", "_runtime", "_storage")

    _layout: Metadata
    _offset: int
    _runtime: Runtime
    _storage: Storage

    @classmethod
    def _over(cls, runtime: Runtime, storage: Storage, meta: Metadata) -> Self:
        array = object.__new__(cls)
        array._runtime, array._storage, array._offset = runtime, storage, meta.offset
        in_range = meta.offset < ALIGNMENT_CLASSES
        array._layout = meta if in_range else meta._replace(offset=meta.offset % ALIGNMENT_CLASSES)
        return array

    @classmethod
    def _empty(cls, runtime: Runtime, layout: Metadata) -> Self:
        """New memory for a dense layout."""
        return cls._over(runtime, runtime._new_storage(layout.size * layout.dtype.itemsize), layout)

    @classmethod
    def _borrow(cls, operator: str, operands: Sequence[Any], preferred: Runtime | None = None) -> Sequence[Any]:
        """`operands`, with other libraries' device arrays wrapped. Those with no queue join the rest."""
        backends = [None if x is None or isinstance(x, _NEVER_FOREIGN) else interop.backend_of(x) for x in operands]
        if not any(backends):
            return operands
        result = list(operands)
        for position in sorted(range(len(result)), key=lambda position: not interop.has_own_queue(result[position])):
            if backend := backends[position]:
                found = (x._runtime for x in result if isinstance(x, DeviceArray))
                anchor = next(found, preferred or runtime_in_use())
                result[position] = cls._over(*interop.borrow(backend, result[position], anchor, operator))
        return result

    @property
    def _meta(self) -> Metadata:
        layout = self._layout
        return layout if layout.offset == self._offset else layout._replace(offset=self._offset)

    def _view(self, meta: Metadata) -> Self:
        return self._over(self._runtime, self._storage, meta)

    @property
    def dtype(self) -> DType:
        return self._layout.dtype


_NEVER_FOREIGN = (DeviceArray, int, float)


def shared_runtime(operator: str, operands: Iterable[object]) -> Runtime:
    """The one runtime of the device arrays among `operands`, or the default if there are none."""
    runtime = None
    for operand in operands:
        if isinstance(operand, DeviceArray) and operand._runtime is not runtime:
            if runtime is not None:
                same = runtime.device.spec == operand._runtime.device.spec
                raise DeviceError(
                    f"{operator}: operands are on different {'queues' if same else 'devices'}, "
                    f"{runtime} and {operand._runtime}; move one with .to(runtime)"
                )
            runtime = operand._runtime
    return runtime or get_runtime()
