"""Device values, and Python's operators on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ruda.core import KernelError
from ruda.core.dtypes import (
    COMPLEX_PART,
    SCALARS,
    DType,
    as_dtype,
    bool_,
    category,
    compute_type,
    float32,
    int32,
    int64,
    promote,
    uint64,
)
from ruda.kernels._ir import COMPARISONS, INFIX, Node, Type
from ruda.kernels.dsl._trace import current, float_type

LANE_COUNTS = (1, 2, 4, 8, 16)
# From here on, a number rounds to float32's infinity.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = (other, self) if reflected else (self, other)
        if _complex.is_complex(other) and op in _complex.OPERATORS:
            return _complex.OPERATORS[op](a, b)  # type: ignore[no-any-return]
        return _COMPOSITE[op](a, b) if op in _COMPOSITE else binary(op, a, b)

    return method


class Value:
    """A scalar or a short vector that the device computes. Values never change; names can be rebound.

    Operators work lane by lane and mean what they mean in Python, except that integers have a fixed
    width. A Python number takes the type of the value that it meets.
    """

    __slots__ = ("_node",)
    __array_ufunc__ = None

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def dtype(self) -> DType:
        return self._node.type.dtype

    @property
    def lanes(self) -> int:
        return self._node.type.lanes

    def astype(self, dtype: Any) -> Value:
        """Convert each lane. Floats are truncated toward zero on their way to an integer type."""
        if (wanted := as_dtype(dtype, "kernel")) in COMPLEX_PART:
            return _complex.cast(self, wanted)  # type: ignore[return-value]
        target = value_dtype(dtype)
        if target == self.dtype:
            return _retyped(self, Type(target, self.lanes))
        if target == bool_:
            return self != 0
        if self.dtype == bool_:
            return select(self, literal(1, target), 0)
        source = self
        if self.dtype.kind == "f" and target.kind != "f" and target.itemsize < 8 and target != int32:
            # C leaves -1.0 to uint8 undefined. NumPy and PyTorch wrap it, as a narrowed integer does.
            source = self.astype(int32 if target.itemsize < 4 else int64)
        keeps_sign = self._node.nonnegative and target.itemsize > self.dtype.itemsize
        return Value(current().emit("cast", Type(target, self.lanes), source._node, nonnegative=keeps_sign))

    def __getitem__(self, lane: int) -> Value:
        if not isinstance(lane, int) or not -self.lanes <= lane < self.lanes:
            raise KernelError(f"a lane of {self._node.type} is a Python int below {self.lanes}, not {lane!r}")
        if self.lanes == 1:
            return self
        node = current().emit("lane", self._node.type._replace(lanes=1), self._node, attr=lane % self.lanes)
        node.nonnegative = self._node.nonnegative
        return Value(node)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: Operand) -> tuple[Value, Value]:
        return self // other, self % other

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        value = self.astype(int32) if self.dtype == bool_ else self
        return Value(current().emit("neg", value._node.type, value._node))

    def __invert__(self) -> Value:
        if self.dtype.kind == "f":
            raise KernelError(f"~ needs an integer or a bool, not {self.dtype}")
        return Value(current().emit("not", self._node.type, self._node))

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return call("fabs", self)
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> NoReturn:
        raise KernelError(
            "a device value has no truth value at compile time; use where(), minimum() or maximum(), "
            "or branch on it in a function marked @device"
        )

    def __index__(self) -> int:
        raise KernelError(
            "a device value is used where Python needs a compile-time number; pass a Python int as an argument "
            "without the annotation Value. Only a plain `for i in range(start, stop, step)` takes device values"
        )

    def __iter__(self) -> NoReturn:
        raise KernelError(
            "a device value cannot be unpacked or iterated; write `for i in range(n)` for a run-time loop"
        )

    def __repr__(self) -> str:
        return f"<device {self._node.type}>"


Operand: TypeAlias = Value | int | float


def value_dtype(spec: Any) -> DType:
    dtype = as_dtype(spec, "kernel")
    if dtype in COMPLEX_PART or compute_type(dtype) != dtype:
        raise KernelError(f"device values cannot be {dtype}; compute in float32, and a store will round it")
    return dtype


def check_lanes(lanes: Any) -> int:
    if not isinstance(lanes, int) or lanes not in LANE_COUNTS:
        raise KernelError(f"a lane count is one of {LANE_COUNTS}, not {lanes!r}")
    return lanes


def _retyped(value: Value, type: Type) -> Value:
    """The same numbers, as weak as `type` is."""
    if value._node.type.weak == type.weak:
        return value
    if value._node.op == "constant":
        return literal(value._node.attr, type.dtype, value.lanes, type.weak)
    return Value(current().emit("cast", type._replace(lanes=value.lanes), value._node))


def saturated(operand: Any, dtype: DType) -> Any:
    """`operand`, or an infinity if it is a number that is too large for float32 and `dtype` is that."""
    if dtype == float32 and isinstance(operand, int | float) and abs(operand) >= _FLOAT32_OVERFLOW:
        return math.inf if operand > 0 else -math.inf
    return operand


def literal(number: Any, dtype: DType, lanes: int = 1, weak: bool = False) -> Value:
    if dtype.kind in "iu":
        number, limits = int(number), np.iinfo(dtype)
        if not limits.min <= number <= limits.max:
            raise KernelError(f"{number} does not fit {dtype}; widen the other operand with astype")
    else:
        number = bool(number) if dtype == bool_ else float(number)
        if dtype == float32 and _FLOAT32_OVERFLOW <= abs(number) < math.inf:
            raise KernelError(f"{number} does not fit {dtype}; write math.inf, or widen the other operand with astype")
    return Value(Node("constant", Type(dtype, lanes, weak=weak), attr=number, nonnegative=number >= 0))


def own_type(operand: Any) -> Type:
    """The type of a value, or the one that a Python number takes when it meets nothing."""
    if isinstance(operand, Value):
        return operand._node.type
    if isinstance(operand, bool | np.bool_):
        return Type(bool_)
    if isinstance(operand, int | np.integer):
        return Type(int32 if -(2**31) <= operand < 2**31 else int64 if operand < 2**63 else uint64)
    if isinstance(operand, SCALARS) and not isinstance(operand, complex | np.complexfloating):
        return float_type()
    refuse = getattr(operand, "refuse", None)
    fix = "; pass arrays as arguments, and subscript them for an element" * hasattr(type(operand), "shape")
    shown = f"a {type(operand).__name__}" if fix else repr(operand)
    raise KernelError(refuse() if refuse else f"expected a device value or a number, got {shown}{fix}")


def common_type(*operands: Any) -> Type:
    """Values promote as tensors do. Python numbers and weak values count only if their category is higher."""
    types = [own_type(operand) for operand in operands]
    strong = [own for own, x in zip(types, operands, strict=True) if isinstance(x, Value) and not own.weak]
    dtype = (strong or types)[0].dtype
    for own in strong or types:
        dtype = promote(dtype, own.dtype)
    for own in types:
        if category(own.dtype) > category(dtype):
            dtype = own.dtype
    weak = any(own.weak for own in types) and not any(own.dtype.kind == "f" for own in strong)
    widths = {own.lanes for own in types} - {1}
    if len(widths) > 1:
        raise KernelError(f"vectors of {' and '.join(map(str, sorted(widths)))} lanes cannot be mixed")
    return Type(dtype, widths.pop() if widths else 1, weak=weak)


def convert(operand: Any, type: Type) -> Value:
    """`operand` with the dtype of `type`, copied into each lane if it is a scalar."""
    own = own_type(operand)
    if not isinstance(operand, Value):
        return literal(operand, type.dtype, type.lanes, type.weak)
    if operand._node.op == "constant" and own.dtype == type.dtype and own.lanes == 1:
        return literal(operand._node.attr, type.dtype, type.lanes, type.weak)
    value = _retyped(operand if own.dtype == type.dtype else operand.astype(type.dtype), type)
    if own.lanes == type.lanes:
        return value
    if own.lanes != 1:
        raise KernelError(f"expected {type}, got {own}")
    return Value(current().emit("splat", type, value._node, nonnegative=value._node.nonnegative))


def as_value(operand: Any) -> Value:
    return convert(operand, own_type(operand))


def known(value: Value) -> Any:
    """The number in every lane of a constant; None for anything else."""
    return value._node.attr if value._node.op == "constant" else None


def is_nonnegative(value: Value) -> bool:
    return value._node.nonnegative or value.dtype.kind in "ub"


def assume_nonnegative(value: Value) -> Value:
    """Promise that `value >= 0`, which makes `//` and `%` cheaper."""
    value._node.nonnegative = True
    return value


_FOLDS: dict[str, Callable[[int, int], int]] = {"add": operator.add, "mul": operator.mul}
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}


def _simplified(op: str, a: Value, b: Value) -> Value | None:
    """Integer arithmetic without the 0s and 1s that specialised strides leave in it."""
    left, right = known(a), known(b)
    if a.dtype == bool_ and op == "and":
        return b if left is True else a if right is True else None
    if a.dtype.kind not in "iu":
        return None
    if op == "eq" and a._node is b._node:
        return literal(True, bool_, a.lanes)
    if right is not None and right == _NEUTRAL.get(op):
        return a
    if op in _FOLDS and left == _NEUTRAL[op]:
        return b
    if op in ("mul", "and") and 0 in (left, right):
        return literal(0, a.dtype, a.lanes)
    if op in _FOLDS and left is not None and right is not None and 0 <= _FOLDS[op](left, right) < 128:
        return literal(_FOLDS[op](left, right), a.dtype, a.lanes)
    return None


def binary(op: str, left: Any, right: Any) -> Value:
    """One of C's infix operators."""
    type = common_type(left, right)
    if op in ("and", "or", "xor", "shl", "shr") and type.dtype.kind == "f":
        raise KernelError(f"{INFIX[op]} needs integers or bools, not {type.dtype}")
    if type.dtype == bool_ and op not in ("and", "or", "xor"):
        type = Type(int32, type.lanes)
    if op in COMPARISONS:
        left, right = saturated(left, type.dtype), saturated(right, type.dtype)
    a, b = convert(left, type), convert(right, type)
    simple = _simplified(op, a, b)
    if simple is not None:
        return simple
    result = Type(bool_, type.lanes) if op in COMPARISONS else type
    nonnegative = op in ("add", "mul", "div", "rem", "shr", "and") and is_nonnegative(a) and is_nonnegative(b)
    return Value(current().emit(op, result, a._node, b._node, nonnegative=nonnegative))


