"""NumPy's own functions on an `Array`. Each runs as the one of that name here, or raises; none downloads unasked."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import prim
from ruda.array import special
from ruda.array._ufunc import Ufunc, is_foreign
from ruda.core import DTypeError
from ruda.kernels import Tensor

# For each of NumPy's modules, the attributes that lead to ours.
_MODULES = {
    "numpy": (),
    "numpy.linalg": ("linalg",),
    "numpy.fft": ("fft",),
    "numpy.lib.stride_tricks": ("lib", "stride_tricks"),
}
# The ufuncs of `scipy.special`, which do not say whose they are.
_SPECIAL = special.OPERATIONS | {name: getattr(prim, name).operation for name in ("cbrt", "exp2", "expm1", "log1p")}
_ADVICE = "an Array is never downloaded unasked; to run it on the host, pass np.asarray(x) or x.numpy()"
_NO_VALUE = np._NoValue


def _refusal(name: str) -> DTypeError:
    return DTypeError(f"{name} has no version in ruda.array, and {_ADVICE}")


@functools.cache
def _ufunc_for(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    name, found = ufunc.__name__, None
    is_numpys = getattr(np, name, None) is ufunc
    if is_numpys:
        found = getattr(xp, name, None)
    elif name in _SPECIAL and ufunc.nin == 1:
        found = Ufunc(ufunc, _SPECIAL[name], "")
    if found is None or not hasattr(found, method):
        raise _refusal(("numpy." if is_numpys else "the ufunc ") + name + f".{method}" * (method != "__call__"))
    return getattr(found, method)  # type: ignore[no-any-return]


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if any(map(is_foreign, inputs[:1] if method == "at" else inputs)):
        return NotImplemented
    if options:
        options = {name: x for name, x in options.items() if x is not _NO_VALUE}
        if any(isinstance(x, np.ndarray) for x in options.get("out", ())):
            raise DTypeError(f"numpy.{ufunc.__name__} cannot write to NumPy's array, since {_ADVICE}")
        if len(options.get("out", ())) == 1:
            (options["out"],) = options["out"]
    return _ufunc_for(ufunc, method)(*inputs, **options)


@functools.cache
def _function_for(function: Callable[..., Any]) -> tuple[Callable[..., Any], list[str], bool]:
    """Ours, NumPy's names for the parameters that it takes only by position, and whether it takes a device."""
    module, name = function.__module__, function.__name__
    found: Any = xp if module in _MODULES else None
    for attribute in (*_MODULES.get(module, ()), name):
        found = getattr(found, attribute, None)
    if found is None:
        raise _refusal(f"{module}.{name}")
    parameters = inspect.signature(found).parameters
    count = sum(each.kind is each.POSITIONAL_ONLY for each in parameters.values())
    try:
        leading = list(inspect.signature(function).parameters)[:count]
    except ValueError:  # Before NumPy 2.4, those that are written in C have no signature.
        leading = []
    return found, leading, "device" in parameters


def array_function(
    array: Tensor, function: Callable[..., Any], types: Collection[type], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not all(issubclass(cls, Tensor | np.ndarray) for cls in types):
        return NotImplemented
    ours, leading, takes_device = _function_for(function)
    kwargs = {name: x for name, x in kwargs.items() if x is not _NO_VALUE}
    if takes_device and kwargs.get("device") is None:  # As in `np.zeros(3, like=array)`.
        kwargs["device"] = array.runtime
    moved = [kwargs.pop(name) for name in leading[len(args) :] if name in kwargs]
    return ours(*args, *moved, **kwargs)
