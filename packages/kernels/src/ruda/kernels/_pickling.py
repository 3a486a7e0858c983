"""The stored form of a tensor. Pickles name `load`, so it can never move or drop a version.

Version 1 is `(1, dtype name, shape, order, data)`: `data` has the elements as little-endian bytes without
gaps, and `order` lists the axes from the slowest to the fastest.
"""

from typing import Any

import numpy as np

from ruda.core import RudaError
from ruda.core.dtypes import as_dtype
from ruda.core.metadata import memory_order
from ruda.kernels._tensor.creation import asarray
from ruda.kernels._tensor.tensor import Tensor


def dump(tensor: Tensor) -> tuple[Any, ...]:
    order = memory_order(tensor._layout)
    return 1, tensor.dtype.name, tensor.shape, order, tensor.numpy().transpose(order).tobytes()


def load(version: int, *fields: Any) -> Tensor:
    """The tensor, on the default runtime."""
    if version != 1:
        raise RudaError(f"this tensor was pickled in format {version} by a newer ruda; upgrade to read it")
    dtype, shape, order, data = fields
    stored = np.frombuffer(data, as_dtype(dtype, "unpickling")).reshape([shape[axis] for axis in order])
    return asarray(stored.transpose(np.argsort(order).astype(int)))
