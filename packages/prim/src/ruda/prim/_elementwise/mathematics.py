"""Exponentials, logarithms, roots, and trigonometric and hyperbolic functions. Integers give float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ruda.kernels import dsl
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.complex import Complex, exponential, logarithm
from ruda.kernels.dsl.intrinsics import call
from ruda.kernels.elementwise import FLOAT, Operation
from ruda.prim._elementwise import complex_functions as z
from ruda.prim._elementwise.functions import Binary, Unary, binary, unary


def _of_one(name: str, on_complex: Callable[[Complex], Complex] | None, doc: str) -> Unary:
    formula = partial(call, name.replace("arc", "a"))
    return unary(Operation(name, formula, FLOAT, floats=True, on_complex=on_complex), doc)


def _of_two(name: str, formula: Callable[[Value, Value], Value], doc: str) -> Binary:
    return binary(Operation(name, formula, FLOAT, floats=True), doc)


def _logaddexp(a: Value, b: Value) -> Value:
    # Two equal infinities have no difference.
    return dsl.maximum(a, b) + dsl.log1p(dsl.exp(where(a == b, 0, -abs(a - b))))


def _logaddexp2(a: Value, b: Value) -> Value:
    return dsl.maximum(a, b) + dsl.log1p(call("exp2", where(a == b, 0, -abs(a - b)))) * math.log2(math.e)


def _sinc(sine: Callable[[Any], Any], x: Any) -> Any:
    return where(x == 0, 1, sine(math.pi * x) / (math.pi * x))


exp = _of_one("exp", exponential, "e to the power `x`.")
exp2 = _of_one("exp2", lambda x: exponential(x * math.log(2)), "2 to the power `x`.")
expm1 = _of_one("expm1", z.exponential_minus_one, "`exp(x) - 1`, accurate near zero.")
log = _of_one("log", logarithm, "The natural logarithm.")
log2 = _of_one("log2", lambda x: logarithm(x) / math.log(2), "The logarithm to base 2.")
log10 = _of_one("log10", lambda x: logarithm(x) / math.log(10), "The logarithm to base 10.")
log1p = _of_one("log1p", z.logarithm_of_one_plus, "`log(1 + x)`, accurate near zero.")
logaddexp = _of_two("logaddexp", _logaddexp, "`log(exp(a) + exp(b))`, without overflow.")
logaddexp2 = _of_two("logaddexp2", _logaddexp2, "`log2(2**a + 2**b)`, without overflow.")

sqrt = _of_one("sqrt", z.square_root, "The square root.")
rsqrt = _of_one("rsqrt", lambda x: 1 / z.square_root(x), "`1 / sqrt(x)`.")
cbrt = _of_one("cbrt", None, "The real cube root.")
hypot = _of_two("hypot", partial(call, "hypot"), "`sqrt(a * a + b * b)`, without overflow.")
erf = _of_one("erf", None, "The error function.")
erfc = _of_one("erfc", None, "`1 - erf(x)`, accurate for large `x`.")

sin = _of_one("sin", z.sine, "The sine of an angle in radians.")
cos = _of_one("cos", z.cosine, "The cosine of an angle in radians.")
tan = _of_one("tan", z.tangent, "The tangent of an angle in radians.")
arcsin = _of_one("arcsin", z.arcsine, "The inverse of `sin`.")
arccos = _of_one("arccos", z.arccosine, "The inverse of `cos`.")
arctan = _of_one("arctan", z.arctangent, "The inverse of `tan`.")
arctan2 = _of_two("arctan2", partial(call, "atan2"), "The angle of the point with ordinate `a` and abscissa `b`.")
sinc = unary(
    Operation("sinc", partial(_sinc, dsl.sin), FLOAT, floats=True, on_complex=partial(_sinc, z.sine)),
    "`sin(pi * x) / (pi * x)`, and 1 at zero.",
)

sinh = _of_one("sinh", z.hyperbolic_sine, "The hyperbolic sine.")
cosh = _of_one("cosh", z.hyperbolic_cosine, "The hyperbolic cosine.")
tanh = _of_one("tanh", z.hyperbolic_tangent, "The hyperbolic tangent.")
arcsinh = _of_one("arcsinh", z.hyperbolic_arcsine, "The inverse of `sinh`.")
arccosh = _of_one("arccosh", z.hyperbolic_arccosine, "The inverse of `cosh`.")
arctanh = _of_one("arctanh", z.hyperbolic_arctangent, "The inverse of `tanh`.")


# NumPy's other names for them.
acos = arccos
acosh = arccosh
asin = arcsin
asinh = arcsinh
atan = arctan
atan2 = arctan2
atanh = arctanh
