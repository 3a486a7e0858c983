"""Norms of channels in three steps: a sum over each cell, a few coefficients for each cell, and a map.

This reads `x` twice, but in the order of memory and on every core, whatever the layout and however few the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruda.core.metadata import is_dense, narrow
from ruda.dnn._normalization.by_rows import biased, weighted
from ruda.dnn._normalization.cpu import SMALL_PLANES
from ruda.dnn._normalization.problem import Backward, Forward, NormProblem
from ruda.dnn._normalization.running import affine
from ruda.dnn._normalization.statistics import about_mean, gain_for, mean_error, reciprocal_spread
from ruda.dnn._normalization.sums import emit_broadcast_fold, emit_sums
from ruda.kernels import operator
from ruda.kernels.dsl import Value, device, sqrt, where
from ruda.kernels.dsl.arguments import fixed, scalar
from ruda.kernels.plan import Builder, Out, Ref, Scalar
from ruda.kernels.skeletons import Elements, Row, emit_rows
from ruda.kernels.skeletons.fold import Moments, State
from ruda.kernels.skeletons.map import emit_map, unchanged
from ruda.kernels.skeletons.scaling import reciprocal_of, unit_of

# The axis of a group's members, along which the cells of a row lie.
_MEMBERS = (2,)


def _cells(plan: Builder, norm: NormProblem, *names: str) -> dict[str, Ref]:
    """For each name, scratch with an element for each cell."""
    return {name: norm.scratch(plan, norm.other_than(norm.within_cells)) for name in names}


@dataclass(frozen=True)
class _Elementwise:
    formula: Callable[..., Value]
    inputs: int

    def __call__(self, row: Row) -> None:
        row.rewrite(lambda at: {"out": self.formula(*(getattr(at, f"input_{i}") for i in range(self.inputs)))})


def _emit_apply(
    plan: Builder, norm: NormProblem, formula: Callable[..., Value], out: Ref, inputs: Sequence[Ref]
) -> None:
    """A map over the data. On a CPU, small planes go one at a time, with their coefficients in registers."""
    planes = range(3, out.ndim)
    if plan.runtime.schedule == "cpu" and is_dense(out) and norm.count(planes) in SMALL_PLANES:
        named = {f"input_{i}": x for i, x in enumerate(inputs)}
        emit_rows(plan, _Elementwise(formula, len(inputs)), {"out": out, **named}, planes, folds=0)
    else:
        emit_map(plan, formula, out, inputs)


@dataclass(frozen=True)
class _Spread:
    """The standard deviation of a cell, from its `Moments`. Only where those are out of range is `x` read again."""

    eps: Value

    @device
    def __call__(self, row: Row) -> None:
        first, distance, variance = row.own.first, row.own.distance, row.own.squares / row.length
        spread, gain = sqrt(variance), gain_for(first, variance, self.eps)
        if row.anywhere(gain != 1):
            found = about_mean(row, gain)
            spread = where(gain == 1, spread, sqrt(found.variance) / gain)
            distance = where(gain == 1, distance, (found.rough - first * gain + found.residue) / gain)
        row.write(out_spread=spread, out_distance=distance)


@dataclass(frozen=True)
class _FromMoments:
    """A row's statistics and each cell's coefficients. A cell's mean is `first + distance`, kept apart to the end."""

    eps: Value

    def __call__(self, row: Row) -> None:
        origin = row.own.first

        def offset(at: Elements) -> Value:
            found: Value = at.first - origin + at.distance
            return found

        # In this unit no square overflows, and none that matters underflows.
        unit = unit_of(row.largest(lambda at: abs(offset(at)) + at.spread), sqrt(self.eps))
        gain = reciprocal_of(unit)
        middle = row.sum(lambda at: offset(at) * gain) / row.length
        variance = row.sum(lambda at: (at.spread * gain) ** 2 + (offset(at) * gain - middle) ** 2) / row.length
        mean, rstd = origin + middle * unit, reciprocal_spread(variance, self.eps, gain) * gain
        residue = origin - mean + middle * unit
        row.write(out_mean=mean, out_rstd=rstd, out_variance=variance * unit * unit)

        def coefficients(at: Elements) -> dict[str, Value]:
            scale = weighted(rstd, at)
            return {"out_centre": mean, "out_scale": scale, "out_shift": biased(-residue * scale, at)}

        row.rewrite(coefficients)


