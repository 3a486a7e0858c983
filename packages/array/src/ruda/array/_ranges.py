"""Evenly spaced numbers. Each is rounded as NumPy's is."""

import math
import operator
from typing import Any

import numpy as np

import ruda.array as xp
from ruda import kernels, prim
from ruda.array._array import Array
from ruda.array._operands import (
    ArrayLike,
    Device,
    arrays,
    chosen_type,
    common_type,
    default,
    downloaded,
    on_host,
    runtime_of,
    taken,
    wrapped,
)
from ruda.core import DTypeError, OptionError
from ruda.core.arguments import as_axis, broadcast_shapes
from ruda.core.dtypes import COMPLEX_PART, INTEGERS, SCALARS, DType, bool_, compute_type, float64, int64
from ruda.core.numbers import converted
from ruda.kernels import Runtime, Tensor, get_runtime
from ruda.kernels.dsl import Value, where
from ruda.kernels.dsl.intrinsics import call


@prim.elementwise
def _progression(position: Value, start: Value, step: Value, last: Value, stop: Value) -> Value:
    # Adding zero rounds the product by itself. Otherwise a compiler would fuse it with the sum.
    return where(position == last, stop, call("fma", position, step, 0.0) + start)


def _spaced(count: int, start: Any, step: Any, stop: Any, dtype: DType, runtime: Runtime) -> Array:
    """`start + i * step` along a new first axis, in the compute type. `stop`, unless it is None, is the last."""
    if dtype in COMPLEX_PART:
        real = _spaced(count, start.real, step.real, None if stop is None else stop.real, COMPLEX_PART[dtype], runtime)
        out = wrapped(kernels.empty(real.shape, dtype, runtime=runtime))
        out.real = real
        out.imag = _spaced(count, start.imag, step.imag, None if stop is None else stop.imag, real.dtype, runtime)
        return out
    positions = kernels.arange(count, dtype=compute_type(dtype), runtime=runtime)
    positions = wrapped(positions).reshape(count, *[1] * getattr(step, "ndim", 0))
    # Beyond 2**24, several positions in float32 would pass for the last.
    is_exact = stop is not None and (dtype == float64 or count <= 2**24)
    out = _progression(positions, start, step, *((count - 1.0, stop) if is_exact else (-1.0, start)))
    if stop is not None and not is_exact:
        out[-1] = stop
    return wrapped(out)


def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Device = None) -> Array:
    """`start`, `start + step` and so on, before `stop`. A bound that is an array is read, since it sets the size."""
    runtime = runtime_of(start, stop, step) if device is None else get_runtime(device)
    given = (0, start) if stop is None else (start, stop)
    bounds = [downloaded(x) for x in (*given, 1 if step is None else step)]
    types = [np.asarray(x).dtype for x in bounds]
    if any(np.ndim(x) or each.kind not in "biuf" for x, each in zip(bounds, types, strict=True)):
        raise DTypeError(f"arange: start, stop and step must be real numbers, got {bounds}")
    wanted = chosen_type(dtype, runtime, "arange", np.result_type(int64, *types))
    start, stop, step = (np.asarray(x).item() for x in bounds)
    if not (step and math.isfinite(stop - start) and math.isfinite(step)):
        raise OptionError(f"arange: needs finite numbers and a step other than 0, got {bounds}")
    is_integral = all(isinstance(x, int) for x in (start, stop, step))
    count = max(-((start - stop) // step) if is_integral else math.ceil((stop - start) / step), 0)
    # The first two are rounded to the type, and the step is their difference.
    head = on_host([start, start + step][:count], wanted, "arange")
    if count <= 2:
        return taken(head, wanted, runtime)
    if wanted == bool_:
        raise DTypeError(f"arange: bools can count to only 2 elements, not {count}")
    if wanted in INTEGERS:
        first, step = int(head[0]), int(head[1]) - int(head[0])
        if not step:
            return xp.full(count, first, wanted, device=runtime)
        return wrapped(kernels.arange(first, first + count * step, step, wanted, runtime=runtime))
    head = head.astype(compute_type(wanted))
    return taken(_spaced(count, head[0].item(), (head[1] - head[0]).item(), None, wanted, runtime), wanted)


def _ends(start: ArrayLike, stop: ArrayLike, runtime: Runtime) -> tuple[Any, Any, DType]:
    """Both as numbers or as arrays of one shape, and the float or complex type that they promote to."""
    start, stop = (x if isinstance(x, SCALARS) else taken(x, None, runtime) for x in (start, stop))
    dtype = common_type(start, stop, 1.0)
    if isinstance(start, SCALARS) and isinstance(stop, SCALARS):
        return converted(dtype.type, start), converted(dtype.type, stop), dtype
    start, stop = taken(start, dtype, runtime), taken(stop, dtype, runtime)
    shape = broadcast_shapes([start.shape, stop.shape], "linspace")
    return start.expand(shape), stop.expand(shape), dtype


def _finished(name: str, out: Array, dtype: Any, axis: int) -> Array:
    """With its first axis moved to `axis`."""
    axes = list(range(1, out.ndim))
    axes.insert(as_axis(axis, out.ndim, name), 0)
    return taken(out.permute(axes), None if dtype is None else chosen_type(dtype, out.runtime, name))


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Device = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, along `axis` if those are arrays. `retstep` adds the step."""
    count, runtime = operator.index(num), runtime_of(start, stop) if device is None else get_runtime(device)
    if count < 0:
        raise OptionError(f"linspace: num must not be negative, got {count}")
    start, stop, computed = _ends(start, stop, runtime)
    computed, intervals = default(computed, runtime), count - 1 if endpoint else count
    step = (stop - start) / max(intervals, 1)
    out = taken(_spaced(count, start, step, stop if endpoint and count > 1 else None, computed, runtime), computed)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        out = xp.floor(out)
    out = _finished("linspace", out, dtype, axis)
    return (out, step if intervals > 0 else math.nan) if retstep else out


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`base` to the powers `linspace(start, stop, num)`."""
    if not isinstance(base, SCALARS):
        start, stop, base = xp.broadcast_arrays(start, stop, base)
    return _finished("logspace", xp.pow(base, linspace(start, stop, num, endpoint)), dtype, axis)


def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Array:
    """`num` numbers from `start` to `stop`, with a constant ratio. A zero is an error, or on the device gives NaNs."""
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        start, stop = arrays(start, stop)
        computed = common_type(start, stop, float64, *([] if dtype is None else [dtype]))
        start, stop = taken(start, computed), taken(stop, computed)
        sign = xp.sign(start)
        out = logspace(xp.log10(start / sign), xp.log10(stop / sign), num, endpoint) * sign
        out[:1] = start
        if endpoint and num > 1:
            out[-1] = stop
        return _finished("geomspace", out, dtype, axis)
    # With integers, `geomspace(1, 1000, 4)` truncates its powers, so they must be the host's to the last bit.
    try:
        values = np.geomspace(start, stop, num, endpoint, dtype, axis)
    except ValueError as error:
        raise OptionError(f"geomspace: {error}") from None
    return taken(values, chosen_type(dtype, get_runtime(), "geomspace", values.dtype))
