"""What `ruda check` tries of the primitives. Integers show a lost or repeated element that rounding would hide."""

import functools
import math
from typing import Any

import numpy as np

from ruda import prim
from ruda.core import bool_, float16, float32, int32, int64
from ruda.kernels.check import HALVES, SINGLE_AND_DOUBLE, Case, Timing, integers, uniform

_exact = functools.partial(Case, tolerance=lambda _: 0)
_erf = np.vectorize(math.erf)
_FUNCTIONS = "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "arctan"
_SEED = 0x0123456789ABCDEF


def _functions(library: Any, x: Any, y: Any) -> tuple[Any, ...]:
    return *(getattr(library, name)(x) for name in _FUNCTIONS), library.power(x, y), y / x


def _integer_arithmetic(a: Any, b: Any) -> tuple[Any, ...]:
    return a // b, a % b, (a >> 7) * b, (a ^ b) & (a >> 3)


def _gelu_gradient(x: Any, grad: Any) -> Any:
    return grad * ((1 + _erf(x / 2**0.5)) / 2 + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5)


def _top_50(x: Any) -> Any:
    order = np.argsort(-x, kind="stable")[:, :50]
    return np.take_along_axis(x, order, 1), order


def _index_add(x: Any, indices: Any, source: Any) -> Any:
    np.add.at(x, indices, source)
    return x


def _uniform(count: int) -> Any:
    """The top 24 bits of each word of Philox4x32-10."""
    a: Any = np.arange(count // 4, dtype=np.uint64)
    b = c = d = 0 * a
    for step in range(10):
        low, high = (_SEED + step * 0x9E3779B9) % 2**32, ((_SEED >> 32) + step * 0xBB67AE85) % 2**32
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second % 2**32, first >> 32 ^ d ^ high, first % 2**32
    return (np.stack([a, b, c, d], 1).ravel() >> 8) / 2**24


def _normal(count: int) -> Any:
    u, turns = _uniform(count).reshape(-1, 2).T
    return (np.sqrt(-2 * np.log1p(-u)) * np.exp(2j * np.pi * turns)).view(float)


_ELEMENTWISE = [
    Case(
        "prim.elementwise",
        f"{' '.join(_FUNCTIONS)} power and divide",
        [uniform(0.01, 9, 67, 1031), (1031,)],
        lambda x, y: prim.elementwise(lambda x, y: _functions(prim, x, y))(x, y),
        functools.partial(_functions, np),
        SINGLE_AND_DOUBLE,
    ),
    Case(
        "prim.floor_divide",
        "and other arithmetic",
        [integers(-(2**50), 2**50, 30_011), integers(1, 2**19, 30_011)],
        lambda a, b: prim.elementwise(_integer_arithmetic)(a, b),
        _integer_arithmetic,
        [int64],
    ),
    Case("prim.gelu_backward", "30,011", [(30_011,)] * 2, prim.gelu_backward, _gelu_gradient, (float32, *HALVES)),
]
_REDUCTIONS = [
    Case("prim.sum", "1,000,003", [integers(-999, 999, 1_000_003, dtype=np.int32)], prim.sum, np.sum, [int32]),
    Case(
        "prim.sum",
        "the columns of 3001×131",
        [(3001, 131)],
        lambda x: prim.sum(x, 0),
        lambda x: x.sum(0),
        (*SINGLE_AND_DOUBLE, float16),
        is_quick=True,
    ),
    Case("prim.var", "the rows of 131×3001", [(131, 3001)], lambda x: prim.var(x, 1), lambda x: x.var(1)),
    Case("prim.argmax", "the rows of 7×50,257", [(7, 50_257)], lambda x: prim.argmax(x, 1), lambda x: x.argmax(1)),
]
_SCANS = [
    Case("prim.cumsum", "300,007", [integers(-999, 999, 300_007)], prim.cumsum, np.cumsum, [int64]),
    Case("prim.cumsum", "the rows of 67×1031", [(67, 1031)], lambda x: prim.cumsum(x, 1), lambda x: x.cumsum(1)),
    _exact("prim.cummax", "the columns of 517×67", [(517, 67)], lambda x: prim.cummax(x, 0), np.maximum.accumulate),
]
_SORTS = [
    Case("prim.argsort", "9,000", [(9000,)], prim.argsort, lambda x: x.argsort(kind="stable"), is_quick=True),
    _exact("prim.sort", "300,007", [(300_007,)], prim.sort, np.sort),
    _exact("prim.sort", "the rows of 13×3001", [(13, 3001)], prim.sort, np.sort, [float16]),
    _exact("prim.topk", "50 of 3×50,257", [(3, 50_257)], lambda x: prim.topk(x, 50), _top_50),
]
_INDEXING = [
    _exact(
        "prim.take",
        "1031 rows of 517×131",
        [(517, 131), integers(-517, 517, 1031)],
        lambda x, indices: prim.take(x, indices, 0),
        lambda x, indices: x[indices],
    ),
    Case(
        "prim.index_add",
        "1031 rows into 67×131",
        [(67, 131), integers(0, 67, 1031), (1031, 131)],
        lambda x, indices, source: prim.index_add(x, indices, source, 0),
        _index_add,
    ),
    Case(
        "prim.searchsorted",
        "3001 in 10,007",
        [lambda rng: np.sort(rng.standard_normal(10_007)), (3001,)],
        prim.searchsorted,
        np.searchsorted,
    ),
    Case("prim.nonzero", "100,003", [lambda rng: rng.random(100_003) < 0.3], prim.nonzero, np.nonzero, [bool_]),
    _exact(
        "prim.concatenate",
        "67×131 and 67×517",
        [(67, 131), (67, 517)],
        lambda *parts: prim.concatenate(parts, 1),
        lambda *parts: np.concatenate(parts, 1),
    ),
]
_SETS = [
    _exact(
        "prim.isin", "10,007 among 300", [integers(0, 999, 10_007), integers(0, 999, 300)], prim.isin, np.isin, [int64]
    )
]
_SEQUENCES = [Case("prim.convolve", "10,007 with 131", [(10_007,), (131,)], prim.convolve, np.convolve)]
_RANDOM = [
    _exact(
        "prim.random_uniform", "40,004", [], lambda: prim.random_uniform(40_004, seed=_SEED), lambda: _uniform(40_004)
    ),
    # In the farthest tail the device has more bits than `_normal`. These few numbers do not reach it.
    Case("prim.random_normal", "1,004", [], lambda: prim.random_normal(1004, seed=_SEED), lambda: _normal(1004)),
]

FAMILIES = {
    "elementwise": _ELEMENTWISE,
    "reductions": _REDUCTIONS,
    "scans": _SCANS,
    "sorts": _SORTS,
    "indexing": _INDEXING,
    "sets": _SETS,
    "sequences": _SEQUENCES,
    "random": _RANDOM,
}
TIMINGS = [
    Timing("prim.sum", prim.sum, lambda scale: [(scale * 2**16,)]),
    Timing("prim.cumsum", prim.cumsum, lambda scale: [(scale * 2**16,)]),
]
