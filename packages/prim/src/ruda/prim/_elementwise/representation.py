"""The mantissa, the exponent and the neighbours of a float."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ruda.core.dtypes import HALVES, UNSIGNED, DType, compute_type, float16, int32, int64
from ruda.kernels.dsl import Value, bitcast, isnan, maximum, minimum, where
from ruda.kernels.dsl.complex import is_finite
from ruda.kernels.dsl.intrinsics import call
from ruda.kernels.elementwise import FLOAT, INTEGER, Described, Operation, Signature, check_category
from ruda.prim._elementwise.functions import binary, unary


def _bits(x: Value) -> Value:
    return bitcast(x, UNSIGNED[x.dtype.itemsize])


def two_to(power: Value, dtype: DType) -> Value:
    limits = np.finfo(dtype)
    return bitcast((power + (limits.maxexp - 1)).astype(UNSIGNED[dtype.itemsize]) << limits.nmant, dtype)


def _frexp(x: Value) -> tuple[Value, Value]:
    limits = np.finfo(x.dtype)
    is_denormal, is_regular = abs(x) < float(limits.tiny), (x != 0) & is_finite(x)
    bits, field = _bits(where(is_denormal, x * 2.0**limits.nmant, x)), (2 * limits.maxexp - 1) << limits.nmant
    exponent = ((bits & field) >> limits.nmant).astype(int32) + limits.minexp - where(is_denormal, limits.nmant, 0)
    mantissa = bitcast(bits ^ (bits & field) | -limits.minexp << limits.nmant, x.dtype)
    return where(is_regular, mantissa, x), where(is_regular, exponent, 0)


def _ldexp(x: Value, power: Value) -> Value:
    """Of the two products only the second rounds."""
    limits, (mantissa, exponent) = np.finfo(x.dtype), _frexp(x)
    total = exponent + minimum(maximum(power, -4 * limits.maxexp), 4 * limits.maxexp).astype(int32)
    total = minimum(maximum(total, limits.minexp - limits.nmant - 2), limits.maxexp + 1)
    return mantissa * two_to(total >> 1, x.dtype) * two_to(total - (total >> 1), x.dtype)


def _nextafter(x: Value, toward: Value, half: DType | None = None) -> Value:
    """`x` may be a `half`, which has fewer bits than it is computed with."""
    limits: Any = ml_dtypes.finfo(x.dtype if half is None else half)  # type: ignore[no-untyped-call]
    size, grows = abs(x), (x == 0) | ((x < toward) ^ (x < 0))
    unit, largest = 1 << np.finfo(x.dtype).nmant - limits.nmant, float(limits.max)
    moved = bitcast(where(grows, _bits(size) + unit, _bits(size) - unit), x.dtype)
    if half == float16:
        least = float(limits.smallest_subnormal)
        moved = where(size <= float(limits.tiny), where(grows, size + least, size - least), moved)
        moved = where(moved > largest, where(grows, math.inf, largest), moved)
    result = where(x == toward, toward, call("copysign", moved, where(x == 0, toward, x)))
    return where(isnan(x) | isnan(toward), math.nan, result)


_NEXTAFTER = {half: partial(_nextafter, half=half) for half in HALVES}


@dataclass(frozen=True, eq=False)
class _Nextafter(Operation):
    def formula_for(self, dtype: DType, operands: Described) -> Callable[..., Any]:
        return _NEXTAFTER.get(dtype, self.formula)


@dataclass(frozen=True, eq=False)
class _Frexp(Operation):
    def signature(self, operands: Described) -> Signature:
        plain = super().signature(operands)
        return plain._replace(outputs=(*plain.outputs, int32), is_tuple=True)


@dataclass(frozen=True, eq=False)
class _Ldexp(Operation):
    def signature(self, operands: Described) -> Signature:
        check_category(self.name, operands[1].dtype, (0, *INTEGER))
        (dtype,) = super().signature(operands[:1]).outputs
        return Signature(self.formula, (compute_type(dtype), int64), (dtype,))


nextafter = binary(
    _Nextafter("nextafter", _nextafter, FLOAT, floats=True, selects=True), "The float next to `a`, toward `b`."
)
frexp = unary(
    _Frexp("frexp", _frexp, FLOAT, floats=True),
    "A pair of a mantissa, whose size is from 0.5 to below 1, and an int32 exponent: `x == mantissa * 2**exponent`.",
)
ldexp = binary(_Ldexp("ldexp", _ldexp, FLOAT, floats=True), "`a * 2**b` for an integer `b`, rounded once.")
