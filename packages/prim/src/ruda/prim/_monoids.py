"""The checks on a user's own operator and its identity, for `reduce` and `scan`."""

import math
from typing import Any

import numpy as np

from ruda.core import DTypeError, OptionError
from ruda.core.dtypes import SCALARS, DType, bool_, category, compute_type, scalar_type
from ruda.core.numbers import scalar_converter
from ruda.kernels.dsl import Formula
from ruda.prim._reductions.reducers import farthest


def checked_operator(name: str, op: Any, identity: Any, stored: DType) -> tuple[Formula, Any]:
    """`op` traced for elements of the type `stored`, and `identity` as a number that a launch can take."""
    dtype = compute_type(stored)
    if not callable(op):
        raise OptionError(f"{name}: op must be a function of two device values, got {op!r}")
    start, formula = _identity(name, identity, dtype), Formula(op, [dtype, dtype])
    if category(formula.gives[0]) > category(dtype) and dtype != bool_:
        raise DTypeError(f"{name}: op gives {formula.gives[0]} but x is {stored}; cast x with astype")
    return formula, start


def _identity(name: str, identity: Any, dtype: DType) -> Any:
    is_number = isinstance(identity, SCALARS)
    if not is_number:
        raise OptionError(f"{name}: identity must be a number, got {identity!r}")
    if category(dtype) < 2 and not np.iscomplexobj(identity):
        low, high = (farthest(dtype, largest) for largest in (True, False))
        # The infinities stand for the ends of the range, and -1 for every bit.
        identity = {-math.inf: low, math.inf: high, -1: high if dtype.kind == "u" else -1}.get(identity, identity)
        fits = low <= identity <= high and identity == int(identity)
    else:
        fits = category(dtype) >= category(scalar_type(identity))
    if not fits:
        raise DTypeError(f"{name}: identity {identity!r} does not fit {dtype}")
    return scalar_converter(dtype, name)(identity)
