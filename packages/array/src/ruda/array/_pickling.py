"""The stored form of an `Array`: a tensor, and whether it is a scalar. Pickles name `load`, so it can never move."""

from __future__ import annotations

from ruda.array import _array
from ruda.kernels import Tensor


def load(tensor: Tensor, is_scalar: bool) -> _array.Array:
    array = tensor.as_subclass(_array.Array)
    return array if is_scalar else _array.as_0d_array(array)
