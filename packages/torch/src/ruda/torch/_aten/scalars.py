"""Which numbers PyTorch lets stand for an element of a type."""

import functools
import math
from typing import Any

import ml_dtypes

from ruda.core import DTypeError
from ruda.core.dtypes import DType, bool_, category
from ruda.core.numbers import ends_of


@functools.cache
def limits(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the largest finite element, or part of a complex one."""
    return (0, 1) if dtype == bool_ else ends_of(dtype)


@functools.cache
def least_positive(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_subnormal)


def _fits(number: Any, dtype: DType) -> bool:
    if type(number) is complex:
        return _fits(number.real, dtype) and (_fits(number.imag, dtype) if dtype.kind == "c" else not number.imag)
    lowest, largest = limits(dtype)
    if dtype.kind == "u" and type(number) is int:
        lowest = -largest  # It wraps around, so that `a - b` can be `a + -1 * b`.
    return bool(lowest <= number <= largest) or (category(dtype) > 1 and not math.isfinite(number))


def check_convertible(number: Any, dtype: DType) -> None:
    """Refuse a Python number that the CPU would not convert. Anything else passes."""
    if type(number) in (int, float, complex) and dtype != bool_ and not _fits(number, dtype):
        raise DTypeError(f"value {number} cannot be converted to type {dtype} without overflow")
