"""Comparisons, tests, selection, and logical and bitwise operators."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ruda.core.dtypes import SIGNED
from ruda.kernels import Tensor, TensorLike, dsl, tensors
from ruda.kernels.dsl import Value, bitcast
from ruda.kernels.dsl.complex import Number, members
from ruda.kernels.elementwise import ANY, OPERATIONS, Operation, apply, typed_if_alone
from ruda.prim._elementwise.functions import Binary, binary, unary

equal = binary(OPERATIONS["eq"], "`a == b`.")
not_equal = binary(OPERATIONS["ne"], "`a != b`.")
less = binary(OPERATIONS["lt"], "`a < b`.")
less_equal = binary(OPERATIONS["le"], "`a <= b`.")
greater = binary(OPERATIONS["gt"], "`a > b`.")
greater_equal = binary(OPERATIONS["ge"], "`a >= b`.")

bitwise_and = binary(OPERATIONS["and"], "`a & b`, for integers and bools.")
bitwise_or = binary(OPERATIONS["or"], "`a | b`, for integers and bools.")
bitwise_xor = binary(OPERATIONS["xor"], "`a ^ b`, for integers and bools.")
invert = unary(OPERATIONS["invert"], "`~x`, for integers and bools.")
left_shift = binary(OPERATIONS["lshift"], "`a << b`. A count that is negative, or at least the width, gives 0.")
right_shift = binary(OPERATIONS["rshift"], "`a >> b`. A count that is negative, or at least the width, gives 0 or -1.")


def _has_sign_bit(x: Value) -> Value:
    return bitcast(x, SIGNED[x.dtype.itemsize]) < 0 if x.dtype.kind == "f" else x < 0


def _logical(name: str, op: Callable[[Any, Any], Value]) -> Binary:
    return binary(Operation(f"logical_{name}", op, conditions=2), f"`a {name} b`, where anything but 0 is true.")


logical_and = _logical("and", operator.and_)
logical_or = _logical("or", operator.or_)
logical_xor = _logical("xor", operator.xor)
logical_not = unary(Operation("logical_not", operator.invert, conditions=1), "`not x`, where anything but 0 is true.")


def _is_infinite(x: Value) -> Value:
    return abs(x) == math.inf if x.dtype.kind == "f" else dsl.isnan(x)


def _in_any_part(test: Callable[[Value], Value], x: Number) -> Value:
    return reduce(operator.or_, map(test, members(x)))


def _is_finite(x: Number) -> Value:
    return ~_in_any_part(lambda part: dsl.isnan(part) | _is_infinite(part), x)


isnan = unary(Operation("isnan", partial(_in_any_part, dsl.isnan), ANY, gives="bool"), "Whether a part is NaN.")
isinf = unary(Operation("isinf", partial(_in_any_part, _is_infinite), ANY, gives="bool"), "Whether a part is infinite.")
isfinite = unary(Operation("isfinite", _is_finite, ANY, gives="bool"), "Whether no part is NaN or infinite.")
signbit = unary(Operation("signbit", _has_sign_bit, gives="bool"), "Whether the sign is minus, as that of -0.0 is.")

_WHERE = Operation("where", dsl.where, ANY, conditions=1, selects=True)


def where(condition: TensorLike, a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`a` where `condition` is not 0, else `b`. All three broadcast, and `a` and `b` promote.

    >>> where([True, False], [1, 2], 0).numpy()
    array([1, 0])
    """
    if not isinstance(condition, Value) and (isinstance(a, np.generic) or isinstance(b, np.generic)):
        (condition,) = tensors("where", condition=condition)
        a, b = typed_if_alone("where", [a, b], condition.runtime)
    result: Tensor = apply(_WHERE, (condition, a, b), out)
    return result


# NumPy's other names for them.
bitwise_invert = invert
bitwise_not = invert
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
