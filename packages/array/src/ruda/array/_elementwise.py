"""The ufuncs."""

from typing import Any

import numpy as np

from ruda import prim
from ruda.array import _formulas
from ruda.array._array import Array
from ruda.array._operands import stand_in
from ruda.array._ufunc import Ufunc
from ruda.core import OptionError
from ruda.kernels.elementwise import NUMBER_CLASSES, Operation

_SIGNED = (int, np.signedinteger)


def _ufunc(name: str, doc: str, operation: Operation | None = None, operator: str = "") -> Ufunc:
    return Ufunc(getattr(np, name), operation or getattr(prim, name).operation, doc, operator)


class _Power(Ufunc):
    """It looks at an exponent that is a number."""

    def __init__(self, like: np.ufunc, doc: str) -> None:
        super().__init__(like, prim.power.operation, doc, "pow")
        self._general = Ufunc(like, prim.power.operation, doc, "pow")
        self._fixed = {exponent: Ufunc(like, each, doc) for exponent, each in _formulas.FIXED_POWERS.items()}

    def _variant(self, base: Any, exponent: Any, dtype: Any = None) -> Ufunc:
        if isinstance(exponent, _SIGNED) and self._like is np.power:
            own = base.dtype if hasattr(base, "dtype") else np.asarray(stand_in(base)).dtype
            if np.dtype(own if dtype is None else dtype).kind in "biu" and exponent < 0:
                raise OptionError(f"power: integers cannot have the negative exponent {exponent}; make one a float")
        return self._fixed.get(exponent, self._general) if type(exponent) in NUMBER_CLASSES else self._general

    def __call__(self, *operands: Any, **options: Any) -> Any:
        variant = self._variant(operands[0], operands[1], options.get("dtype")) if operands[1:] else self._general
        return variant(*operands, **options)

    def _of_two(self, array: Array, a: Any, b: Any, in_place: bool = False) -> Any:
        return self._variant(a, b)._of_two(array, a, b, in_place)


add = _ufunc("add", "`x1 + x2`.", operator="add")
subtract = _ufunc("subtract", "`x1 - x2`.", operator="sub")
multiply = _ufunc("multiply", "`x1 * x2`.", operator="mul")
divide = _ufunc("divide", "`x1 / x2`. Integers give floats.", _formulas.DIVIDE, "truediv")
floor_divide = _ufunc("floor_divide", "`x1 // x2`. An integer divided by 0 gives 0.", operator="floordiv")
remainder = _ufunc("remainder", "`x1 % x2`, which has the sign of `x2`.", operator="mod")
fmod = _ufunc("fmod", "The remainder of a division that truncates, which has the sign of `x1`.")
divmod = _ufunc("divmod", "The pair of `x1 // x2` and `x1 % x2`.", _formulas.DIVMOD)
power = _Power(np.power, "`x1 ** x2`. Where an array of integer exponents has a negative one, the result is truncated.")
float_power = _Power(np.float_power, "`x1 ** x2` in double precision.")
negative = _ufunc("negative", "`-x`.")
positive = _ufunc("positive", "`+x`, a copy.")
absolute = _ufunc("absolute", "The absolute value, which for a complex number is real.")
fabs = _ufunc("fabs", "The absolute value of a real number, as a float.", prim.abs.operation)
sign = _ufunc("sign", "-1, 0, 1 or NaN; for a complex number, `x / abs(x)` or 0.")
copysign = _ufunc("copysign", "`x1` with the sign of `x2`.")
heaviside = _ufunc("heaviside", "0 where `x1` is negative, `x2` where it is zero, and 1 where it is positive.")
square = _ufunc("square", "`x * x`.", _formulas.SQUARE)
reciprocal = _ufunc("reciprocal", "`1 / x`. That of an integer is truncated, and 0 at zero.", _formulas.RECIPROCAL)
conjugate = _ufunc("conjugate", "The complex conjugate.")
gcd = _ufunc("gcd", "The greatest common divisor.")
lcm = _ufunc("lcm", "The least common multiple.")

maximum = _ufunc("maximum", "The larger operand, or NaN if either is.", _formulas.extreme(prim.maximum.operation))
minimum = _ufunc("minimum", "The smaller operand, or NaN if either is.", _formulas.extreme(prim.minimum.operation))
fmax = _ufunc("fmax", "The larger operand, ignoring a NaN.", _formulas.extreme(prim.fmax.operation))
fmin = _ufunc("fmin", "The smaller operand, ignoring a NaN.", _formulas.extreme(prim.fmin.operation))

floor = _ufunc("floor", "The largest whole number that is not above `x`.")
ceil = _ufunc("ceil", "The smallest whole number that is not below `x`.")
trunc = _ufunc("trunc", "The whole number next to `x`, toward zero.")
rint = _ufunc("rint", "The nearest whole number, with ties to even, as a float.")
modf = _ufunc("modf", "The pair of the fraction and the whole part, each with the sign of `x`.", _formulas.MODF)
frexp = _ufunc("frexp", "The pair of a mantissa, of a size from 0.5 to below 1, and the power of two that scales it.")
ldexp = _ufunc("ldexp", "`x1 * 2**x2`, for an integer `x2`.")
nextafter = _ufunc("nextafter", "The float next to `x1`, toward `x2`.")
spacing = _ufunc("spacing", "The step from `x` to the next float away from zero.", _formulas.SPACING)

