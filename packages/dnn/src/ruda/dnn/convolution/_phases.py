"""A transposed correlation as ordinary ones.

Outputs that lie a stride apart form a *phase*. They are all reached by the same taps, from neighbouring inputs, so
each phase is a dense correlation with some of the flipped filter, and no work is done on zeros.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType
from ruda.core.metadata import narrow
from ruda.dnn.convolution._problems import Correlation
from ruda.kernels.dsl import Value, constant
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.gemm import Slide
from ruda.kernels.skeletons.map import emit_map


class _Phase(NamedTuple):
    outputs: range
    taps: range
    slide: Slide


def _along(slide: Slide, kernel: int, outputs: int) -> list[_Phase]:
    """The phases along one axis that some tap reaches."""
    stride, before, dilation = slide
    period, found = stride // math.gcd(stride, dilation), []
    for first in range(min(kernel, period)):
        taps, start = range(first, kernel, period)[::-1], (first * dilation - before) % stride
        if start < outputs:
            dense = Slide(1, (taps[0] * dilation - before - start) // stride, dilation * period // stride)
            found.append(_Phase(range(start, outputs, stride), taps, dense))
    return found


def _axes(problem: Correlation) -> list[list[_Phase]]:
    return list(map(_along, problem.slides, problem.kernel, problem.out.shape[2:]))


def count_phases(problem: Correlation) -> int:
    return math.prod(map(len, _axes(problem))) if problem.transposed else 1


def _phase_of(problem: Correlation, along: Sequence[_Phase]) -> Correlation:
    rank, outputs = len(along), [phase.outputs for phase in along]
    return problem.with_outputs(lambda image: narrow(image, range(2, 2 + rank), outputs))._replace(
        filters=narrow(problem.filters, range(3, 3 + rank), [phase.taps for phase in along]),
        slides=tuple(phase.slide for phase in along),
        transposed=False,
    )


def phases(problem: Correlation) -> list[Correlation]:
    if not problem.transposed:
        return [problem]
    return [_phase_of(problem, each) for each in itertools.product(*_axes(problem))]


@dataclass(frozen=True)
class _OfZero:
    """An epilogue's formula where the sum is 0. It is a struct, since the formula may hold run-time arguments."""

    formula: Callable[..., Value]
    dtype: DType

    def __call__(self, *operands: Value) -> Value:
        return self.formula(constant(0, self.dtype), *operands)


def emit_without_products(plan: Builder, problem: Correlation) -> None:
    """Write what the result is where every sum is empty."""
    emit_map(plan, _OfZero(problem.formula, problem.dtype), problem.out, problem.operands)


def emit_by_phase(plan: Builder, problem: Correlation, emit: Callable[[Correlation], None]) -> None:
    """Call `emit` for each phase, none of which is transposed, and write the outputs that no tap reaches."""
    found = phases(problem)
    if sum(each.out.size for each in found) < problem.out.size:
        emit_without_products(plan, problem)
    for each in found:
        emit(each)
