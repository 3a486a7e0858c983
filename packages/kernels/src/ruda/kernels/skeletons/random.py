"""The random skeleton: counter-based numbers from Philox4x32-10, by Salmon, Moraes, Dror and Shaw."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ruda.core.dtypes import DType, bfloat16, bool_, compute_type, float16, float32, float64, int32, uint32, uint64
from ruda.core.metadata import expand
from ruda.kernels.dsl import (
    Pointer,
    Value,
    bitcast,
    constant,
    global_id,
    kernel,
    log,
    minimum,
    reduce_lanes,
    shuffle,
    sqrt,
    unrolled,
    vector,
    where,
)
from ruda.kernels.dsl.arguments import pointer, scalar, size
from ruda.kernels.dsl.intrinsics import polynomial
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import axes

__all__ = [
    "Attempt",
    "Distribution",
    "Words",
    "centred_uniform",
    "emit_random",
    "emit_rejection",
    "philox",
    "raw_words",
    "standard_normal",
    "unit_uniform",
]

Words: TypeAlias = Sequence[Value]
# Makes the elements of one counter from its four words: two of float64, or four of a narrower type.
Distribution: TypeAlias = Callable[[Words, DType], list[Value]]
# One try of a rejection method: of two counters' words and then the parameters, a value and whether it is accepted.
Attempt: TypeAlias = Callable[..., tuple[Value, Value]]

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
# Uniform numbers are multiples of 2 ** -bits, so that none rounds up to 1.
_BITS = {bfloat16: 8, float16: 11, float32: 24, float64: 53}
_CPU_LEAST_ELEMENTS = 2**12
# A good method accepts most tries, so only parameters that are out of range come this far.
_MOST_TRIES = 128


def philox(counter: Words, key: Words) -> Words:
    """Four random words for four words of counter and two of key, all uint32."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(_ROUNDS):
        first, second = a.astype(uint64) * _MULTIPLIERS[0], c.astype(uint64) * _MULTIPLIERS[1]
        a, b, c, d = _high(second) ^ b ^ k0, second.astype(uint32), _high(first) ^ d ^ k1, first.astype(uint32)
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return a, b, c, d


def _high(wide: Value) -> Value:
    return (wide >> 32).astype(uint32)


def raw_words(words: Words, dtype: DType) -> list[Value]:
    """The generator's uint32 words as they are."""
    return list(words)


def centred_uniform(words: Words, dtype: DType) -> list[Value]:
    """Uniform within 0.5 of zero, and never zero itself.

    Modulo 1 it is uniform from 0 to 1, but it keeps its digits near both of those ends, from which come the tails of a
    distribution and its rare events. A float32 takes its last bits from those that its neighbour has the least use for.
    """
    if dtype == float64:
        pairs = [(high, (low.astype(dtype) + 0.5) * 2.0**-32) for high, low in (words[:2], words[2:])]
    else:
        spare = [(word & 0xFFFF).astype(int32).astype(dtype) for word in (*words[1:], words[0])]
        pairs = [(word, (low + 0.5) * 2.0**-16) for word, low in zip(words, spare, strict=True)]
    return [(bitcast(word, int32).astype(dtype) + fraction) * 2.0**-32 for word, fraction in pairs]


def unit_uniform(words: Words, dtype: DType) -> list[Value]:
    """Uniform in [0, 1)."""
    bits = _BITS[dtype]
    if dtype != float64:
        return [(word >> 32 - bits).astype(int32).astype(float32) * 2.0**-bits for word in words]
    return [
        (high >> 5).astype(int32).astype(float64) * 2.0**-27 + (low >> 6).astype(int32).astype(float64) * 2.0**-53
        for high, low in (words[:2], words[2:])
    ]


