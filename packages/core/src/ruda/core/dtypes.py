"""The element types, and PyTorch's rules for mixing them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ruda.core._errors import DTypeError

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

SIGNED = {1: int8, 2: int16, 4: int32, 8: int64}
UNSIGNED = {1: uint8, 2: uint16, 4: uint32, 8: uint64}
INTEGERS = (*SIGNED.values(), *UNSIGNED.values())
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
COMPLEX_PART = {complex64: float32, complex128: float64}
DOUBLE = {float32: float64, complex64: complex128}
SINGLE = {float64: float32, complex128: complex64}

# A later category absorbs an earlier one, whatever their widths.
_CATEGORIES = ((bool_,), INTEGERS, FLOATS, tuple(COMPLEX_PART))
_CATEGORY = {dtype: rank for rank, members in enumerate(_CATEGORIES) for dtype in members}
_DEFAULTS = (bool_, int64, float32, complex64)
_CANONICAL = {dtype: dtype for dtype in _CATEGORY}
_PYTHON_TYPES = dict(zip((bool, int, float, complex), _DEFAULTS, strict=True))

SCALARS = (bool, int, float, complex, np.bool_, np.number, ml_dtypes.bfloat16)


def as_dtype(spec: Any, operator: str = "dtype") -> DType:
    """The supported dtype that `spec` names, in native byte order. Python's `float` is float64, as in NumPy."""
    try:
        dtype = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError):
        dtype = None
    if dtype is not None and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype is None or dtype not in _CANONICAL:
        got = repr(spec) if dtype is None else dtype
        raise DTypeError(f"{operator}: dtype {got} is not supported; use {', '.join(map(str, _CATEGORY))}")
    return _CANONICAL[dtype]


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return _CATEGORY[dtype]


def compute_type(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return float32 if dtype in HALVES else dtype


def scalar_type(scalar: Any) -> DType:
    """The default dtype of a scalar's category. A NumPy scalar's own width does not count."""
    own = _PYTHON_TYPES.get(scalar.__class__)
    if own is not None:
        return own
    own = scalar.dtype if isinstance(scalar, np.generic) else np.asarray(scalar).dtype
    return _DEFAULTS[_CATEGORY.get(own, 3 if own.kind == "c" else 2 if own.kind == "f" else 1)]


def promote(a: DType, b: DType) -> DType:
    """The type that holds two operands of equal standing."""
    if a == b:
        return a
    low, high = sorted((a, b), key=category)
    if category(low) != category(high):
        return complex128 if high in COMPLEX_PART and low == float64 else high
    if a in HALVES and b in HALVES:
        return float32
    if high in INTEGERS and a.kind != b.kind:
        if uint64 in (a, b):
            raise DTypeError(f"no integer type holds both {a} and {b}; cast one of them with astype")
        return np.promote_types(a, b)
    return a if a.itemsize > b.itemsize else b


def result_type(*operands: Any) -> DType:
    """The dtype of an elementwise result, by PyTorch's rules.

    Operands are dtypes, arrays, tensors or scalars. Those with axes decide; a 0-d one counts only if its
    category (bool, integer, float, complex) is higher, and a scalar only lends its category. Among
    nothing but scalars, those of NumPy count as 0-d.

    >>> result_type(int64, float16), result_type(float16, 2.0), result_type(int8, 2.0)
    (dtype('float16'), dtype('float16'), dtype('float32'))
    """
    tiers: list[DType | None] = [None, None, None]
    only_scalars = all(isinstance(operand, SCALARS) for operand in operands)
    for operand in operands:
        if isinstance(operand, SCALARS) and not (only_scalars and isinstance(operand, np.generic)):
            tier, dtype = 2, scalar_type(operand)
        elif hasattr(operand, "dtype") and not isinstance(operand, type):
            tier, dtype = int(len(operand.shape) == 0), as_dtype(operand.dtype, "result_type")
        else:
            tier, dtype = 0, as_dtype(operand, "result_type")
        known = tiers[tier]
        tiers[tier] = dtype if known is None else promote(known, dtype)
    present = [dtype for dtype in tiers if dtype is not None]
    if not present:
        raise DTypeError("result_type: give at least one operand")
    result = present.pop()
    for stronger in reversed(present):
        if category(result) <= category(stronger):
            result = stronger
        elif result in COMPLEX_PART and stronger in FLOATS:
            result = complex128 if stronger == float64 else complex64
    return result
