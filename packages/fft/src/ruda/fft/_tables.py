"""Roots of unity and chirps. They are made in float64, rounded once, and shared by the plans that use them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ruda.core.dtypes import DType, int32
from ruda.fft._lengths import divisors
from ruda.kernels.dsl import Pointer
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder

Table: TypeAlias = NDArray[Any]

_QUARTER_TURNS = np.array([1, -1j, -1, 1j])
_SHORT, _CACHED = 64, 2**15


def roots(exponents: Any, n: int, inverse: bool = False) -> Table:
    """`exp(∓2πi exponents / n)`. The angle is reduced in integers, so quarter turns are exact."""
    fourfold = 4 * (np.asarray(exponents, np.int64) % n)
    quarters = (fourfold + n // 2) // n
    found: Table = np.exp((fourfold - quarters * n) * (-0.5j * np.pi / n)) * _QUARTER_TURNS[quarters & 3]
    return found.conj() if inverse else found


def twiddles(rows: int, columns: int, n: int, inverse: bool = False, apart: int = 1) -> Table:
    """The root of unity for each product of a row's number, a column's and `apart`."""
    return roots(np.outer(apart * np.arange(rows), np.arange(columns)), n, inverse)


def fold_twiddles(m: int, inverse: bool) -> Table:
    """What `folded` takes, for bins 0 to `m`."""
    return roots(2 * np.arange(m + 1) + m, 4 * m, inverse)


def chirp(n: int, inverse: bool) -> Table:
    """`exp(∓πi k² / n)`, with which Bluestein's algorithm makes a convolution of a transform."""
    k = np.arange(n // 2 + 1, dtype=np.int64)
    first = np.concatenate([roots(part * part, 2 * n, inverse) for part in np.array_split(k, n // _CACHED + 1)])
    return np.concatenate([first, first[(n - 1) // 2 : 0 : -1] * (-1) ** n])


def chirp_filter(weights: Table, inputs: int, outputs: int, length: int) -> Table:
    """The other side of that convolution, wrapped to `length`, and divided by it for the inverse transform."""
    taps, scaled = np.zeros(length, np.complex128), weights.conj() * (1 / length)
    taps[:outputs], taps[length - inputs + 1 :] = scaled[:outputs], scaled[inputs - 1 : 0 : -1]
    return taps


def spectrum_of(table: Table) -> Table:
    """The transform of a short table of smooth length, along its last axis."""
    n = table.shape[-1]
    first = max(divisor for divisor in divisors(n) if divisor <= _SHORT)
    columns = np.einsum("kj,...jc->...kc", twiddles(first, first, first), table.reshape(*table.shape[:-1], first, -1))
    rows = spectrum_of(columns * twiddles(first, n // first, n)) if first < n else columns
    return rows.swapaxes(-1, -2).reshape(table.shape)


def packed(table: Table, dtype: DType) -> Table:
    """`table` flat, as a kernel reads it: complex numbers become pairs of `dtype`, and others int32."""
    flat = np.ascontiguousarray(table).ravel()
    return flat.view(np.float64).astype(dtype) if flat.dtype.kind == "c" else flat.astype(int32)


def _make_packed(dtype: DType, make: Callable[..., Table], *arguments: Hashable) -> Table:
    return packed(make(*arguments), dtype)


def on_device(plan: Builder, dtype: DType, make: Callable[..., Table], *arguments: Hashable) -> Pointer:
    """`make(*arguments)` as a constant of the plan, in the precision `dtype`."""
    return pointer(plan.constant(_make_packed, dtype, make, *arguments))
