"""The result of max pooling with indices. Pickles name this module."""

from typing import NamedTuple

from ruda.kernels import Tensor


class Maxima(NamedTuple):
    """`indices` has each maximum's position in its own plane of `x`, counted in row-major order."""

    output: Tensor
    indices: Tensor
