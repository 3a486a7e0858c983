"""Norms of channels in three steps: a sum over each cell, a few coefficients for each cell, and a map.

This reads `x` twice, but in the order of memory and on every core, whatever the layout and however few the rows.
"""

from dataclasses import dataclass

from ruda.dnn._normalization.by_rows import biased, weighted
from ruda.dnn._normalization.job import Job
from ruda.dnn._normalization.statistics import about_mean, gain_for, mean_error, reciprocal_spread
from ruda.dnn._script import Part
from ruda.kernels.dsl import Value, device, sqrt, where
from ruda.kernels.skeletons.fold import Moments, State
from ruda.kernels.skeletons.rows import Elements, Row
from ruda.prim._encodings import reciprocal_of, unit_of

# The axis of a group's members, along which the cells of a row lie.
_MEMBERS = (2,)


def _cells(job: Job, *names: str) -> dict[str, Part]:
    return {name: job.scratch(job.norm.other_than(job.norm.within_cells)) for name in names}


def _affine(x: Value, centre: Value, scale: Value, shift: Value) -> Value:
    return (x - centre) * scale + shift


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
    """A cell's mean is `first + distance`, which are kept apart until the end."""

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


def forward(job: Job, eps: float, statistics: dict[str, Part | None]) -> None:
    x, within = job["x"], job.norm.within_cells
    first, moments = x.front(within, (1,) * len(within)), _cells(job, "squares", "distance")
    job.fold(Moments((job.dtype,) * 3, (0, 0, 0), job.dtype), list(moments.values()), within, x, first)
    spread, distance = _cells(job, "spread", "distance").values()
    outputs = {"out_spread": spread, "out_distance": distance}
    job.rows(_Spread(job.number(eps)), {"x": x, "first": first, **moments, **outputs}, within)
    coefficients = _cells(job, "out_centre", "out_scale", "out_shift")
    parts = {
        "spread": spread,
        "distance": distance,
        "first": first,
        **job.pick("weight", "bias"),
        **coefficients,
        **statistics,
    }
    job.rows(_FromMoments(job.number(eps)), parts, _MEMBERS)
    job.apply(_affine, job["out"], x, *coefficients.values())


@dataclass(frozen=True)
class _FromRunning:
    eps: Value

    def __call__(self, row: Row) -> None:
        own = row.own
        rstd = 1 / sqrt(own.running_var + self.eps)
        row.write(out_scale=weighted(rstd, own), out_mean=own.running_mean, out_rstd=rstd)


def _scaled(x: Value, centre: Value, scale: Value, shift: Value | None = None) -> Value:
    return (x - centre) * scale if shift is None else _affine(x, centre, scale, shift)


def evaluate(job: Job, eps: float) -> None:
    """Batch norm with its running statistics."""
    scale = _cells(job, "out_scale")
    parts = scale | job.pick("running_mean", "running_var", "weight", "out_mean", "out_rstd")
    job.rows(_FromRunning(job.number(eps)), parts, _MEMBERS)
    shift = [job["bias"]] if job.has("bias") else []
    job.apply(_scaled, job["out"], job["x"], job["running_mean"], *scale.values(), *shift)


def _cell_terms(x: Value, grad: Value, centre: Value) -> State:
    return grad * (x - centre), grad, x - centre


@dataclass(frozen=True)
class _FromSums:
    """A row has `count` elements. Without it, the statistics were constants."""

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


def backward(job: Job, is_training: bool) -> None:
    norm, x, grad, centre = job.norm, job["x"], job["grad"], job["mean"]
    parameters = job.pick("out_weight", "out_bias")
    if norm.count(_MEMBERS) != 1:
        # With a mean for each channel, the groups and their members are walked as one axis.
        (centre,) = _cells(job, "centre").values()
        job.map(lambda mean: mean, [centre], job["mean"])
    sums = _cells(job, "moment", "total", *("offset",) * is_training) if is_training or job.has(*parameters) else {}
    job.sums(_cell_terms, list(sums.values()), norm.within_cells, x, grad, centre)
    of_x = _cells(job, "out_scale", *("out_rstd", "out_slope", "out_shift") * is_training) if job.has("out_x") else {}
    of_cells = parameters if norm.spans_batch else _cells(job, *("out_weight",) * job.has("out_weight"))
    program = _FromSums(job.number(norm.count(norm.reduced)) if is_training else None)
    job.rows(program, {**sums, **of_x, **job.pick("mean", "rstd", "weight"), **of_cells}, _MEMBERS)
    if of_x:
        scale, *others = of_x.values()
        job.apply(_x_gradient, job["out_x"], grad, scale, *([x, centre, *others] if others else []))
    if not norm.spans_batch:
        total = sums["total"]
        job.sums(_both, list(parameters.values()), [0], of_cells.get("out_weight") or total, total)
