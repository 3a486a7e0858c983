"""Samplers that fill a tensor from a stream, and formulas of random numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ruda.core import ShapeError
from ruda.core.dtypes import DType, int64, uint32, uint64
from ruda.core.metadata import dense, expand, is_dense, subscript
from ruda.kernels import Tensor, operator
from ruda.kernels.dsl import Value, bitcast, log, log1p, where
from ruda.kernels.elementwise import Described, Signature, emit_elementwise
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons.random import Attempt, Distribution, emit_random, emit_rejection

# Noise may be wider than the result, so no more elements than this get theirs at once.
MOST_AT_ONCE = 2**21
_WORDS = 3
_LOW_WORD = 2**32 - 1


@dataclass(frozen=True, eq=False)
class Sampler:
    """`formula` takes a draw from `noise`, and then the parameters. `raw_words` gives it three draws."""

    name: str
    noise: Distribution
    formula: Callable[..., Any]

    def draw(self, x: Tensor, dtype: DType, *parameters: Any, seed: int | Tensor) -> Tensor:
        """Compute in `dtype`, and round once into `x`. Parameters are numbers, or tensors that broadcast to it."""
        return _fill.named(self.name)(x, self, dtype, parameters, seed)


@operator
def _fill(
    plan: Builder, out: Out, sampler: Sampler, dtype: DType, parameters: Sequence[Ref | Scalar], seed: Ref | Scalar
) -> Ref:
    rule, offset = _Rule(sampler, dtype, out.dtype), 0
    given = [expand(x, out.shape) if isinstance(x, Ref) else x for x in parameters]
    for key in _blocks(out.shape):
        block, operands = subscript(out, key), [subscript(x, key) if isinstance(x, Ref) else x for x in given]
        noise = plan.empty(dense((_WORDS, *block.shape), uint32) if dtype == uint64 else dense(block.shape, dtype))
        emit_random(plan, sampler.noise, noise, seed, Scalar.of(offset, uint64))
        draws = [subscript(noise, word) for word in range(_WORDS)] if dtype == uint64 else [noise]
        emit_elementwise(plan, rule, [*draws, *operands], [block])
        offset += noise.size
    return out


@dataclass(frozen=True)
class _Rule:
    sampler: Sampler
    computed: DType
    stored: DType

    @property
    def name(self) -> str:
        return self.sampler.name

    def signature(self, operands: Described) -> Signature:
        return Signature(self.sampler.formula, (self.computed,) * len(operands), (self.stored,))


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Subscripts that cut an array into parts of up to `MOST_AT_ONCE` elements, in row-major order."""
    if math.prod(shape) <= MOST_AT_ONCE:
        yield ()
    elif rows := MOST_AT_ONCE // math.prod(shape[1:]):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _blocks(shape[1:]))


@dataclass(frozen=True, eq=False)
class RejectionSampler:
    """Each element repeats `attempt` with new words until that accepts. One that `branches` is never given vectors."""

    name: str
    attempt: Attempt
    branches: bool = True

    def draw(self, x: Tensor, dtype: DType, *parameters: Any, seed: int | Tensor) -> Tensor:
        """As `Sampler.draw`, for a contiguous `x`. Parameters that are out of range give arbitrary numbers."""
        return _reject.named(self.name)(x, self, dtype, parameters, seed)


@operator
def _reject(
    plan: Builder,
    out: Out,
    sampler: RejectionSampler,
    dtype: DType,
    parameters: Sequence[Ref | Scalar],
    seed: Ref | Scalar,
) -> Ref:
    if not is_dense(out):
        raise ShapeError(f"{plan.name}: x must be contiguous, but has shape {out.shape} and strides {out.strides}")
    emit_rejection(plan, sampler.attempt, out, seed, parameters, dtype, branches=sampler.branches)
    return out


def standard_exponential(u: Value) -> Value:
    """Of a draw from `centred_uniform`."""
    return -where(u > 0, log1p(-abs(u)), log(abs(u)))


def bounded_integer(a: Value, b: Value, c: Value, first: Value, steps: Value) -> Value:
    """From `first` to `first + steps`: the whole part of a fraction of three words, times their number.

    The remainder of 64 random bits would make some up to twice as likely as others.
    """
    whole: Any = 0
    for word in (a, b, c):
        low = word * (steps & _LOW_WORD) + word + (whole & _LOW_WORD)
        whole = word * (steps >> 32) + (whole >> 32) + (low >> 32)
    return bitcast(first + whole, int64)
