"""Updates of one element that no other work-item can come between."""

from ruda.core import KernelError
from ruda.kernels._ir import Type
from ruda.kernels.dsl._memory import Index, Pointer
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import Operand, Value, convert


def _atomic(kind: str, array: Pointer, index: Index, value: Operand) -> Value:
    if not isinstance(array, Pointer):
        raise KernelError(f"atomic_{kind} takes an argument or a local array, an index and a value: (x, (i, j), 1)")
    if array.dtype.itemsize < 4:
        raise KernelError(f"atomic_{kind} needs integers or floats of 32 or 64 bits, not {array.dtype}")
    type = Type(array.dtype)
    operands = array._node, array._subscript(index)._node, convert(value, type)._node
    return Value(current().emit("atomic", type, *operands, attr=kind))


def atomic_add(array: Pointer, index: Index, value: Operand) -> Value:
    """Do `array[index] += value` atomically, in global or local memory, and give the element as it was.

    The elements are integers or floats of 32 or 64 bits; the latter need `limits.atomics64`. Items take their turns
    in any order, so a sum of floats may round differently in each run. Other accesses are not ordered by it.
    """
    return _atomic("add", array, index, value)


def atomic_min(array: Pointer, index: Index, value: Operand) -> Value:
    """As `atomic_add`, for the `minimum` of the element and `value`."""
    return _atomic("min", array, index, value)


def atomic_max(array: Pointer, index: Index, value: Operand) -> Value:
    """As `atomic_add`, for the `maximum` of the element and `value`."""
    return _atomic("max", array, index, value)