def _on_the_circle(turns: Value) -> tuple[Value, Value]:
    """The cosine and sine of an angle below one turn, by Taylor's series within an eighth of a turn."""
    quarter = (4 * turns + 0.5).astype(int32)
    angle = (turns - 0.25 * quarter.astype(turns.dtype)) * math.tau
    terms = reversed(range(9 if turns.dtype == float64 else 5))
    series = [[(-1) ** k / math.factorial(2 * k + odd) for odd in (0, 1)] for k in terms]
    c, s = (polynomial(angle * angle, coefficients) for coefficients in zip(*series, strict=True))
    c, s = where(quarter & 1, -s * angle, c), where(quarter & 1, c, s * angle)
    return where(quarter & 2, -c, c), where(quarter & 2, -s, s)


def standard_normal(words: Words, dtype: DType) -> list[Value]:
    """Box and Muller's transform."""
    uniform, normal = unit_uniform(words, compute_type(dtype)), []
    for first in range(0, len(uniform), 2):
        beyond, turns = 1 - uniform[first], uniform[first + 1]
        if dtype != float64:
            # The farthest tail has too few multiples of 2 ** -24, so the pair's 16 spare bits fall between them.
            spare = ((words[first] & 0xFF) << 8 | words[first + 1] & 0xFF).astype(int32).astype(float32)
            beyond = where(beyond <= 2.0**-20, beyond - spare * 2.0**-40, beyond)
        radius = sqrt(-2 * log(beyond))
        normal += [radius * part for part in _on_the_circle(turns)]
    return normal


def _interleaved(vectors: list[Value]) -> list[Value]:
    """The first lane of each vector, then the second of each, and so on."""
    lanes, half = vectors[0].lanes, len(vectors) // 2
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for _ in range(half):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [shuffle(a, b, zipped[start : start + lanes]) for a, b in pairs for start in (0, lanes)]
    return vectors


def _seed_argument(seed: Ref | Scalar) -> Pointer | Value:
    return pointer(seed) if isinstance(seed, Ref) else scalar(seed.map(int, uint64))


def _key(seed: Pointer | Value) -> Words:
    number = seed[0] if isinstance(seed, Pointer) else seed
    return number.astype(uint32), _high(number)


@dataclass(frozen=True)
class _Start:
    """Each counter gives a few elements, and the first `skipped` ones of the first `counter` are not wanted."""

    seed: Pointer | Value
    counter: Value
    skipped: Value


