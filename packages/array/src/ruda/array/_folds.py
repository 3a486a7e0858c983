"""The ufuncs' methods `reduce`, `accumulate` and `at`."""

import math
from collections.abc import Callable
from typing import Any

import ruda.array as xp
from ruda import prim
from ruda.array._array import Array
from ruda.array._operands import ArrayLike, chosen_type, stored, taken
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.core.arguments import as_axis
from ruda.core.dtypes import bool_, category
from ruda.kernels import Tensor

# The functions of `ruda.array` that are a ufunc's methods.
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_SCANS = {"add": "cumsum", "multiply": "cumprod"}
# For the other associative ones, the number that leaves an operand as it is.
_IDENTITIES = {
    **dict.fromkeys(("bitwise_or", "bitwise_xor", "logical_or", "logical_xor", "hypot"), 0),
    **dict.fromkeys(("logaddexp", "logaddexp2", "maximum"), -math.inf),
    **dict.fromkeys(("fmax", "fmin"), math.nan),
    "bitwise_and": -1,
    "logical_and": 1,
    "minimum": math.inf,
}
_SCATTERS = {"multiply": "mul", "minimum": "min", "maximum": "max"}


def _monoid(ufunc: Any, method: str, array: ArrayLike, dtype: Any) -> tuple[Array, Callable[..., Any], Any]:
    """The elements in the type that they are combined in, the formula, and its identity."""
    name, x = ufunc.__name__, taken(array)
    if name not in _IDENTITIES:
        known = ", ".join(sorted({*_REDUCTIONS, *_IDENTITIES}))
        raise DTypeError(f"{name}.{method} is not supported; these have it: {known}")
    wanted = chosen_type(dtype, x.runtime, name, ufunc._result_type(x.dtype, x.dtype))
    if name in ("fmax", "fmin") and category(wanted) < 2:
        name = f"{name[1:]}imum"
    identity = bool(_IDENTITIES[name]) if wanted == bool_ and math.isfinite(_IDENTITIES[name]) else _IDENTITIES[name]
    return taken(x, wanted), getattr(prim, name), identity


def reduce(
    ufunc: Any, array: ArrayLike, axis: Any, *, dtype: Any, out: Any, keepdims: bool, initial: Any, where: ArrayLike
) -> Array:
    name, x, out = ufunc.__name__, taken(array), out[0] if isinstance(out, tuple) else out
    axis = None if not x.ndim and axis in (0, -1) else axis
    if name in _REDUCTIONS:
        options = {"dtype": dtype} if name in _SCANS else {}
        x = x if options or dtype is None else taken(x, chosen_type(dtype, x.runtime, name))
        function: Callable[..., Array] = getattr(xp, _REDUCTIONS[name])
        return function(x, axis, out=out, keepdims=keepdims, initial=initial, where=where, **options)
    x, formula, identity = _monoid(ufunc, "reduce", x, dtype)
    if where is not True:
        x = xp.where(xp.broadcast_to(where, x.shape), x, taken(prim.reduce(x.reshape(-1)[:0], formula, identity)))
    result = prim.reduce(x, formula, identity, axis, keepdims=keepdims)
    if ufunc.identity is None and initial is None and result.size and not x.size:
        raise ShapeError(f"{name}.reduce: there are no elements to reduce in shape {x.shape}; give initial")
    return stored(name, result if initial is None else ufunc(result, taken(initial, x.dtype, x.runtime)), out)


def accumulate(ufunc: Any, array: ArrayLike, axis: int, dtype: Any, out: Any) -> Array:
    name, x, out = ufunc.__name__, taken(array), out[0] if isinstance(out, tuple) else out
    axis = as_axis(axis, x.ndim, f"{name}.accumulate")
    if name in _SCANS:
        return getattr(xp, _SCANS[name])(x, axis, dtype, out)  # type: ignore[no-any-return]
    return stored(name, prim.scan(*_monoid(ufunc, "accumulate", x, dtype), axis), out)


def at(ufunc: Any, a: Array, key: Any, b: ArrayLike) -> None:
    name = ufunc.__name__
    if name not in ("add", "subtract", *_SCATTERS):
        raise DTypeError(f"{name}.at is not supported; add, subtract, multiply, minimum and maximum have it")
    if not isinstance(a, Tensor):
        raise DTypeError(
            f"{name}.at: a must be an Array, not {type(a).__name__}. To update data on the host, download the other "
            "operands first with np.asarray(x) or x.numpy()"
        )
    if b is None:
        raise OptionError(f"{name}.at: needs the second operand, b")
    values = taken(b, None, a.runtime)
    if category(values.dtype) > category(a.dtype):
        raise DTypeError(f"{name}.at: a is {a.dtype}, which cannot hold {values.dtype}; cast one of them with astype")
    values = taken(values, a.dtype)
    if name not in _SCATTERS:
        prim.index_put(a, key, values if name == "add" else -values, accumulate=True)
        return
    positions, flat = xp.arange(a.size, device=a.runtime).reshape(a.shape)[key], a.reshape(-1)
    values = xp.broadcast_to(values, positions.shape).reshape(-1)
    prim.scatter(flat, positions.reshape(-1), values, 0, reduce=_SCATTERS[name], out=flat)
    a[...] = flat.reshape(a.shape)
