"""The frequencies of the bins, their centred order, and lengths that are fast."""

import functools
import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ruda.core import DTypeError, Metadata, OptionError
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import FLOATS, as_dtype, compute_type, float32, float64, int64
from ruda.core.metadata import dense
from ruda.core.numbers import scalar_converter
from ruda.fft._calls import as_length
from ruda.kernels import Runtime, Tensor, TensorLike, get_runtime, tensors
from ruda.kernels._tensor import copying
from ruda.kernels._tensor.creation import Where, allocate, empty_like
from ruda.kernels.dsl import Value, where
from ruda.kernels.skeletons.map import Position, Scalar, plan_map
from ruda.kernels.skeletons.streams import Queue


def _rolled(operator: str, x: TensorLike, axes: Any, direction: int) -> Tensor:
    (x,) = tensors(operator, x=x)
    shifts = [0] * x.ndim
    for given in range(x.ndim) if axes is None else as_integers(axes, operator, "axes"):
        axis = as_axis(given, x.ndim, operator)
        shifts[axis] += direction * (x.shape[axis] // 2)
    pieces = []
    for size, shift in zip(x.shape, shifts, strict=True):
        cut = shift % max(size, 1)
        pieces.append([(slice(cut, size), slice(size - cut)), (slice(cut), slice(size - cut, size))][: 1 + (cut > 0)])
    out = empty_like(x)
    for block in itertools.product(*pieces):
        copying.write(out[tuple(to for to, _ in block)], x[tuple(start for _, start in block)])
    return out


def fftshift(x: TensorLike, axes: int | Sequence[int] | None = None) -> Tensor:
    """`x` rolled along `axes`, all by default, so that frequency zero is in the middle. It keeps its shape and type.

    >>> fftshift([0, 1, 2, -2, -1]).numpy().tolist()
    [-2, -1, 0, 1, 2]
    """
    return _rolled("fftshift", x, axes, 1)


def ifftshift(x: TensorLike, axes: int | Sequence[int] | None = None) -> Tensor:
    """The inverse of `fftshift`, from which it differs for odd lengths."""
    return _rolled("ifftshift", x, axes, -1)


def _frequency(k: Value, positive: Value, n: Value, duration: Value) -> Value:
    return where(k < positive, k, k - n).astype(duration.dtype) / duration


@functools.lru_cache(maxsize=256)
def _plan(runtime: Runtime, out: Metadata) -> Queue:
    inputs = Position((1,)), Scalar(int64), Scalar(int64), Scalar(compute_type(out.dtype))
    return plan_map(runtime, _frequency, out, inputs)


def _frequencies(operator: str, n: int, d: Any, dtype: Any, runtime: Where, is_half: bool) -> Tensor:
    default = float64 if isinstance(d, np.float64) else float32
    n, dtype = as_length(operator, "n", n), as_dtype(default if dtype is None else dtype, operator)
    if not isinstance(d, Real) or d == 0 or math.isnan(d):
        raise OptionError(f"{operator}: d, the spacing of the samples, must be a real number other than 0, got {d!r}")
    if dtype not in FLOATS:
        raise DTypeError(f"{operator}: dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype}")
    out = allocate(get_runtime(runtime), dense((n // 2 + 1 if is_half else n,), dtype), operator)
    duration = scalar_converter(compute_type(dtype), operator)(n * float(d))
    # The highest frequency must fit too.
    scalar_converter(dtype, operator)(n // 2 / (n * float(d)))
    _plan(out.runtime, out._layout)([out], [None, None, n if is_half else (n + 1) // 2, n, duration])
    return out


def fftfreq(n: int, d: float = 1.0, *, dtype: Any = None, runtime: Where = None) -> Tensor:
    """The frequency of each bin of `fft`, `[n]`, for samples that are `d` apart.

    By default it is float32, or float64 if `d` is NumPy's float64.

    >>> fftfreq(4, 0.125).numpy().tolist()
    [0.0, 2.0, -4.0, -2.0]
    """
    return _frequencies("fftfreq", n, d, dtype, runtime, False)


def rfftfreq(n: int, d: float = 1.0, *, dtype: Any = None, runtime: Where = None) -> Tensor:
    """The frequency of each bin of `rfft`, `[n // 2 + 1]`, for samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, runtime, True)


def next_fast_len(target: int, real: bool = False) -> int:
    """The least length from `target` on with no prime factor above 7. For `real` transforms it is even, or 1.

    >>> next_fast_len(1009), next_fast_len(1025), next_fast_len(1025, real=True)
    (1024, 1029, 1050)
    """
    target = as_length("next_fast_len", "target", target, least=0)
    if target <= 1:
        return target
    odd = {1}
    for prime in (3, 5, 7):
        odd = {n * prime**power for n in odd for power in range(target.bit_length()) if n * prime**power < 2 * target}
    return min(n << max(((target - 1) // n).bit_length(), int(bool(real))) for n in odd)