def select(condition: Value, left: Any, right: Any) -> Value:
    type = common_type(left, right)._replace(lanes=common_type(condition, left, right).lanes)
    a, b = convert(left, type), convert(right, type)
    mask = convert(condition, Type(bool_, condition.lanes))
    if known(mask) is not None:
        return a if known(mask) else b
    nonnegative = is_nonnegative(a) and is_nonnegative(b)
    return Value(current().emit("select", type, mask._node, a._node, b._node, nonnegative=nonnegative))


def _floating(*operands: Any) -> list[Value]:
    type = common_type(*operands, 0.0)
    return [convert(operand, type) for operand in operands]


# For each type, faster versions of some functions for kernels of one-item work-groups; see `_elementary`.
ON_CPU: dict[DType, dict[str, Callable[..., Value]]] = {}


def call(name: str, *operands: Any) -> Value:
    """A function with the meaning that it has in C's math library. Integers become weak floats."""
    values = _floating(*operands)
    dtype, is_weak = values[0].dtype, values[0]._node.type.weak
    # Ours give a strong value, and a strong double would widen the floats that it meets.
    if name in ON_CPU[dtype] and current().group == (1, 1, 1) and (dtype == float32 or not is_weak):
        return ON_CPU[dtype][name](*values)
    return builtin(name, *values)


