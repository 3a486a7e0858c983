"""An operator on one problem, and how its results are compared with NumPy's."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ruda.core.dtypes import DType, bfloat16, complex64, complex128, float16, float32, float64
from ruda.kernels._runtime.device import Limits

Array: TypeAlias = NDArray[Any]
# A shape to fill with normal numbers, or what draws the values.
Operand: TypeAlias = tuple[int, ...] | Callable[[np.random.Generator], Array]

SINGLE, SINGLE_AND_DOUBLE, HALVES = (float32,), (float32, float64), (float16, bfloat16)
# The manual's bounds on the relative error in the 2-norm.
_TOLERANCES = {float64: 1e-12, float32: 1e-5, float16: 1e-3, bfloat16: 8e-3}
# A norm overlooks one bad element among many. So each may be off by only this many tolerances of its own size plus the
# usual size, which is far more than rounding gives.
_ELEMENT_TOLERANCES = 10


def uniform(low: float, high: float, *shape: int) -> Operand:
    return lambda rng: rng.uniform(low, high, shape)


def integers(low: int, high: int, *shape: int, dtype: type[np.integer[Any]] = np.int64) -> Operand:
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def channels_last(*shape: int) -> Operand:
    """Normal numbers of this shape, whose second axis is the innermost in memory."""
    return lambda rng: np.moveaxis(rng.standard_normal((shape[0], *shape[2:], shape[1])), -1, 1)


@dataclass(frozen=True)
class Case:
    """`run` takes the operands as tensors, and `expected` as arrays in float64. Each gives one result or a sequence.

    The case runs once for each of `dtypes`, which its float operands take. `tolerance` gives, for one of those, another
    bound than the manual's usual one. Integer results must be exact. The cases that are `is_quick` are those that a
    new driver must pass, in their first type.
    """

    operator: str
    problem: str
    operands: Sequence[Operand]
    run: Callable[..., Any]
    expected: Callable[..., Any]
    dtypes: Sequence[DType] = SINGLE
    _: KW_ONLY
    tolerance: Callable[[DType], float] = lambda dtype: _TOLERANCES.get(dtype, 0)
    suits: Callable[[Limits], bool] = lambda limits: True
    is_quick: bool = False

    def draw(self, dtype: DType) -> list[Array]:
        rng = np.random.default_rng(0)
        drawn = [each(rng) if callable(each) else rng.standard_normal(each) for each in self.operands]
        types = {float64: dtype, complex128: complex128 if dtype == float64 else complex64}
        return [x.astype(types.get(x.dtype, x.dtype)) for x in drawn]


def widened(x: Array) -> Array:
    return x if x.dtype.kind in "biu" else x.astype(complex128 if x.dtype.kind == "c" else float64)


def compare(got: Array, expected: Array, tolerance: float) -> tuple[float, str]:
    """The share of the allowed error that `got` has, and what is wrong with it if that is above 1."""
    if got.shape != expected.shape:
        return np.inf, f"has the shape {got.shape} instead of {expected.shape}"
    got = widened(got)
    if (is_whole := got.dtype.kind in "biu") or not tolerance:
        shares, overall, summary = np.where(got == expected, 0, np.inf), 0.0, "must be exact"
    else:
        errors, usual = np.abs(got - expected), np.sqrt(np.mean(np.abs(expected) ** 2))
        shares = np.where(
            np.isnan(errors), np.inf, errors / (_ELEMENT_TOLERANCES * tolerance * (abs(expected) + usual))
        )
        relative = np.sqrt(np.mean(errors**2)) / usual
        overall, summary = relative / tolerance, f"has a relative error of {relative:.2g}, with {tolerance:.2g} allowed"
    share, worst = float(max(shares.max(), overall)), np.unravel_index(shares.argmax(), shares.shape)
    if share <= 1:
        return share, ""
    digits = "" if is_whole else ".9g"
    return share, (
        f"{summary}; {np.count_nonzero(shares > 1):,} of {got.size:,} elements are off, "
        f"and the worst, at {list(map(int, worst))}, is {got[worst]:{digits}} instead of {expected[worst]:{digits}}"
    )
