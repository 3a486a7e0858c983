"""Fills a tensor with a formula of random numbers, which is what each sampler does."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core.dtypes import DType, uint32, uint64
from ruda.core.metadata import dense
from ruda.kernels import Tensor, empty, operator
from ruda.kernels._tensor import copying
from ruda.kernels.elementwise import Described, Signature, apply
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons.random import Distribution, emit_random
from ruda.torch._device import _next_seed

# Noise may be wider than the result, so no more elements than this get theirs at once.
MOST_AT_ONCE = 2**21
_WORDS = 3


@operator
def _draw(plan: Builder, out: Out, noise: Distribution, seed: Scalar, offset: Scalar) -> Ref:
    emit_random(plan, noise, out, seed, offset)
    return out


class Sampler(NamedTuple):
    """`formula` takes a draw from `noise`, and then the parameters. `raw_words` gives it three draws."""

    name: str
    noise: Distribution
    formula: Callable[..., Any]

    def fill(self, x: Tensor, dtype: DType, *parameters: Any, generator: Any) -> Tensor:
        """Compute in `dtype`, and round once into `x`. Parameters are numbers, or tensors that broadcast to it."""
        copying.check_writable(x, self.name)
        rule, seed, offset = _Rule(self, dtype, x.dtype), _next_seed(generator), 0
        given = [copying.apart_from(x, each).expand(x.shape) if type(each) is Tensor else each for each in parameters]
        for key in _blocks(x.shape):
            block, *operands = (each[key] if key and type(each) is Tensor else each for each in (x, *given))
            layout = dense((_WORDS, *block.shape), uint32) if dtype == uint64 else dense(block.shape, dtype)
            noise = _draw(empty(layout.shape, layout.dtype, runtime=x.runtime), self.noise, seed, offset)
            apply(rule, (*(noise if dtype == uint64 else [noise]), *operands), block)
            offset += layout.size
        return x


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