exp = _ufunc("exp", "e to the power `x`.")
exp2 = _ufunc("exp2", "2 to the power `x`.")
expm1 = _ufunc("expm1", "`exp(x) - 1`, accurate near zero.", _formulas.EXPM1)
log = _ufunc("log", "The natural logarithm.")
log2 = _ufunc("log2", "The logarithm to base 2.")
log10 = _ufunc("log10", "The logarithm to base 10.")
log1p = _ufunc("log1p", "`log(1 + x)`, accurate near zero.")
logaddexp = _ufunc("logaddexp", "`log(exp(x1) + exp(x2))`, without overflow.")
logaddexp2 = _ufunc("logaddexp2", "`log2(2**x1 + 2**x2)`, without overflow.")
sqrt = _ufunc("sqrt", "The square root.")
cbrt = _ufunc("cbrt", "The real cube root.")
hypot = _ufunc("hypot", "`sqrt(x1**2 + x2**2)`, without overflow.")

sin = _ufunc("sin", "The sine of an angle in radians.")
cos = _ufunc("cos", "The cosine of an angle in radians.")
tan = _ufunc("tan", "The tangent of an angle in radians.")
arcsin = _ufunc("arcsin", "The inverse of `sin`.")
arccos = _ufunc("arccos", "The inverse of `cos`.")
arctan = _ufunc("arctan", "The inverse of `tan`.")
arctan2 = _ufunc("arctan2", "The angle of the point with ordinate `x1` and abscissa `x2`, from -pi to pi.")
sinh = _ufunc("sinh", "The hyperbolic sine.")
cosh = _ufunc("cosh", "The hyperbolic cosine.")
tanh = _ufunc("tanh", "The hyperbolic tangent.", _formulas.TANH)
arcsinh = _ufunc("arcsinh", "The inverse of `sinh`.")
arccosh = _ufunc("arccosh", "The inverse of `cosh`.")
arctanh = _ufunc("arctanh", "The inverse of `tanh`.")
deg2rad = _ufunc("deg2rad", "An angle in degrees, in radians.", _formulas.RADIANS)
rad2deg = _ufunc("rad2deg", "An angle in radians, in degrees.", _formulas.DEGREES)
radians = _ufunc("radians", "The same as `deg2rad`.", _formulas.RADIANS)
degrees = _ufunc("degrees", "The same as `rad2deg`.", _formulas.DEGREES)

equal = _ufunc("equal", "`x1 == x2`.", _formulas.comparison("eq"), "eq")
not_equal = _ufunc("not_equal", "`x1 != x2`.", _formulas.comparison("ne"), "ne")
less = _ufunc("less", "`x1 < x2`.", _formulas.comparison("lt"))
less_equal = _ufunc("less_equal", "`x1 <= x2`.", _formulas.comparison("le"))
greater = _ufunc("greater", "`x1 > x2`.", _formulas.comparison("gt"))
greater_equal = _ufunc("greater_equal", "`x1 >= x2`.", _formulas.comparison("ge"))
isnan = _ufunc("isnan", "Whether `x`, or a part of it, is NaN.")
isinf = _ufunc("isinf", "Whether `x`, or a part of it, is infinite.")
isfinite = _ufunc("isfinite", "Whether `x` is neither NaN nor infinite.")
signbit = _ufunc("signbit", "Whether the sign is minus, as that of -0.0 is.")

logical_and = _ufunc("logical_and", "`x1 and x2`, where anything but 0 is true.")
logical_or = _ufunc("logical_or", "`x1 or x2`, where anything but 0 is true.")
logical_xor = _ufunc("logical_xor", "Whether just one of `x1` and `x2` is not 0.")
logical_not = _ufunc("logical_not", "Whether `x` is 0.")
bitwise_and = _ufunc("bitwise_and", "`x1 & x2`.", operator="and")
bitwise_or = _ufunc("bitwise_or", "`x1 | x2`.", operator="or")
bitwise_xor = _ufunc("bitwise_xor", "`x1 ^ x2`.", operator="xor")
invert = _ufunc("invert", "`~x`.")
left_shift = _ufunc("left_shift", "`x1 << x2`.", operator="lshift")
right_shift = _ufunc("right_shift", "`x1 >> x2`.", operator="rshift")
bitwise_count = _ufunc("bitwise_count", "The number of ones in `abs(x)`.")

# Their other names, in the standard and in NumPy.
abs = absolute
acos = arccos
acosh = arccosh
asin = arcsin
asinh = arcsinh
atan = arctan
atan2 = arctan2
atanh = arctanh
bitwise_invert = invert
bitwise_left_shift = left_shift
bitwise_not = invert
bitwise_right_shift = right_shift
conj = conjugate
mod = remainder
pow = power
true_divide = divide
