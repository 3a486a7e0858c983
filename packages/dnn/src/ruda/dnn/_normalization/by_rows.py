"""Norms in one kernel, which takes a row at a time and reads it from memory once."""

from collections.abc import Callable
from dataclasses import dataclass

from ruda.dnn._normalization.problem import Backward, Forward, NormProblem
from ruda.dnn._normalization.statistics import about_mean, about_zero, mean_error, reciprocal_spread, within_range
from ruda.dnn._normalization.sums import emit_sums
from ruda.kernels.dsl import Value, constant, device, where
from ruda.kernels.dsl.arguments import scalar
from ruda.kernels.plan import Builder, Scalar
from ruda.kernels.skeletons import State
from ruda.kernels.skeletons.rows import Elements, Row, can_tally, emit_rows


def weighted(value: Value, at: Elements) -> Value:
    return value if at.weight is None else value * at.weight


def biased(value: Value, at: Elements) -> Value:
    return value if at.bias is None else value + at.bias


@dataclass(frozen=True)
class _Centre:
    """`(x - mean) * rstd * weight + bias`, and the statistics."""

    eps: Value

    def __call__(self, row: Row) -> None:
        gain, rough, residue, variance = within_range(row, self.eps, about_mean)
        rstd, unit = reciprocal_spread(variance, self.eps, gain), 1 / gain
        row.write(out_mean=(rough + residue) * unit, out_rstd=rstd * gain, out_variance=variance * unit * unit)
        row.rewrite(lambda at: {"out": biased(weighted((at.x * gain - rough - residue) * rstd, at), at)})


@dataclass(frozen=True)
class _Scale:
    """RMS norm: `x * rstd * weight`, and `rstd`."""

    eps: Value

    def __call__(self, row: Row) -> None:
        gain, _, _, variance = within_range(row, self.eps, about_zero)
        rstd = reciprocal_spread(variance, self.eps, gain)
        row.write(out_rstd=rstd * gain)
        row.rewrite(lambda at: {"out": weighted(at.x * gain * rstd, at)})


def emit_forward(plan: Builder, norm: NormProblem, operands: Forward, eps: Scalar) -> None:
    program = _Centre(scalar(eps)) if norm.is_centred else _Scale(scalar(eps))
    emit_rows(plan, program, operands._asdict(), norm.reduced, folds=1 + norm.is_centred)


@device
def _mean_error_of(row: Row, standard: Callable[[Elements], Value]) -> Value:
    """The `mean_error` of a row. It takes a pass, so it is 0 unless the mean is several times the spread."""
    mean, rstd = row.own.mean, row.own.rstd
    error, matters = constant(0, row.problem.dtype, row.abreast), abs(mean) * rstd > 4
    if row.anywhere(matters):
        error = where(matters, mean_error(row.seldom.sum(standard) / row.length, mean, rstd), 0)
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


def emit_backward(plan: Builder, norm: NormProblem, operands: Backward) -> None:
    """The gradients of the weight and the bias take a pass of their own, unless the rows' kernel can add them up."""
    program, named = _Gradients(is_cell=norm.spans_batch), operands._asdict()
    if norm.spans_batch:
        emit_rows(plan, program, named, norm.reduced)
        return
    if operands.out_x and can_tally(plan.runtime, named, norm.reduced):
        emit_rows(plan, program, named, norm.reduced, tallies=("out_weight", "out_bias"))
        return
    error = norm.scratch(plan, norm.kept) if norm.is_centred and operands.out_weight else None
    if operands.out_x or error:
        named.update(out_weight=None, out_bias=None, out_error=error)
        emit_rows(plan, program, named, norm.reduced, folds=1)
    inputs = [each for each in (operands.x, operands.grad, operands.rstd, operands.mean, error) if each is not None]
    emit_sums(plan, _parameter_terms, inputs, [operands.out_weight, operands.out_bias], norm.other_than(norm.weighted))
