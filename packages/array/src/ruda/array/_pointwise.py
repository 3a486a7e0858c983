"""The functions of each element that are not ufuncs in NumPy. Most are still one kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array import _elementwise as ufuncs
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, arrays, common_type, downloaded, runtime_of, stand_in, taken, wrapped
from ruda.array._promotion import Elementwise, Given, joint_type, one_type
from ruda.core import DTypeError, OptionError
from ruda.core.dtypes import COMPLEX_PART, SCALARS, DType, bool_, category
from ruda.core.numbers import ends_of
from ruda.kernels import dsl
from ruda.kernels.dsl.complex import from_members, members
from ruda.kernels.elementwise import ANY, Operation

_MISSING: Any = object()


def _real_type(dtype: DType) -> DType:
    return COMPLEX_PART.get(dtype, dtype)


def _after_condition(given: Sequence[Given], dtype: DType | None, casting: str) -> list[DType]:
    return [bool_, *one_type(given[1:], dtype, casting)]


_WHERE = Elementwise(Operation("where", dsl.where, ANY, conditions=1, selects=True), _after_condition)


def where(condition: ArrayLike, x: ArrayLike = _MISSING, y: ArrayLike = _MISSING, /) -> Any:
    """`x` where `condition` is not 0, and else `y`. Without those two it is `nonzero(condition)`."""
    if x is _MISSING:
        return xp.nonzero(condition)
    if y is _MISSING:
        raise OptionError("where: give both x and y, or neither")
    return _WHERE._run((condition, x, y))


def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """At each position, the choice of the first condition that holds, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise OptionError(f"select: needs as many choices as conditions, got {len(choicelist)} and {len(condlist)}")
    runtime = runtime_of(*condlist, *choicelist, default)
    *choices, result = (x if isinstance(x, SCALARS) else taken(x, None, runtime) for x in (*choicelist, default))
    dtype = common_type(*choices, result)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        if (mask := taken(condition, None, runtime)).dtype != bool_:
            raise DTypeError(f"select: the conditions must be of bools, got {mask.dtype}")
        result = _WHERE._run((mask, choice, result), dtype=dtype, casting="unsafe")
    return result  # type: ignore[return-value]


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """Where each condition holds, its number or its function of those elements. One more is for all other elements.

    A function waits for the number of its elements; `select` does not.
    """
    x = taken(x)
    is_one = not isinstance(condlist, list | tuple) and xp.ndim(condlist) == x.ndim
    masks = [taken(mask, bool_, x.runtime) for mask in ([condlist] if is_one else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~xp.any(xp.stack(masks), 0))
    if len(funclist) != len(masks):
        raise OptionError(f"piecewise: needs {len(masks)} or {len(masks) + 1} functions, got {len(funclist)}")
    y = xp.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            y[mask] = piece
        elif (chosen := x[mask]).size:
            y[mask] = piece(chosen, *args, **kw)
    return y


def _larger(a: Any, b: Any) -> Any:
    return ufuncs.maximum._operation.formula_for(a.dtype, [b])(a, b)


def _smaller(a: Any, b: Any) -> Any:
    return ufuncs.minimum._operation.formula_for(a.dtype, [b])(a, b)


def _clip(formula: Callable[..., Any]) -> Elementwise:
    return Elementwise(Operation("clip", formula, ANY, selects=True), one_type)


_CLIPS = {
    (True, True): _clip(lambda x, low, high: _smaller(_larger(x, low), high)),
    (True, False): _clip(_larger),
    (False, True): _clip(_smaller),
    (False, False): _clip(lambda x: x),
}


def clip(
    a: ArrayLike,
    min: ArrayLike = None,
    max: ArrayLike = None,
    out: Array | None = None,
    *,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    where: ArrayLike = True,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Array:
    """`minimum(maximum(a, min), max)`. Either bound may be None. `a_min` and `a_max` are other names for them."""
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise OptionError("clip: give each bound once, as min or a_min, and max or a_max")
    low, high = a_min if min is None else min, a_max if max is None else max
    if isinstance(a, (list, tuple, np.ndarray, *SCALARS)):
        a = taken(a, None, runtime_of(a, low, high, out))
    if category(a.dtype) == 1:
        lowest, highest = ends_of(a.dtype)
        low = None if isinstance(low, int) and low < lowest else low
        high = None if isinstance(high, int) and high > highest else high
    operands = [x for x in (a, low, high) if x is not None]
    return _CLIPS[low is not None, high is not None]._run(operands, out, where, dtype, casting)


def round(a: ArrayLike, decimals: int = 0, out: Array | None = None) -> Array:
    """`a` rounded to a multiple of `10 ** -decimals`, with ties to even."""
    a, decimals = taken(a), downloaded(decimals)
    result = ufuncs.rint(a) if a.dtype == bool_ and not decimals else wrapped(prim.round(a, decimals))
    return result if out is None else ufuncs.positive(result, out)


around = round


def fix(x: ArrayLike, out: Array | None = None) -> Array:
    """The same as `trunc`."""
    return ufuncs.trunc(x, out)  # type: ignore[no-any-return]


def real(val: ArrayLike) -> Array:
    """A view of the real parts."""
    return wrapped(taken(val).real)


def imag(val: ArrayLike) -> Array:
    """A view of the imaginary parts; for a real array, read-only zeros."""
    return wrapped(taken(val).imag)


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The argument of a complex number, in radians from -pi to pi, or in degrees."""
    z = taken(z)
    radians = _ANGLE._run((z,)) if z.dtype in COMPLEX_PART else ufuncs.arctan2(0, z)
    return wrapped(radians * (180 / math.pi) if deg else radians)


_ANGLE = Elementwise(prim.angle.operation, lambda given, *_: [joint_type(*given), _real_type(joint_type(*given))])
_SINC = Elementwise(prim.sinc.operation, lambda given, *_: [joint_type(*given, float)] * 2)


def sinc(x: ArrayLike) -> Array:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    return _SINC._run((x,))


def _finite(x: Any, *numbers: Any) -> Any:
    nan, high, low = (members(number)[0] for number in numbers)
    return from_members(
        dsl.where(dsl.isnan(part), nan, dsl.where(part == math.inf, high, dsl.where(part == -math.inf, low, part)))
        for part in members(x)
    )


def _finite_types(given: Sequence[Given], *_: Any) -> list[DType]:
    dtype = joint_type(given[0])
    return [dtype, *[_real_type(dtype)] * 3, dtype]


_NAN_TO_NUM = Elementwise(Operation("nan_to_num", _finite, ANY), _finite_types)


def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Array:
    """`x` with numbers for NaNs and infinities: by default zero and the ends of its range. Without `copy`, in place."""
    x = taken(x)
    if category(x.dtype) < 2:
        return wrapped(x.copy()) if copy else x
    low, high = ends_of(x.dtype)
    numbers = nan, high if posinf is None else posinf, low if neginf is None else neginf
    return _NAN_TO_NUM._run((x, *numbers), None if copy else x)


def _equals_infinity(name: str, x: ArrayLike, infinity: float, out: Array | None) -> Array:
    x = taken(x)
    if x.dtype in COMPLEX_PART:
        raise DTypeError(f"{name}: a complex infinity has no sign; take .real or .imag first")
    return ufuncs.equal(x, infinity, out)  # type: ignore[no-any-return]


def isposinf(x: ArrayLike, out: Array | None = None) -> Array:
    """Whether `x` is plus infinity."""
    return _equals_infinity("isposinf", x, math.inf, out)


def isneginf(x: ArrayLike, out: Array | None = None) -> Array:
    """Whether `x` is minus infinity."""
    return _equals_infinity("isneginf", x, -math.inf, out)


def isreal(x: ArrayLike) -> Array:
    """Whether the imaginary part is zero."""
    return ufuncs.equal(imag(x), 0)  # type: ignore[no-any-return]


def iscomplex(x: ArrayLike) -> Array:
    """Whether the imaginary part is not zero."""
    return ufuncs.not_equal(imag(x), 0)  # type: ignore[no-any-return]


def real_if_close(a: ArrayLike, tol: float = 100) -> Array:
    """The real parts, if all the others are below `tol` epsilons, or below a `tol` of at most 1. It waits to see."""
    z = taken(a)
    if z.dtype not in COMPLEX_PART:
        return z
    return real(z) if xp.all(abs(z.imag) < (tol * xp.finfo(z).eps if tol > 1 else tol)) else z


def _is_close(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    is_near = (abs(a - b) <= atol + rtol * abs(b)) & ufuncs.isfinite(b)
    return is_near | (a == b) | (equal_nan & ufuncs.isnan(a) & ufuncs.isnan(b))


def _close_types(given: Sequence[Given], *_: Any) -> list[DType]:
    a, b = given[:2]
    dtype = joint_type(a, b if isinstance(b, type) else joint_type(b, float), float)
    return [dtype, dtype, _real_type(dtype), _real_type(dtype), bool_, bool_]


_IS_CLOSE = Elementwise(Operation("isclose", _is_close, ANY), _close_types)


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    return _IS_CLOSE._run((a, b, rtol, atol, bool(equal_nan)))


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds everywhere, as a 0-d array."""
    return xp.all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Whether the shapes and all the elements are equal, as a 0-d array."""
    if a1 is None or a2 is None or np.shape(stand_in(a1)) != np.shape(stand_in(a2)):
        return taken(a1 is a2, None, runtime_of(a1, a2))
    a1, a2 = arrays(a1, a2)
    return xp.all((a1 == a2) | (ufuncs.isnan(a1) & ufuncs.isnan(a2)) if equal_nan else a1 == a2)


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Whether the two broadcast and are then equal everywhere, as a 0-d array."""
    try:
        np.broadcast_shapes(np.shape(stand_in(a1)), np.shape(stand_in(a2)))
    except ValueError:
        return taken(False, None, runtime_of(a1, a2))
    return xp.all(ufuncs.equal(a1, a2))
