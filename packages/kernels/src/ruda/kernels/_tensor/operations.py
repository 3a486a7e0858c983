"""The formulas behind `Tensor`'s operators, with a defined result for every input."""

import operator
from collections.abc import Callable

from ruda.core._dtypes import UNSIGNED
from ruda.kernels._tensor.elementwise import Operation
from ruda.kernels.dsl import Value, bitcast, constant, device, where

_NUMBERS, _BITS = (1, 2), (0, 1)


def _wrapping(op: Callable[..., Value]) -> Callable[..., Value]:
    """Signed overflow is undefined in C, and unsigned overflow wraps as NumPy's does."""

    def formula(*values: Value) -> Value:
        dtype = values[0].dtype
        if dtype.kind != "i":
            return op(*values)
        return bitcast(op(*(bitcast(value, UNSIGNED[dtype.itemsize]) for value in values)), dtype)

    return formula


_negate, _multiply = _wrapping(operator.neg), _wrapping(operator.mul)


def _harmless(divisor: Value) -> Value:
    """Dividing by 0 traps on a CPU, and so does dividing the lowest integer by -1."""
    return where(divisor == 0 if divisor.dtype.kind == "u" else (divisor == 0) | (divisor == -1), 1, divisor)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a // b
    quotient = where(b == 0, 0, a // _harmless(b))
    return quotient if a.dtype.kind == "u" else where(b == -1, _negate(a), quotient)


def _remainder(a: Value, b: Value) -> Value:
    return a % (b if a.dtype.kind == "f" else _harmless(b))


@device
def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return base**exponent
    lanes = max(base.lanes, exponent.lanes)
    result, square = constant(1, base.dtype, lanes), base
    for bit in range(8 * base.dtype.itemsize):
        result = where((exponent >> constant(bit, base.dtype)) & 1, _multiply(result, square), result)
        square = _multiply(square, square)
    if base.dtype.kind == "u":
        return result
    # As in PyTorch, a negative power truncates to 0 unless the base is 1 or -1.
    return where((exponent < 0) & (base != 1) & (base != -1), 0, result)


def _in_range(count: Value) -> Value:
    return bitcast(count, UNSIGNED[count.dtype.itemsize]) < 8 * count.dtype.itemsize


def _left_shift(a: Value, count: Value) -> Value:
    return where(_in_range(count), _wrapping(operator.lshift)(a, where(_in_range(count), count, 0)), 0)


def _right_shift(a: Value, count: Value) -> Value:
    shifted = a >> where(_in_range(count), count, 8 * a.dtype.itemsize - 1)
    return shifted if a.dtype.kind == "i" else where(_in_range(count), shifted, 0)


def _absolute(x: Value) -> Value:
    return where(x < 0, _negate(x), x) if x.dtype.kind == "i" else abs(x)


OPERATIONS = {
    "add": Operation("add", _wrapping(operator.add)),
    "sub": Operation("subtract", _wrapping(operator.sub), takes=_NUMBERS),
    "mul": Operation("multiply", _multiply),
    "truediv": Operation("divide", operator.truediv, "float"),
    "floordiv": Operation("floor_divide", _floor_divide, takes=_NUMBERS),
    "mod": Operation("remainder", _remainder, takes=_NUMBERS),
    "pow": Operation("power", _power, takes=_NUMBERS),
    "and": Operation("bitwise_and", operator.and_, takes=_BITS),
    "or": Operation("bitwise_or", operator.or_, takes=_BITS),
    "xor": Operation("bitwise_xor", operator.xor, takes=_BITS),
    "lshift": Operation("left_shift", _left_shift, takes=(1,)),
    "rshift": Operation("right_shift", _right_shift, takes=(1,)),
    "neg": Operation("negative", _negate, takes=_NUMBERS),
    "abs": Operation("abs", _absolute),
    "invert": Operation("invert", operator.invert, takes=_BITS),
    "lt": Operation("less", operator.lt, "comparison"),
    "le": Operation("less_equal", operator.le, "comparison"),
    "gt": Operation("greater", operator.gt, "comparison"),
    "ge": Operation("greater_equal", operator.ge, "comparison"),
    "eq": Operation("equal", operator.eq, "comparison"),
    "ne": Operation("not_equal", operator.ne, "comparison"),
}
