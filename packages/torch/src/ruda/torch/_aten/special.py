"""Special functions, as far as `torch.distributions` and the usual windows need them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ruda import prim
from ruda.core import UnsupportedError
from ruda.core.dtypes import float64
from ruda.kernels import Tensor
from ruda.kernels.dsl import Value, cos, erf, erfc, exp, log, log1p, sin, sqrt, where
from ruda.torch._aten.pointwise import formula, fused
from ruda.torch._dispatch import native
from ruda.torch._layouts import ELEMENTWISE

# B2, B4, ... The asymptotic series are exact to float64 from `_FAR` on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_FAR = 10


def _polynomial(coefficients: Sequence[float], x: Value) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _reflected(x: Value) -> tuple[Value, Value, Any]:
    """A positive argument, the same moved far enough for a series, and the angle of the reflection formula."""
    positive = where(x < 0, 1 - x, x)
    return positive, positive + _FAR, math.pi * (x - prim.rint(x))


def _about_two(terms: int) -> list[float]:
    """Taylor's series of `lgamma(2 + x)`, whose coefficients are values of Hurwitz's zeta function."""
    orders = torch.arange(2, terms, dtype=torch.float64, device="cpu")
    return [0, 1 - np.euler_gamma, *((-1) ** orders * torch.special.zeta(orders, 2) / orders).tolist()]


def _lgamma(x: Value) -> Any:
    z, far, angle = _reflected(x)
    series = _polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)], 1 / (far * far)) / far
    # Dividing each factor by `far` keeps the product in range, and cancels most of Stirling's leading term.
    rising = math.prod((z + k) / far for k in range(1, _FAR))
    y = (z + 0.5) * log(far) - far + math.log(2 * math.pi) / 2 + series - log(rising) - log(z)
    # The terms above cancel at the zeros, 1 and 2, where only a series about them keeps the digits.
    step = z - where(z < 1.5, 1, 2)
    near = _polynomial(_about_two(28 if x.dtype == float64 else 13), step) - where(z < 1.5, log1p(step), 0)
    y = where(abs(step) <= 0.5, near, y)
    return where(abs(x) == math.inf, math.inf, where(x < 0, math.log(math.pi) - log(abs(sin(angle))) - y, y))


def _digamma(x: Value) -> Any:
    z, far, angle = _reflected(x)
    series = _polynomial([0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))], 1 / (far * far))
    y = log(far) - 0.5 / far - series - sum(1 / (z + k) for k in range(1, _FAR)) - 1 / z
    return where(x < 0, where(angle == 0, math.nan, y - math.pi * cos(angle) / sin(angle)), y)


def _trigamma(x: Value) -> Any:
    z, far, angle = _reflected(x)
    y = (_polynomial([1, *_BERNOULLI], 1 / (far * far)) + 0.5 / far) / far
    y += sum(1 / ((z + k) * (z + k)) for k in range(_FAR))
    return where(x < 0, (math.pi / sin(angle)) ** 2 - y, y)


def _bessel(order: int, is_scaled: bool, x: Value) -> Any:
    """The power series up to 18, and then the asymptotic one."""
    size, near, far = abs(x), [1.0], [1.0]
    for k in range(1, 36):
        near.append(near[-1] * 81 / (k * (k + order)))
        far.append(far[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * 18 * k))
    small = _polynomial(near, size * size / 324) * (size / 2 if order else 1)
    large = _polynomial(far[:24], 18 / size) / sqrt(2 * math.pi * size)
    y = where(size <= 18, small * exp(-size), large) if is_scaled else where(size <= 18, small, large * exp(size))
    return prim.copysign(y, x) if order else y


def _erfinv(x: Value) -> Any:
    """Winitzki's estimate, and then Halley's method."""
    size = abs(x)
    spread = log1p(-size * size)
    middle = 4.33 + spread / 2
    y = where(size < 0.01, 0.886 * size, sqrt(sqrt(middle * middle - spread / 0.147) - middle))
    for _ in range(3):
        step = where(size < 0.5, erf(y) - size, 1 - size - erfc(y)) * exp(y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return prim.copysign(where(size == 1, math.inf, y), x)


formula("erfinv", _erfinv, floats=True)
formula("lgamma", _lgamma, floats=True)
formula("digamma", _digamma, floats=True)
formula("i0", lambda x: _bessel(0, False, x), floats=True)
formula("special_i0e", lambda x: _bessel(0, True, x), floats=True)
formula("special_i1", lambda x: _bessel(1, False, x), floats=True)
formula("special_i1e", lambda x: _bessel(1, True, x), floats=True)
_POLYGAMMAS = [fused("polygamma", function, floats=True) for function in (_digamma, _trigamma)]


@native("polygamma", ELEMENTWISE)
def polygamma(order: int, x: Tensor) -> Any:
    if order not in (0, 1):
        raise UnsupportedError(f"the order must be 0 or 1, got {order}")
    return _POLYGAMMAS[order](x)
