"""Bad values that only a kernel can see. It leaves a record, which the host reads when it next waits."""

import numpy as np
from numpy.typing import NDArray

from ruda.core._dtypes import int64
from ruda.core._metadata import dense
from ruda.kernels._runtime.pool import Storage

# Whether the fault happened, a value that caused it, and the bound that the value broke.
RECORD = dense((3,), int64)
RECORD_BYTES = RECORD.size * RECORD.dtype.itemsize


class Fault:
    """One kind of fault of one operator. A launch takes it as an array of the layout `RECORD`."""

    __slots__ = ("_message", "_storage")
    _offset = 0

    def __init__(self, message: str, storage: Storage) -> None:
        """`message` may have the fields `{value}` and `{bound}`."""
        self._message, self._storage = message, storage

    def describe(self, record: NDArray[np.uint8]) -> str | None:
        happened, value, bound = record.view(int64).tolist()
        return self._message.format(value=value, bound=bound) if happened else None
