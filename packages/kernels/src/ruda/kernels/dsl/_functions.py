"""The functions of device values: selection, vectors and mathematics."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from ruda.core import KernelError
from ruda.core.dtypes import UNSIGNED, bool_, float32, int32
from ruda.kernels._ir import Type
from ruda.kernels.dsl._memory import Pointer, reinterpret
from ruda.kernels.dsl._trace import current
from ruda.kernels.dsl._values import (
    Operand,
    Value,
    as_value,
    call,
    check_lanes,
    common_type,
    convert,
    is_nonnegative,
    select,
    value_dtype,
)
from ruda.kernels.dsl.complex import Complex, is_complex, parts


def constant(number: Operand, dtype: Any, lanes: int = 1) -> Value:
    """A value of the given type with `number` in every lane."""
    return convert(number, Type(value_dtype(dtype), check_lanes(lanes)))


@overload
def where(condition: Operand, a: Pointer, b: Pointer) -> Pointer: ...
@overload
def where(condition: Operand, a: Operand, b: Operand) -> Value: ...
@overload
def where(condition: Operand, a: Complex, b: Complex | Operand) -> Complex: ...
@overload
def where(condition: Operand, a: Operand, b: Complex) -> Complex: ...
def where(condition: Operand, a: Any, b: Any) -> Value | Pointer | Complex:
    """`a` where `condition` holds, else `b`. Both are computed, so neither may read out of bounds."""
    mask = as_value(condition)
    if is_complex(a) or is_complex(b):
        type = common_type(*parts(a), *parts(b), 0.0)
        return Complex(*(select(mask, convert(p, type), q) for p, q in zip(parts(a), parts(b), strict=True)))
    if not (isinstance(a, Pointer) and isinstance(b, Pointer)):
        return select(mask, a, b)
    if a._node.type != b._node.type or mask.lanes != 1:
        raise KernelError(f"where() needs a scalar condition and pointers of one type, got {a} and {b}")
    return Pointer(current().emit("select", a._node.type, mask.astype(bool_)._node, a._node, b._node))


def _pair(a: Operand, b: Operand) -> tuple[Value, Value]:
    type = common_type(a, b)
    return convert(a, type), convert(b, type)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller operand, or NaN if either is NaN."""
    a, b = _pair(a, b)
    return select((a < b) | isnan(a) if a.dtype.kind == "f" else a < b, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger operand, or NaN if either is NaN."""
    a, b = _pair(a, b)
    result = select((a > b) | isnan(a) if a.dtype.kind == "f" else a > b, a, b)
    result._node.nonnegative |= is_nonnegative(a) or is_nonnegative(b)
    return result


def isnan(x: Value) -> Value:
    return x != x if x.dtype.kind in "fc" else constant(False, bool_, x.lanes)


def bitcast(x: Value, dtype: Any) -> Value:
    """The same bits as another type of the same size."""
    target = value_dtype(dtype)
    if x._node.type.weak:
        x = x.astype(float32 if target.itemsize == 4 else x.dtype)
    if target.itemsize != x.dtype.itemsize or bool_ in (target, x.dtype):
        raise KernelError(f"bitcast needs numeric types of one size, got {x.dtype} and {target}")
    return x if target == x.dtype else reinterpret(x, target)


def vector(lanes: Sequence[Operand]) -> Value:
    """A vector made of 1, 2, 4, 8 or 16 scalars."""
    count, type = check_lanes(len(lanes)), common_type(*lanes)
    scalars = [convert(lane, type._replace(lanes=1)) for lane in lanes]
    if count == 1:
        return scalars[0]
    node = current().emit("vector", type._replace(lanes=count), *(scalar._node for scalar in scalars))
    node.nonnegative = all(map(is_nonnegative, scalars))
    return Value(node)


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """A vector of chosen lanes, numbered through `a` and then `b`."""
    a, b = _pair(a, b)
    if not all(isinstance(lane, int) and 0 <= lane < 2 * a.lanes for lane in lanes):
        raise KernelError(f"shuffle takes Python ints below {2 * a.lanes}, got {lanes!r}")
    if check_lanes(len(lanes)) == 1 or a.lanes == 1:
        return vector([(a, b)[lane // a.lanes][lane % a.lanes] for lane in lanes])
    return Value(
        current().emit("shuffle", a._node.type._replace(lanes=len(lanes)), a._node, b._node, attr=tuple(lanes))
    )


def permute(a: Value, b: Value, lanes: Value) -> Value:
    """`shuffle` of float32 vectors by an int32 vector as wide, whose lanes count modulo twice that width."""
    return Value(current().emit("permute", a._node.type, a._node, b._node, lanes._node))


def reduce_lanes(x: Value, op: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes of `x` pairwise with an associative and commutative `op`."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = op(shuffle(x, x, range(half)), shuffle(x, x, range(half, x.lanes)))
    return x


def first_true(masks: Sequence[Value]) -> Value:
    """The number of the first true lane through all the `masks`, or else their lanes in all, which are at most 64."""
    lanes, found = masks[0].lanes, constant(len(masks) * masks[0].lanes, int32)
    for i, mask in reversed(list(enumerate(masks))):
        found = select(mask, vector(range(i * lanes, (i + 1) * lanes)), found)
    nodes = (each._node for each in (reduce_lanes(found, minimum), *masks))
    return Value(current().emit("first_true", Type(int32), *nodes, nonnegative=True))


def _math(name: str, doc: str) -> Callable[[Operand], Value]:
    def function(x: Operand) -> Value:
        return call(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


exp = _math("exp", "e to the power `x`.")
expm1 = _math("expm1", "`exp(x) - 1`, accurate near zero.")
log = _math("log", "The natural logarithm.")
log1p = _math("log1p", "`log(1 + x)`, accurate near zero.")
sqrt = _math("sqrt", "The square root.")
rsqrt = _math("rsqrt", "`1 / sqrt(x)`.")
sin = _math("sin", "The sine of an angle in radians.")
cos = _math("cos", "The cosine of an angle in radians.")
tanh = _math("tanh", "The hyperbolic tangent.")
erf = _math("erf", "The error function.")
erfc = _math("erfc", "`1 - erf(x)`, accurate for large `x`.")
floor = _math("floor", "The largest whole number not above `x`, as a float.")
ceil = _math("ceil", "The smallest whole number not below `x`, as a float.")


def fmod(a: Operand, b: Operand) -> Value:
    """The remainder of a division that truncates, so it has the sign of `a`."""
    return call("fmod", a, b)


def wrapping(op: Callable[..., Value]) -> Callable[..., Value]:
    """Signed overflow is undefined in C, and unsigned overflow wraps as NumPy's does."""

    def formula(*values: Value) -> Value:
        dtype = values[0].dtype
        if dtype.kind != "i":
            return op(*values)
        return bitcast(op(*(bitcast(value, UNSIGNED[dtype.itemsize]) for value in values)), dtype)

    return formula
