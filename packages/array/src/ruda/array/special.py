"""The functions of `scipy.special` that have kernels. With `SCIPY_ARRAY_API=1`, SciPy looks for them here.

It computes its other ones on the host.
"""

import importlib
import math

from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, default, taken, wrapped
from ruda.core.dtypes import float32, float64
from ruda.kernels.elementwise import FLOAT, Operation, apply

__all__ = ["erf", "erfc", "expit", "ndtr"]
__dir__ = __all__.copy

OPERATIONS = {
    "erf": prim.erf.operation,
    "erfc": prim.erfc.operation,
    "expit": prim.ACTIVATIONS["sigmoid"],
    "ndtr": Operation("ndtr", lambda x: 0.5 * prim.erfc(x * -math.sqrt(0.5)), FLOAT, floats=True),
}


def _run(name: str, given: ArrayLike, out: Array | None) -> Array:
    x = taken(given)
    if x.dtype.kind == "c" and out is None:  # No kernel takes these, and SciPy has no second choice.
        return taken(getattr(importlib.import_module("scipy.special"), name)(x.numpy()), None, x.runtime)
    return wrapped(apply(OPERATIONS[name], [x if x.dtype == float32 else taken(x, default(float64, x.runtime))], out))


def erf(z: ArrayLike, /, out: Array | None = None) -> Array:
    """The error function. SciPy computes that of complex numbers, on the host."""
    return _run("erf", z, out)


def erfc(x: ArrayLike, /, out: Array | None = None) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return _run("erfc", x, out)


def expit(x: ArrayLike, /, out: Array | None = None) -> Array:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return _run("expit", x, out)


def ndtr(x: ArrayLike, /, out: Array | None = None) -> Array:
    """The probability that a standard normal variable is below `x`."""
    return _run("ndtr", x, out)
