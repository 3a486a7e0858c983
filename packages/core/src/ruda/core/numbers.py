"""Whether a number from the host fits an element type."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ruda.core._errors import NumberOverflowError
from ruda.core.dtypes import COMPLEX_PART, HALVES, DType, category

T = TypeVar("T")


def converted(kind: Callable[[Any], T], number: Any) -> T:
    """`kind(number)`, for a `kind` such as `float`. Under `jit`, another number then needs no new recording."""
    cls = type(number)
    return number._ruda_convert(kind) if cls is not kind and hasattr(cls, "_ruda_convert") else kind(number)


def ends_of(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest finite value of a numeric type, or of its parts."""
    if category(dtype) == 1:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return -largest, largest


def does_not_fit(number: Any, dtype: DType, operator: str) -> NumberOverflowError:
    """The error for a number that would wrap around, or round to an infinity."""
    low, high = ends_of(dtype)
    holds = f"{low} to {high}" if category(dtype) == 1 else f"sizes up to {high:.5g}"
    # Python refuses to print an integer of thousands of digits.
    is_long = type(number) is int and abs(number) > 2**128
    problem = "an integer scalar is too large for" if is_long else f"{number} does not fit"
    error = NumberOverflowError(f"{operator}: {problem} {dtype}, which holds {holds}")
    error.number, error.dtype = number, dtype
    return error


def _to_integer(dtype: DType, operator: str) -> Callable[[Any], int]:
    low, high = ends_of(dtype)

    def truncate(given: Any) -> int:
        try:
            number = int(given)
        except (OverflowError, ValueError):
            raise does_not_fit(given, dtype, operator) from None
        if not low <= number <= high:
            raise does_not_fit(given, dtype, operator)
        return number

    return truncate


def _to_float(dtype: DType, operator: str, saturates: bool) -> Callable[[Any], float]:
    part = COMPLEX_PART.get(dtype, dtype)
    largest, is_half = ends_of(part)[1], dtype in HALVES

    def round_once(given: Any) -> float:
        try:
            number = float(given)
        except OverflowError:
            raise does_not_fit(given, dtype, operator) from None
        if not is_half and -largest <= number <= largest:
            return number
        with np.errstate(over="ignore"):
            rounded = float(part.type(number))
        if math.isinf(rounded) and not (saturates or math.isinf(number)):
            raise does_not_fit(given, dtype, operator)
        return rounded

    return round_once


@functools.lru_cache(maxsize=1024)
def scalar_converter(dtype: DType, operator: str, saturates: bool = False) -> Callable[[Any], Any]:
    """Turns a scalar into the Python number that a launch packs as `dtype`. It refuses one that does not fit.

    If it `saturates`, a float that is too large becomes an infinity, as in NumPy.
    """
    if dtype in COMPLEX_PART:
        part = _to_float(dtype, operator, saturates)
        return lambda number: complex(part(number.real), part(number.imag))
    if category(dtype) == 2:
        return _to_float(dtype, operator, saturates)
    return _to_integer(dtype, operator) if category(dtype) else bool


def check_fits(numbers: NDArray[Any], dtype: DType, operator: str) -> None:
    """Refuses an array with an element that `scalar_converter` would."""
    convert = scalar_converter(dtype, operator)
    for part in (numbers.real, numbers.imag) if numbers.dtype.kind == "c" else (numbers,):
        bounded = part[np.isfinite(part)] if category(dtype) >= 2 else part
        if bounded.size:
            convert(bounded.min().item())
            convert(bounded.max().item())
