"""The ufuncs."""

import numpy as np

from ruda import prim
from ruda.array._ufunc import Ufunc


def _ufunc(name: str) -> Ufunc:
    return Ufunc(getattr(np, name), getattr(prim, name).operation)


abs = _ufunc("abs")
acos = _ufunc("acos")
acosh = _ufunc("acosh")
add = _ufunc("add")
asin = _ufunc("asin")
asinh = _ufunc("asinh")
atan = _ufunc("atan")
atan2 = _ufunc("atan2")
atanh = _ufunc("atanh")
bitwise_and = _ufunc("bitwise_and")
bitwise_invert = _ufunc("bitwise_invert")
bitwise_left_shift = _ufunc("bitwise_left_shift")
bitwise_or = _ufunc("bitwise_or")
bitwise_right_shift = _ufunc("bitwise_right_shift")
bitwise_xor = _ufunc("bitwise_xor")
cbrt = _ufunc("cbrt")
ceil = _ufunc("ceil")
conj = _ufunc("conj")
copysign = _ufunc("copysign")
cos = _ufunc("cos")
cosh = _ufunc("cosh")
divide = _ufunc("divide")
equal = _ufunc("equal")
exp = _ufunc("exp")
exp2 = _ufunc("exp2")
expm1 = _ufunc("expm1")
floor = _ufunc("floor")
floor_divide = _ufunc("floor_divide")
fmax = _ufunc("fmax")
fmin = _ufunc("fmin")
fmod = _ufunc("fmod")
greater = _ufunc("greater")
greater_equal = _ufunc("greater_equal")
hypot = _ufunc("hypot")
isfinite = _ufunc("isfinite")
isinf = _ufunc("isinf")
isnan = _ufunc("isnan")
less = _ufunc("less")
less_equal = _ufunc("less_equal")
log = _ufunc("log")
log10 = _ufunc("log10")
log1p = _ufunc("log1p")
log2 = _ufunc("log2")
logaddexp = _ufunc("logaddexp")
logical_and = _ufunc("logical_and")
logical_not = _ufunc("logical_not")
logical_or = _ufunc("logical_or")
logical_xor = _ufunc("logical_xor")
maximum = _ufunc("maximum")
minimum = _ufunc("minimum")
multiply = _ufunc("multiply")
negative = _ufunc("negative")
not_equal = _ufunc("not_equal")
positive = _ufunc("positive")
pow = _ufunc("pow")
reciprocal = _ufunc("reciprocal")
remainder = _ufunc("remainder")
rint = _ufunc("rint")
sign = _ufunc("sign")
signbit = _ufunc("signbit")
sin = _ufunc("sin")
sinh = _ufunc("sinh")
sqrt = _ufunc("sqrt")
square = _ufunc("square")
subtract = _ufunc("subtract")
tan = _ufunc("tan")
tanh = _ufunc("tanh")
trunc = _ufunc("trunc")
absolute = abs
power = pow
mod = remainder
true_divide = divide
conjugate = conj
invert = bitwise_invert
arctan2 = atan2
arctan = atan
arccos = acos
arcsin = asin
left_shift = bitwise_left_shift
right_shift = bitwise_right_shift
