"""Norms in one kernel, which takes a row at a time and reads it from memory once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ruda.core._dtypes import float16
from ruda.dnn._floats import is_finite
from ruda.dnn._normalization.job import Job, layouts
from ruda.dnn._script import Part
from ruda.kernels._skeletons.fold import State
from ruda.kernels._skeletons.rows import Elements, Row, can_tally
from ruda.kernels.dsl import Value, constant, device, maximum, sqrt, where


def weighted(value: Value, at: Elements) -> Value:
    return value if at.weight is None else value * at.weight


def biased(value: Value, at: Elements) -> Value:
    return value if at.bias is None else value + at.bias


def reciprocal_spread(variance: Value, eps: Value, gain: Value) -> Value:
    """`1 / sqrt(variance + eps)` for data that has been multiplied by `gain`, which `eps` has not."""
    return 1 / where(variance == 0, sqrt(eps) * gain, sqrt(variance + eps * gain * gain))


def mean_error(offset: Value, mean: Value, rstd: Value) -> Value:
    """What rounding took from a saved `mean`, given the average `offset` of `(x - mean) * rstd`, and in its units."""
    return where(abs(offset) <= 2 * float(np.finfo(mean.dtype).eps) * abs(mean) * rstd, offset, 0)


@device
def _within_range(row: Row, eps: Value, measure: Callable[[Value], State]) -> tuple[Value, State]:
    """`measure(gain)` gives the mean, in two parts, and the variance of `x * gain`.

    The gain is 1, unless the squares overflow or underflow. Then a power of two is tried, which mends that.
    """
    gain = constant(1, eps.dtype, row.abreast)
    if row.problem.operands[0].data.dtype == float16:
        return gain, measure(gain)
    # For float32, 2^88 and 2^-96.
    widest = np.finfo(eps.dtype).maxexp
    step, least = 2.0 ** (widest * 11 // 16), 2.0 ** -(widest * 3 // 4)
    found: State = gain, gain, gain
    for attempt in range(2):
        found = measure(gain)
        is_huge, is_tiny = ~is_finite(found[2]), (found[2] + eps < least) & (abs(found[0]) < 1)
        if not row.anywhere((is_huge | is_tiny) & (attempt == 0)):
            break
        gain = where(is_huge, 1 / step, where(is_tiny, step, gain))
    return gain, found


@dataclass(frozen=True)
class _Centre:
    eps: Value

    def __call__(self, row: Row) -> None:
        def measure(gain: Value) -> State:
            rough = row.sum(lambda at: at.x * gain) / row.length
            # The second pass also finds the first one's rounding error, which beside a large mean is not small.
            left, squares = row.sums(2, lambda at: (at.x * gain - rough, (at.x * gain - rough) ** 2))
            residue = left / row.length
            return rough, residue, maximum(squares / row.length - residue * residue, 0)

        gain, (rough, residue, variance) = _within_range(row, self.eps, measure)
        rstd = reciprocal_spread(variance, self.eps, gain)
        unit = 1 / gain
        row.write(out_mean=(rough + residue) * unit, out_rstd=rstd * gain, out_variance=variance * unit * unit)
        row.rewrite(lambda at: {"out": biased(weighted((at.x * gain - rough - residue) * rstd, at), at)})


@dataclass(frozen=True)
class _Scale:
    eps: Value

    def __call__(self, row: Row) -> None:
        def measure(gain: Value) -> State:
            return 0 * gain, 0 * gain, row.sum(lambda at: (at.x * gain) ** 2) / row.length

        gain, (_, _, variance) = _within_range(row, self.eps, measure)
        rstd = reciprocal_spread(variance, self.eps, gain)
        row.write(out_rstd=rstd * gain)
        row.rewrite(lambda at: {"out": weighted(at.x * gain * rstd, at)})


def forward(job: Job, eps: float, statistics: dict[str, Part | None]) -> None:
    norm, parts = job.norm, {**job.pick("x", "weight", "bias", "out"), **statistics}
    job.rows((_Centre if norm.is_centred else _Scale)(job.number(eps)), parts, norm.reduced, folds=1 + norm.is_centred)


@device
def _mean_error_of(row: Row, standard: Callable[[Elements], Value]) -> Value:
    """It takes a pass, and matters only for a mean that is several times the spread."""
    mean, rstd = row.own.mean, row.own.rstd
    error, matters = constant(0, row.problem.dtype, row.abreast), abs(mean) * rstd > 4
    if row.anywhere(matters):
        error = where(matters, mean_error(row.sum(standard) / row.length, mean, rstd), 0)
    return error


@dataclass(frozen=True)
class _Gradients:
    """If a row `is_cell`, the gradients of its weight and its bias are the sums that the gradient of x needs."""

    is_cell: bool

    def __call__(self, row: Row) -> None:
        mean, rstd = row.own.mean, row.own.rstd

        def rough(at: Elements) -> Value:
            found: Value = (at.x if mean is None else at.x - mean) * rstd
            return found

        def grad(at: Elements) -> Value:
            return at.grad if self.is_cell else weighted(at.grad, at)

        def standard(at: Elements) -> Value:
            return rough(at) if mean is None else rough(at) - error

        total, projection = row.sums(2, lambda at: (grad(at), grad(at) * rough(at)))
        if mean is not None:
            error = _mean_error_of(row, rough)
            projection = where(error == 0, projection, projection - error * total)
            row.write(out_error=error)
        shift, slope = 0 if mean is None else total / row.length, projection / row.length
        scale = weighted(rstd, row.own) if self.is_cell else rstd
        if mean is not None:
            # One element is its own mean. A fused product would leave its rounding error as the gradient.
            scale = where(row.length == 1, 0, scale)

        def gradients(at: Elements) -> dict[str, Value]:
            of_x = {"out_x": (grad(at) - shift - standard(at) * slope) * scale}
            return of_x if self.is_cell else {**of_x, "out_weight": at.grad * standard(at), "out_bias": at.grad}

        if self.is_cell:
            row.write(out_weight=projection, out_bias=total)
        if row.has("out_x"):
            row.rewrite(gradients)


def _parameter_terms(x: Value, grad: Value, rstd: Value, mean: Value | int = 0, error: Value | int = 0) -> State:
    return grad * ((x - mean) * rstd - error), grad


def backward(job: Job) -> None:
    norm, parameters = job.norm, job.pick("out_weight", "out_bias")
    parts, program = job.pick("x", "grad", "weight", "mean", "rstd", "out_x"), _Gradients(norm.spans_batch)
    if norm.spans_batch:
        return job.rows(program, parts | parameters, norm.reduced)
    if job.has("out_x") and can_tally(job.runtime, layouts(parts | parameters), norm.reduced):
        return job.rows(program, parts | parameters, norm.reduced, *parameters)
    error = job.scratch(norm.kept) if norm.is_centred and job.has("out_weight") else None
    if job.has("out_x") or error:
        job.rows(program, parts | {"out_error": error}, norm.reduced, folds=1)
    inputs = [part for part in (*job.pick("x", "grad", "rstd", "mean").values(), error) if part is not None]
    return job.sums(_parameter_terms, list(parameters.values()), norm.other_than(norm.weighted), *inputs)