@operator
def _coefficients(
    plan: Builder,
    x: Ref,
    weight: Ref | None,
    bias: Ref | None,
    out_mean: Out | None,
    out_rstd: Out | None,
    out_variance: Out | None,
    eps: Scalar,
    norm: NormProblem,
) -> list[Ref]:
    """Write the statistics, and give each cell's centre, scale and shift."""
    within = norm.within_cells
    first, moments = narrow(x, within, [range(1)] * len(within)), _cells(plan, norm, "squares", "distance")
    reducer = Moments((norm.dtype,) * 3, (0, 0, 0), norm.dtype)
    emit_broadcast_fold(plan, reducer, [x, first], list(moments.values()), within)

    cells = _cells(plan, norm, "spread", "distance")
    outputs = {f"out_{name}": each for name, each in cells.items()}
    emit_rows(plan, _Spread(scalar(eps)), {"x": x, "first": first, **moments, **outputs}, within)

    coefficients = _cells(plan, norm, "out_centre", "out_scale", "out_shift")
    small = {"weight": weight, "bias": bias, "out_mean": out_mean, "out_rstd": out_rstd, "out_variance": out_variance}
    emit_rows(plan, _FromMoments(scalar(eps)), {**cells, "first": first, **small, **coefficients}, _MEMBERS)
    return list(coefficients.values())


def emit_forward(plan: Builder, norm: NormProblem, operands: Forward, eps: Scalar) -> None:
    """A graph can fuse the map with the activation that follows."""
    given = {name: x for name, x in operands._asdict().items() if name != "out"}
    coefficients = _coefficients.emit_apart(plan, **given, eps=eps, norm=norm)
    _emit_apply(plan, norm, affine, operands.out, [operands.x, *coefficients])


def _cell_terms(x: Value, grad: Value, centre: Value) -> State:
    return grad * (x - centre), grad, x - centre


@dataclass(frozen=True)
class _FromSums:
    """Each cell's coefficients for the gradient of x, and its share of those of the weight and the bias.

    A row has `count` elements. Without it, the statistics were constants.
    """

    count: Value | None

    def __call__(self, row: Row) -> None:
        rstd, of_row = row.own.rstd, {}

        def moment(at: Elements) -> Value:
            found: Value = at.moment * rstd
            return found if self.count is None else where(error == 0, found, found - error * at.total)

        if self.count is not None:
            error = mean_error(row.sum(lambda at: at.offset * rstd) / self.count, row.own.mean, rstd)
            total, projection = row.sums(2, lambda at: (weighted(at.total, at), weighted(moment(at), at)))
            slope = -projection / self.count * rstd
            of_row = {"out_rstd": rstd, "out_slope": slope, "out_shift": -total / self.count * rstd - error * slope}

        def coefficients(at: Elements) -> dict[str, Value]:
            of_parameters = {} if at.total is None else {"out_weight": moment(at), "out_bias": at.total}
            return {"out_scale": weighted(rstd, at), **of_row, **of_parameters}

        row.rewrite(coefficients)


def _x_gradient(grad: Value, scale: Value, *in_training: Value) -> Value:
    if not in_training:
        return grad * scale
    # The product of `rstd` and `slope` could be out of range.
    x, centre, rstd, slope, shift = in_training
    return grad * scale + ((x - centre) * rstd * slope + shift)


def _both(a: Value, b: Value) -> State:
    return a, b


def emit_backward(plan: Builder, norm: NormProblem, operands: Backward) -> None:
    x, grad, weight, mean, rstd, out_x, out_weight, out_bias = operands
    assert mean is not None
    centre, is_training = mean, norm.is_training
    if norm.count(_MEMBERS) != 1:
        # With a mean for each channel, the groups and their members are walked as one axis.
        (centre,) = _cells(plan, norm, "centre").values()
        emit_map(plan, unchanged, centre, [mean])
    needs_sums = is_training or out_weight or out_bias
    sums = _cells(plan, norm, "moment", "total", *("offset",) * is_training) if needs_sums else {}
    emit_sums(plan, _cell_terms, [x, grad, centre], list(sums.values()), norm.within_cells)

    of_x = _cells(plan, norm, "out_scale", *("out_rstd", "out_slope", "out_shift") * is_training) if out_x else {}
    of_cells = {"out_weight": out_weight, "out_bias": out_bias}
    if not norm.spans_batch:
        # A channel has a cell in each sample, and those are added up last.
        of_cells = {**_cells(plan, norm, "out_weight")} if out_weight else {}
    program = _FromSums(fixed(norm.count(norm.reduced), norm.dtype) if is_training else None)
    emit_rows(plan, program, {**sums, **of_x, "mean": mean, "rstd": rstd, "weight": weight, **of_cells}, _MEMBERS)

    if out_x is not None:
        scale, *others = of_x.values()
        _emit_apply(plan, norm, _x_gradient, out_x, [grad, scale, *([x, centre, *others] if others else [])])
    if not norm.spans_batch:
        total = sums["total"]
        emit_sums(plan, _both, [of_cells.get("out_weight") or total, total], [out_weight, out_bias], [0])
