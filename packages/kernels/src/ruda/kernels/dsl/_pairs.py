"""Pairs of bfloat16s. A pair is a uint32, with the first of the two in its low half."""

from ruda.core import KernelError
from ruda.core.dtypes import bfloat16, float32, uint16, uint32
from ruda.kernels._ir import Type
from ruda.kernels.dsl._functions import shuffle
from ruda.kernels.dsl._memory import Pointer, recast
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Operand, Value, convert

_MOST_LANES = 16


def dot_pairs(total: Value, a: Value, b: Value) -> Value:
    """The float32 `total`, plus the product of the second halves of `a` and `b`, plus that of their first halves.

    Every device has it, and it is one instruction where `Limits.bfloat16_pairs` holds. That one takes denormal factors
    and sums as zero.
    """
    if (total.dtype, a.dtype, b.dtype) != (float32, uint32, uint32):
        raise KernelError(f"dot_pairs needs a float32 and two uint32s, got {total.dtype}, {a.dtype} and {b.dtype}")
    factors = (convert(x, Type(uint32, total.lanes))._node for x in (a, b))
    return Value(current().emit("dot_pairs", Type(float32, total.lanes), total._node, *factors))


def load_pairs(data: Pointer, index: Operand, lanes: int = 1) -> Value:
    """`lanes` consecutive pairs from element `index` on, which need not be aligned as a uint32 is."""
    if data.dtype != bfloat16:
        raise KernelError(f"load_pairs needs a pointer to bfloat16, not a {data._node.type}")
    if 2 * lanes > _MOST_LANES:
        start = data + index
        return shuffle(load_pairs(start, 0, lanes // 2), load_pairs(start, lanes, lanes // 2), range(lanes))
    return Value(current().emit("pairs", Type(uint32, lanes), recast(data, uint16).load(index, 2 * lanes)._node))
