"""The lower level of the kernel language, for authors of skeletons and of numerical formulas."""

from ruda.kernels.dsl._control import compiler_unrolled, rolled, unrolled_if_known
from ruda.kernels.dsl._elementary import polynomial
from ruda.kernels.dsl._functions import first_true, wrapping
from ruda.kernels.dsl._group import WARP, by_shuffles, leave_room_for, local_barrier, shuffle_xor
from ruda.kernels.dsl._memory import bfloat16_bits, narrowed_for, recast, spill_registers
from ruda.kernels.dsl._pairs import dot_pairs, load_pairs
from ruda.kernels.dsl._raw import Raw
from ruda.kernels.dsl._values import as_value, assume_nonnegative, binary, call, known

__all__ = [
    "WARP",
    "Raw",
    "as_value",
    "assume_nonnegative",
    "bfloat16_bits",
    "binary",
    "by_shuffles",
    "call",
    "compiler_unrolled",
    "dot_pairs",
    "first_true",
    "known",
    "leave_room_for",
    "load_pairs",
    "local_barrier",
    "narrowed_for",
    "polynomial",
    "recast",
    "rolled",
    "shuffle_xor",
    "spill_registers",
    "unrolled_if_known",
    "wrapping",
]
