"""The kernel language: Python functions that run on OpenCL and CUDA devices.

A kernel is traced. Python values are compile-time constants, and `Value`s are computed on the device.
`docs/users/kernels.md` is the guide.
"""

from ruda.kernels.dsl import _elementary as _elementary
from ruda.kernels.dsl import _elementary_double as _elementary_double
from ruda.kernels.dsl._atomics import atomic_add, atomic_max, atomic_min
from ruda.kernels.dsl._control import unrolled
from ruda.kernels.dsl._formula import Formula
from ruda.kernels.dsl._functions import (
    bitcast,
    ceil,
    constant,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    fmod,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    reduce_lanes,
    rsqrt,
    shuffle,
    sin,
    sqrt,
    tanh,
    vector,
    where,
)
from ruda.kernels.dsl._group import barrier, global_id, group_count, group_id, group_reduce, group_size, local_id
from ruda.kernels.dsl._kernel import Kernel, kernel
from ruda.kernels.dsl._memory import Pointer, RegisterTile, local_array
from ruda.kernels.dsl._rewrite import device
from ruda.kernels.dsl._values import Value

__all__ = [
    "Formula",
    "Kernel",
    "Pointer",
    "RegisterTile",
    "Value",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "barrier",
    "bitcast",
    "ceil",
    "constant",
    "cos",
    "device",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "fmod",
    "global_id",
    "group_count",
    "group_id",
    "group_reduce",
    "group_size",
    "isnan",
    "kernel",
    "local_array",
    "local_id",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "reduce_lanes",
    "rsqrt",
    "shuffle",
    "sin",
    "sqrt",
    "tanh",
    "unrolled",
    "vector",
    "where",
]