def builtin(name: str, *operands: Any) -> Value:
    """The target's own function."""
    values = _floating(*operands)
    return Value(current().emit("call", values[0]._node.type, *(value._node for value in values), attr=name))


def _opposed(remainder: Value, divisor: Value) -> Value:
    """Where C's division, which truncates, differs from Python's, which floors."""
    return (remainder != 0) & ((remainder < 0) ^ (divisor < 0))


def _division_operands(left: Any, right: Any) -> tuple[Value, Value]:
    type = common_type(left, right, 0)
    a, b = convert(left, type), convert(right, type)
    if type.dtype.kind != "f" and known(b) == 0:
        raise KernelError("integer division by zero")
    return a, b


def _exponent_of_two(divisor: Value) -> int | None:
    """A shift and a mask floor as Python does, whatever the sign."""
    number = known(divisor)
    return number.bit_length() - 1 if isinstance(number, int) and number > 0 and number.bit_count() == 1 else None


def _floor_divide(left: Any, right: Any) -> Value:
    a, b = _division_operands(left, right)
    if a.dtype.kind == "f":
        remainder = call("fmod", a, b)
        whole = call("rint", (a - remainder) / b)
        whole = select(_opposed(remainder, b), whole - 1, whole)
        return select(b == 0, a / b, select(whole == 0, call("copysign", whole, a / b), whole))
    if (bits := _exponent_of_two(b)) is not None:
        return a >> bits
    quotient = binary("div", a, b)
    if is_nonnegative(a) and is_nonnegative(b):
        return quotient
    return quotient - _opposed(binary("rem", a, b), b).astype(a.dtype)


def _modulo(left: Any, right: Any) -> Value:
    a, b = _division_operands(left, right)
    if _exponent_of_two(b) is not None:
        return assume_nonnegative(a & (known(b) - 1))
    remainder = call("fmod", a, b) if a.dtype.kind == "f" else binary("rem", a, b)
    if a.dtype.kind != "f" and is_nonnegative(a) and is_nonnegative(b):
        return remainder
    if a.dtype.kind == "f":
        remainder = select(remainder == 0, call("copysign", remainder, b), remainder)
    return select(_opposed(remainder, b), remainder + b, remainder)


def _power(base: Any, exponent: Any) -> Value:
    if isinstance(exponent, int) and 0 <= exponent <= 64:
        if exponent <= 1:
            return base if exponent else convert(1, base._node.type)
        root = _power(base, exponent // 2)
        return root * root * base if exponent % 2 else root * root
    if common_type(base, exponent).dtype.kind != "f":
        raise KernelError("an integer power needs a constant exponent from 0 to 64; otherwise cast to a float")
    return call("pow", base, exponent)


_COMPOSITE: dict[str, Callable[[Any, Any], Value]] = {
    "truediv": lambda a, b: binary("div", *_floating(a, b)),
    "floordiv": _floor_divide,
    "mod": _modulo,
    "pow": _power,
}

# Complex values are made of real ones, so that module imports this one in turn.
from ruda.kernels.dsl import complex as _complex  # noqa: E402
