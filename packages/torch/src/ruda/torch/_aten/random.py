"""Random numbers. They follow `torch.manual_seed`, but are not the numbers that the CPU or CUDA would give."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ruda import prim
from ruda.core.arguments import broadcast_shapes
from ruda.core.dtypes import (
    COMPLEX_PART,
    FLOATS,
    HALVES,
    INTEGERS,
    DType,
    bool_,
    category,
    compute_type,
    float32,
    float64,
    int64,
    uint32,
    uint64,
)
from ruda.kernels import Tensor, empty, empty_like, require, zeros
from ruda.kernels.dsl import Value, bitcast, exp, floor, log, maximum, minimum, where
from ruda.kernels.elementwise import FLOAT, ORDERED, REAL, check_category
from ruda.kernels.skeletons.random import centred_uniform, raw_words, standard_normal, unit_uniform
from ruda.kernels.storage import shares_memory
from ruda.prim.sampling import MOST_AT_ONCE, bounded_integer, standard_exponential
from ruda.torch._aten.noise import Sampler
from ruda.torch._aten.ordering import search_rows
from ruda.torch._aten.pointwise import fused
from ruda.torch._aten.scalars import least_positive, limits
from ruda.torch._dispatch import native, pointwise, register
from ruda.torch._folds import blocks
from ruda.torch._layouts import image, like
from ruda.torch._tensors import our_dtype, runtime, to_torch

_EXPONENT_BITS = 0x7F800000


def _parts(x: Tensor) -> list[Tensor]:
    return [x.real, x.imag] if x.dtype in COMPLEX_PART else [x]


def _largest_count(dtype: DType) -> int:
    """The type holds every whole number up to this."""
    return int(limits(dtype)[1] if category(dtype) < 2 else 2 << ml_dtypes.finfo(dtype).nmant)


def _nearest(number: float, dtype: DType) -> float:
    return float(dtype.type(float(number)))


def _rounded_up(number: float, dtype: DType) -> float:
    nearest = _nearest(number, dtype)
    return nearest if nearest >= number else float(np.nextafter(dtype.type(nearest), dtype.type(math.inf)))


def _between(unit: Value, first: Value, width: Value, end: Value) -> Value:
    """Rounding gives each end half the share of the numbers between, and `first` takes that of `end` too."""
    x = first + unit * width
    return where(x < end, x, first)


def _between_halves(unit: Value, first: Value, width: Value, end: Value, eps: Value, least: Value) -> Value:
    """Rounded down to a half type, whose nearest number could be `end`."""
    x = _between(unit, first, width, end)
    spacing = maximum(bitcast(bitcast(x, uint32) & _EXPONENT_BITS, float32) * eps, least)
    return where(x == 0, x, floor(x / spacing) * spacing)


_UNIFORM, _UNIFORM_HALVES = (Sampler("uniform_", unit_uniform, formula) for formula in (_between, _between_halves))


@native("uniform_")
def uniform(x: Tensor, low: float, high: float, generator: Any) -> None:
    check_category("uniform_", x.dtype, (2, 3))
    dtype = COMPLEX_PART.get(x.dtype, x.dtype)
    if low > high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    largest = limits(dtype)[1]
    if not all(abs(number) <= largest for number in (low, high, high - low)):
        raise RuntimeError(f"uniform_ expects from, to and to-from to fit {dtype}, but found from={low} and to={high}")
    first, end = _rounded_up(low, dtype), _nearest(high, dtype)
    if first >= high:
        first = end = _nearest(low, dtype)
    sampler, numbers = _UNIFORM, [first, min(end - first, largest), end]
    if dtype in HALVES:
        sampler, numbers = _UNIFORM_HALVES, [*numbers, float(ml_dtypes.finfo(dtype).eps), least_positive(dtype)]
    for part in _parts(x):
        sampler.fill(part, compute_type(dtype), *numbers, generator=generator)


_NORMAL = Sampler("normal", standard_normal, lambda z, mean, std, share: z * share * std + mean)


def _normal_into(x: Tensor, means: list[Any], std: Any, generator: Any) -> Tensor:
    """The parts of a complex number share its variance."""
    check_category("normal", x.dtype, (2, 3))
    if not isinstance(std, Tensor) and not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    for part, mean in zip(_parts(x), means, strict=True):
        _NORMAL.fill(part, compute_type(part.dtype), mean, std, len(means) ** -0.5, generator=generator)
    return x


@native("normal_")
def normal(x: Tensor, mean: float, std: float, generator: Any) -> None:
    _normal_into(x, [mean] * len(_parts(x)), std, generator)


def _is_not_negative(x: Value) -> Value:
    return x >= 0


@native("normal.Tensor_float")
@native("normal.float_Tensor normal.Tensor_Tensor", like(1))
def normal_around(mean: Any, std: Any, generator: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if isinstance(std, Tensor):
        check_category("normal: std", std.dtype, ORDERED)
    x = empty(broadcast_shapes([each.shape for each in tensors], "normal"), tensors[0].dtype, runtime=runtime())
    _normal_into(x, _parts(mean) if isinstance(mean, Tensor) else [mean], std, generator)
    if isinstance(std, Tensor):
        require(_is_not_negative, std, message="normal expects all elements of std >= 0.0", spoils=[x])
    return x


_LOG_NORMAL = Sampler("log_normal_", standard_normal, lambda z, mean, std, least: maximum(exp(z * std + mean), least))


@native("log_normal_")
def log_normal(x: Tensor, mean: float, std: float, generator: Any) -> None:
    check_category("log_normal_", x.dtype, FLOAT)
    if not std > 0:
        raise RuntimeError(f"log_normal_ expects std > 0.0, but found std={std}")
    _LOG_NORMAL.fill(x, compute_type(x.dtype), mean, std, least_positive(x.dtype), generator=generator)


_CAUCHY = Sampler("cauchy_", centred_uniform, lambda u, median, sigma: median + sigma / prim.tan(math.pi * u))


@native("cauchy_")
def cauchy(x: Tensor, median: float, sigma: float, generator: Any) -> None:
    check_category("cauchy_", x.dtype, FLOAT)
    if not sigma > 0:
        raise RuntimeError(f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    _CAUCHY.fill(x, compute_type(x.dtype), median, sigma, generator=generator)


_EXPONENTIAL = Sampler(
    "exponential_", centred_uniform, lambda u, rate, least: maximum(standard_exponential(u) / rate, least)
)


@native("exponential_")
def exponential(x: Tensor, rate: float, generator: Any) -> None:
    """A draw that would round to zero stays above it, as `gumbel_softmax` takes its logarithm."""
    check_category("exponential_", x.dtype, FLOAT)
    if not rate > 0:
        raise RuntimeError(f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    least = least_positive(x.dtype) if rate < math.inf else 0.0
    _EXPONENTIAL.fill(x, compute_type(x.dtype), rate, least, generator=generator)


_GEOMETRIC = Sampler(
    "geometric_", centred_uniform, lambda u, rate, most: minimum(floor(standard_exponential(u) / rate) + 1, most)
)


@native("geometric_")
def geometric(x: Tensor, p: float, generator: Any) -> None:
    """A count that an integer type cannot hold stops at the end of its range."""
    check_category("geometric_", x.dtype, REAL)
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p to be in (0, 1), but got p={p}")
    has_more_digits = x.dtype.itemsize >= 4 and x.dtype != float32
    dtype = float64 if has_more_digits and runtime().limits.float64 else float32
    most = -_rounded_up(-limits(x.dtype)[1], dtype) if x.dtype in INTEGERS else math.inf
    _GEOMETRIC.fill(x, dtype, -math.log1p(-p), most, generator=generator)


def _succeeds(u: Value, p: Value, failure: Value) -> Value:
    """`failure` is `1 - p`. Whichever is small is compared with a number that has digits to match."""
    return where(u > 0, u < p, -u > failure)


def is_probability(p: Value) -> Value:
    return (p >= 0) & (p <= 1)


_BERNOULLI = Sampler("bernoulli", centred_uniform, _succeeds)
_BERNOULLI_EACH = Sampler("bernoulli", centred_uniform, lambda u, p: _succeeds(u, p, 1 - p))


@native("bernoulli_.float")
def bernoulli(x: Tensor, p: float, generator: Any) -> None:
    check_category("bernoulli_", x.dtype, ORDERED)
    if not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    _BERNOULLI.fill(x, float32, p, 1 - p, generator=generator)


@native("bernoulli_.Tensor")
def bernoulli_each(x: Tensor, p: Tensor, generator: Any) -> Tensor:
    check_category("bernoulli", x.dtype, ORDERED)
    check_category("bernoulli: p", p.dtype, FLOAT)
    p = p.copy() if shares_memory(x, p) else p
    _BERNOULLI_EACH.fill(x, compute_type(p.dtype), p, generator=generator)
    require(is_probability, p.expand(x.shape), message="bernoulli expects all of p to be in [0, 1]", spoils=[x])
    return x


native("bernoulli")(lambda p, generator: bernoulli_each(empty(p.shape, p.dtype, runtime=p.runtime), p, generator))


_INTEGER = Sampler("random_", raw_words, bounded_integer)


@native("random_.from")
def random(x: Tensor, low: int, high: int | None, generator: Any) -> Tensor:
    check_category("random_", x.dtype, ORDERED)
    high = _largest_count(x.dtype) + 1 if high is None else high
    if low >= high:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    first, last, (lowest, largest) = low, high - 1, limits(x.dtype)
    if first < lowest or last > largest:
        raise RuntimeError(f"random_: {'from' if first < lowest else 'to - 1'} is out of bounds for {x.dtype}")
    if x.dtype in FLOATS:
        # Between two numbers that the type holds, rounding cannot leave the range.
        first, last = int(_rounded_up(first, x.dtype)), -int(_rounded_up(-last, x.dtype))
    if first > last:
        raise RuntimeError(f"random_: {x.dtype} has no whole number in [{low}, {high})")
    return _INTEGER.fill(x, uint64, first % 2**64, last - first, generator=generator)


native("random_.to")(lambda x, high, generator: random(x, 0, high, generator))
native("random_")(lambda x, generator: random(x, 0, None, generator))


def _randperm_into(n: int, *, generator: Any, out: torch.Tensor) -> torch.Tensor:
    most = _largest_count(our_dtype(out.dtype)) + 1
    if not 0 <= n <= most:
        raise RuntimeError(f"randperm: n must be from 0 to {most} for {out.dtype}, got {n}")
    keys = random(empty(n, int64, runtime=runtime()), 0, None, generator)
    return out.resize_(n).copy_(to_torch(prim.argsort(keys)))


register(torch.ops.aten.randperm.generator_out, _randperm_into)


@prim.elementwise
def _tickets(weight: Value, largest: Value, total: Value) -> Value:
    return prim.ceil(weight / largest * (2.0**62 / total)).astype(int64)  # type: ignore[return-value]


def _with_replacement(weights: Tensor, largest: Tensor, count: int, generator: Any) -> Tensor:
    """Each weight gets its share of 2^62 tickets. Their running sum is exact; one of floats need not even rise."""
    parts = [weights[:, run] for run in blocks(weights.shape[1], 1, MOST_AT_ONCE)]
    total = functools.reduce(prim.add, (prim.sum(part / largest, -1, keepdims=True) for part in parts))
    issued = functools.reduce(prim.add, (prim.sum(_tickets(part, largest, total), -1, keepdims=True) for part in parts))
    tickets = empty((len(weights), count), int64, runtime=weights.runtime)
    _INTEGER.fill(tickets, uint64, 0, issued - 1, generator=generator)
    drawn = zeros(tickets.shape, int64, runtime=weights.runtime)
    for part in parts:
        ends = prim.cumsum(_tickets(part, largest, total), -1)
        drawn += search_rows(ends, tickets, right=True)
        tickets -= ends[:, -1:]
    return drawn


# The largest of these is a draw, the next is one from the rest, and so on. A weight of zero comes after all others.
_PRIORITY = Sampler(
    "multinomial", centred_uniform, lambda u, weight, largest: log(weight) - log(largest) - log(standard_exponential(u))
)


def _without_replacement(weights: Tensor, largest: Tensor, count: int, generator: Any) -> Tensor:
    priorities = empty(weights.shape, largest.dtype, runtime=weights.runtime)
    return prim.topk(_PRIORITY.fill(priorities, largest.dtype, weights, largest, generator=generator), count).indices


@native("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    check_category("multinomial", weights.dtype, FLOAT)
    if weights.ndim not in (1, 2) or not weights.shape[-1]:
        raise RuntimeError(f"multinomial: needs a vector or a matrix with some categories, got shape {weights.shape}")
    if count <= 0 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(f"multinomial: cannot sample {count} of {weights.shape[-1]} categories")
    rows = weights if weights.ndim == 2 else weights[None]
    largest = prim.max(rows, -1, keepdims=True).astype(compute_type(rows.dtype))
    if not prim.all((prim.min(rows, -1, keepdims=True) >= 0) & (largest > 0) & (largest < math.inf)):
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or a row of zeros")
    draw = _with_replacement if replacement else _without_replacement
    drawn = empty((len(rows), count), int64, runtime=rows.runtime)
    for some in blocks(len(rows), rows.shape[1], MOST_AT_ONCE):
        drawn[some] = draw(rows[some], largest[some], count, generator)
    return drawn if weights.ndim == 2 else drawn[0]


_apply_mask = fused("dropout", lambda x, kept, scale: x * kept * scale, (2, 3))


@native("native_dropout", like(0))
def dropout(x: Tensor, p: float, train: bool | None) -> Any:
    p = 0.0 if train is False else p
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    kept = _BERNOULLI.fill(empty_like(x, bool_), float32, 1 - p, p, generator=None)
    return _apply_mask(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


pointwise("native_dropout_backward", image(0))(_apply_mask)
