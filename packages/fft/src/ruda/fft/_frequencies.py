"""The frequencies of the bins, their centred order, and lengths that are fast."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ruda.core import DTypeError, OptionError
from ruda.core.arguments import as_axis, as_integers
from ruda.core.dtypes import FLOATS, DType, as_dtype, compute_type, float32, float64, int64
from ruda.core.metadata import dense
from ruda.core.numbers import converted, scalar_converter
from ruda.fft._arguments import as_length
from ruda.kernels import Runtime, Tensor, TensorLike, get_runtime, operator, use
from ruda.kernels.dsl import Value, where
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons.assemble import emit_roll
from ruda.kernels.skeletons.map import Position, emit_map

Where: TypeAlias = Runtime | str | None


@operator
def _shift(plan: Builder, x: Ref, axes: Any, direction: int) -> Ref:
    shifts, every = [0] * x.ndim, range(x.ndim)
    for given in every if axes is None else as_integers(axes, plan.name, "axes"):
        axis = as_axis(given, x.ndim, plan.name)
        shifts[axis] += direction * (x.shape[axis] // 2)
    out = plan.empty_like(x)
    emit_roll(plan, out, x, shifts)
    return out


def fftshift(x: TensorLike, axes: int | Sequence[int] | None = None) -> Tensor:
    """`x` rolled along `axes`, all by default, so that frequency zero is in the middle. It keeps its shape and type.

    >>> fftshift([0, 1, 2, -2, -1]).numpy().tolist()
    [-2, -1, 0, 1, 2]
    """
    return _shift.named("fftshift")(x, axes, 1)


def ifftshift(x: TensorLike, axes: int | Sequence[int] | None = None) -> Tensor:
    """The inverse of `fftshift`, from which it differs for odd lengths."""
    return _shift.named("ifftshift")(x, axes, -1)


def _frequency(k: Value, positive: Value, n: Value, duration: Value) -> Value:
    return where(k < positive, k, k - n).astype(duration.dtype) / duration


@operator
def _bin_frequencies(plan: Builder, n: Any, d: Scalar, dtype: DType, is_half: bool) -> Ref:
    name, n = plan.name, as_length(plan.name, "n", n)
    if dtype not in FLOATS:
        raise DTypeError(f"{name}: dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype}")
    out = plan.empty(dense((n // 2 + 1 if is_half else n,), dtype))
    as_duration, as_frequency = scalar_converter(compute_type(dtype), name), scalar_converter(dtype, name)

    def duration(spacing: float) -> Any:
        found = as_duration(n * spacing)
        # The highest frequency must fit too.
        as_frequency(n // 2 / (n * spacing))
        return found

    positive, length = Scalar.of(n if is_half else (n + 1) // 2, int64), Scalar.of(n, int64)
    emit_map(plan, _frequency, out, [Position((1,)), positive, length, d.map(duration, compute_type(dtype))])
    return out


def _frequencies(name: str, n: int, d: Any, dtype: Any, runtime: Where, is_half: bool) -> Tensor:
    if not isinstance(d, Real) or d == 0 or d != d:
        raise OptionError(f"{name}: d, the spacing of the samples, must be a real number other than 0, got {d!r}")
    default = float64 if isinstance(d, np.float64) else float32
    with use(get_runtime(runtime)):
        return _bin_frequencies.named(name)(
            n, converted(float, d), as_dtype(default if dtype is None else dtype, name), is_half
        )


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