@kernel
def draw(out: Pointer, count: Value, begin: _Start, share: Value, distribution: Distribution, lanes: int) -> None:
    key, counter, skipped = _key(begin.seed), begin.counter, begin.skipped
    each = 2 if out.dtype == float64 else 4
    for block in range(global_id() * share, (global_id() + 1) * share, lanes):
        first = block * each - skipped
        if first >= count:
            break
        start = counter + constant(block, uint64)
        low = start.astype(uint32) + axes.lane_numbers(lanes).astype(uint32)
        high = _high(start) + (low < start.astype(uint32)).astype(uint32)
        zero = constant(0, uint32, lanes)
        values = distribution(philox((low, high, zero, zero), key), out.dtype)
        vectors = _interleaved(values) if lanes > 1 else [vector(values)]
        width = vectors[0].lanes
        if first >= 0 and first + each * lanes <= count and (lanes > 1 or skipped == 0):
            for i, values_at in enumerate(vectors):
                out.store(first + i * width, values_at, aligned=lanes == 1)
        else:
            for i in unrolled(each * lanes):
                if first + i >= 0 and first + i < count:
                    out[first + i] = vectors[i // width][i % width]


def emit_random(plan: Builder, distribution: Distribution, out: Ref, seed: Ref | Scalar, offset: Scalar) -> None:
    """Fill a whole contiguous array with the elements from `offset` on of the stream that `seed` names.

    Both are integers from 0 to `2**64 - 1`. The seed may be a uint64 on the device.
    """
    assert axes.alignment(out) == 0
    runtime, each = plan.runtime, 2 if out.dtype == float64 else 4
    counters = out.size // each + 2 if out.size else 0
    lanes, share, group = 1, 1, axes.gpu_group(runtime)
    if runtime.schedule == "cpu":
        lanes, group = axes.cpu_lanes(runtime, out.dtype), 1
        share = axes.round_up(axes.cpu_share(runtime, counters, _CPU_LEAST_ELEMENTS), lanes)
    counter, skipped = offset.map(lambda n: n // each, uint64), offset.map(lambda n: n % each, int32)
    begin = _Start(_seed_argument(seed), scalar(counter), scalar(skipped))
    arguments = dict(count=size(out.size), begin=begin, share=size(share), distribution=distribution, lanes=lanes)
    plan.launch(draw, axes.ceil_div(counters, share * group), group, 100.0 * out.size, out=pointer(out), **arguments)


@dataclass(frozen=True)
class _Parameter:
    data: Pointer | Value
    axes: axes.Axes

    def at(self, i: Value) -> Value:
        if not isinstance(self.data, Pointer):
            return constant(self.data, self.data.dtype, i.lanes)
        return vector([self.data[self.axes.offset(i[lane])] for lane in range(i.lanes)])


@dataclass(frozen=True)
class _Method:
    attempt: Attempt
    dtype: DType
    parameters: tuple[_Parameter, ...]
    lanes: int


@kernel
def draw_by_rejection(out: Pointer, count: Value, seed: Pointer | Value, share: Value, method: _Method) -> None:
    """A counter is the element's position, the number of its try, and 1 or 2."""
    key, lanes = _key(seed), method.lanes
    for first in range(global_id() * share, minimum((global_id() + 1) * share, count), lanes):
        i = minimum(first + axes.lane_numbers(lanes), count - 1)
        given, position = [each.at(i).astype(method.dtype) for each in method.parameters], i.astype(uint64)
        tries, value, is_accepted = constant(0, uint32), constant(0, out.dtype, lanes), constant(False, bool_, lanes)
        while not reduce_lanes(is_accepted, operator.and_) and tries < _MOST_TRIES:
            common = position.astype(uint32), _high(position), constant(tries, uint32, lanes)
            words = [philox((*common, constant(last, uint32, lanes)), key) for last in (1, 2)]
            found, is_good = method.attempt(*words, *given)
            tries, value = tries + 1, where(is_accepted, value, found.astype(out.dtype))
            is_accepted |= is_good
        for lane in unrolled(lanes):
            out[i[lane]] = value[lane]


def emit_rejection(
    plan: Builder,
    attempt: Attempt,
    out: Ref,
    seed: Ref | Scalar,
    parameters: Sequence[Ref | Scalar],
    dtype: DType,
    *,
    branches: bool = True,
) -> None:
    """Fill a contiguous array with each element's first accepted try. The parameters broadcast, and become `dtype`.

    Unless `attempt` `branches`, a CPU gives it vectors.
    """

    def argument(x: Ref | Scalar) -> _Parameter:
        if isinstance(x, Scalar):
            return _Parameter(scalar(x.to(dtype, plan.name)), axes.Axes.of((), ()))
        return _Parameter(pointer(x), axes.Axes.coarse(out.shape, expand(x, out.shape, plan.name).strides))

    lanes, share, group = 1, 1, axes.gpu_group(plan.runtime, 64)
    if plan.runtime.schedule == "cpu":
        lanes, group = 1 if branches else axes.cpu_lanes(plan.runtime, dtype), 1
        share = axes.round_up(axes.cpu_share(plan.runtime, out.size, _CPU_LEAST_ELEMENTS // 16), lanes)
    method = _Method(attempt, dtype, tuple(map(argument, parameters)), lanes)
    arguments = dict(
        out=pointer(out), count=size(out.size), seed=_seed_argument(seed), share=size(share), method=method
    )
    plan.launch(draw_by_rejection, axes.ceil_div(out.size, share * group), group, 2000.0 * out.size, **arguments)
