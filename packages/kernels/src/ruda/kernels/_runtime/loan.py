"""Memory that ruda shares with another library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, ShapeError
from ruda.core.dtypes import as_dtype


class Loan:
    """Keeps the other library's array alive, and orders its work with ours where the queues do not.

    `start` is where the array begins in the storage, in bytes.
    """

    def __init__(self, owner: object, start: int = 0, read_only: bool = False) -> None:
        self.owner, self.start, self.read_only = owner, start, read_only

    def before(self) -> None:
        """Called before work on the memory is queued."""

    def after(self) -> None:
        """Called after work on the memory is queued."""


def layout_in_elements(
    shape: Sequence[int], strides: Sequence[int], offset: int, dtype: Any, operator: str
) -> Metadata:
    """Another library's layout, whose strides and offset are in bytes."""
    if not np.dtype(dtype).isnative:
        raise DTypeError(f"{operator}: a device array must have the machine's byte order, not {dtype}")
    element = as_dtype(dtype, operator)
    sizes = tuple(map(int, shape))
    steps = tuple(int(stride) if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True))
    if any(step % element.itemsize for step in (offset, *steps)):
        raise ShapeError(
            f"{operator}: the array's address and its strides {tuple(strides)} must be multiples of its "
            f"{element.itemsize}-byte elements; copy it first"
        )
    return Metadata(sizes, tuple(int(s) // element.itemsize for s in strides), int(offset) // element.itemsize, element)


def strides_in_bytes(meta: Metadata) -> tuple[int, ...]:
    return tuple(stride * meta.dtype.itemsize for stride in meta.strides)
