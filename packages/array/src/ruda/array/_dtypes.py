"""Questions about element types."""

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ruda.array._operands import ArrayLike, common_type, stand_in
from ruda.core import DTypeError, OptionError
from ruda.core.dtypes import COMPLEX_PART, FLOATS, INTEGERS, SIGNED, UNSIGNED, DType, as_dtype, bfloat16, bool_
from ruda.kernels import Tensor

_KINDS = {
    "bool": (bool_,),
    "signed integer": tuple(SIGNED.values()),
    "unsigned integer": tuple(UNSIGNED.values()),
    "integral": INTEGERS,
    "real floating": FLOATS,
    "complex floating": tuple(COMPLEX_PART),
    "numeric": (*INTEGERS, *FLOATS, *COMPLEX_PART),
}


@dataclass(frozen=True)
class FloatInfo:
    """The attributes of `numpy.finfo`, as Python's numbers."""

    dtype: DType
    bits: int
    eps: float
    epsneg: float
    max: float
    min: float
    resolution: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    iexp: int
    machep: int
    maxexp: int
    minexp: int
    negep: int
    nexp: int
    nmant: int
    precision: int


def _type_of(x: Any, name: str) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x, name)


@functools.cache
def _float_info(dtype: DType) -> FloatInfo:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    kinds = FloatInfo.__annotations__
    return FloatInfo(dtype, **{name: kind(getattr(info, name)) for name, kind in kinds.items() if name != "dtype"})


def finfo(dtype: Any, /) -> FloatInfo:
    """The limits of a float type, of a complex type's parts, or of an array's type. They are Python's numbers."""
    found = _type_of(type(dtype) if type(dtype) in (float, complex) else dtype, "finfo")
    if found not in (*FLOATS, *COMPLEX_PART):
        raise OptionError(f"finfo: needs a float or complex type, got {found}; use iinfo for integers")
    return _float_info(COMPLEX_PART.get(found, found))


def iinfo(dtype: Any, /) -> "np.iinfo[Any]":
    """The limits of an integer type, or of an array's type."""
    found = _type_of(int if type(dtype) is int else dtype, "iinfo")
    if found not in INTEGERS:
        raise OptionError(f"iinfo: needs an integer type, got {found}; use finfo for floats")
    return np.iinfo(found)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a `kind`: a type, a name such as "real floating" or "integral", or a tuple of those."""
    if not isinstance(dtype, np.dtype | type):
        raise DTypeError(f"isdtype: dtype must be a type, got {type(dtype).__name__}")
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return np.dtype(dtype) == as_dtype(kind, "isdtype")
    if kind not in _KINDS:
        raise OptionError(f"isdtype: kind must be a type or one of {', '.join(map(repr, _KINDS))}; got {kind!r}")
    return np.dtype(dtype) in _KINDS[kind]


def issubdtype(arg1: Any, arg2: Any) -> bool:
    """Whether the first type is the second, or belongs to it if that is abstract, as `floating` is."""
    is_bfloat16 = isinstance(arg1, np.dtype | type) and arg1 in (bfloat16, bfloat16.type)
    return np.issubdtype(arg1, arg2) or (is_bfloat16 and np.issubdtype(np.floating, arg2))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a type, or an array's, casts to another by the rule `casting`."""
    return np.can_cast(_type_of(from_, "can_cast"), as_dtype(to, "can_cast"), casting)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that arrays, types and numbers promote to. Python's numbers lend only their kind."""
    if not arrays_and_dtypes:
        raise OptionError("result_type: needs at least one array or type")
    return common_type(*arrays_and_dtypes)


def promote_types(type1: Any, type2: Any, /) -> DType:
    """The smallest type to which both cast safely."""
    return common_type(as_dtype(type1, "promote_types"), as_dtype(type2, "promote_types"))


def iscomplexobj(x: ArrayLike) -> bool:
    """Whether the type of `x` is complex, whatever its values."""
    return np.iscomplexobj(stand_in(x))


def isrealobj(x: ArrayLike) -> bool:
    """Whether the type of `x` is not complex."""
    return not iscomplexobj(x)
