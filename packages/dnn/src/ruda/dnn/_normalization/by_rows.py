"""Norms in one kernel, which takes a row at a time and reads it from memory once."""

from dataclasses import dataclass

from ruda.dnn._normalization.job import Job, layouts
from ruda.dnn._script import Part
from ruda.kernels._skeletons.fold import State
from ruda.kernels._skeletons.rows import Elements, Row, can_tally
from ruda.kernels.dsl import Value, maximum, sqrt


def weighted(value: Value, at: Elements) -> Value:
    return value if at.weight is None else value * at.weight


def biased(value: Value, at: Elements) -> Value:
    return value if at.bias is None else value + at.bias


@dataclass(frozen=True)
class _Centre:
    eps: Value

    def __call__(self, row: Row) -> None:
        rough = row.sum(lambda at: at.x) / row.length
        # The second pass also finds the first one's rounding error, which beside a large mean is not small.
        left, squares = row.sums(2, lambda at: (at.x - rough, (at.x - rough) ** 2))
        residue = left / row.length
        variance = maximum(squares / row.length - residue * residue, 0)
        rstd = 1 / sqrt(variance + self.eps)
        row.write(out_mean=rough + residue, out_rstd=rstd, out_variance=variance)
        row.rewrite(lambda at: {"out": biased(weighted((at.x - rough - residue) * rstd, at), at)})


@dataclass(frozen=True)
class _Scale:
    eps: Value

    def __call__(self, row: Row) -> None:
        rstd = 1 / sqrt(row.sum(lambda at: at.x * at.x) / row.length + self.eps)
        row.write(out_rstd=rstd)
        row.rewrite(lambda at: {"out": weighted(at.x * rstd, at)})


def forward(job: Job, eps: float, statistics: dict[str, Part | None]) -> None:
    norm, parts = job.norm, {**job.pick("x", "weight", "bias", "out"), **statistics}
    job.rows((_Centre if norm.is_centred else _Scale)(job.number(eps)), parts, norm.reduced, folds=1 + norm.is_centred)


@dataclass(frozen=True)
class _Gradients:
    """If a row `is_cell`, the gradients of its weight and its bias are the sums that the gradient of x needs."""

    is_cell: bool

    def __call__(self, row: Row) -> None:
        mean, rstd = row.own.mean, row.own.rstd

        def standard(at: Elements) -> Value:
            found: Value = (at.x if mean is None else at.x - mean) * rstd
            return found

        def grad(at: Elements) -> Value:
            return at.grad if self.is_cell else weighted(at.grad, at)

        total, projection = row.sums(2, lambda at: (grad(at), grad(at) * standard(at)))
        shift, slope = 0 if mean is None else total / row.length, projection / row.length
        scale = weighted(rstd, row.own) if self.is_cell else rstd

        def gradients(at: Elements) -> dict[str, Value]:
            of_x = {"out_x": (grad(at) - shift - standard(at) * slope) * scale}
            return of_x if self.is_cell else {**of_x, "out_weight": at.grad * standard(at), "out_bias": at.grad}

        if self.is_cell:
            row.write(out_weight=projection, out_bias=total)
        if row.has("out_x"):
            row.rewrite(gradients)


def _parameter_terms(x: Value, grad: Value, rstd: Value, mean: Value | int = 0) -> State:
    return grad * ((x - mean) * rstd), grad


def backward(job: Job) -> None:
    norm, parameters = job.norm, job.pick("out_weight", "out_bias")
    parts, program = job.pick("x", "grad", "weight", "mean", "rstd", "out_x"), _Gradients(norm.spans_batch)
    if norm.spans_batch:
        return job.rows(program, parts | parameters, norm.reduced)
    if job.has("out_x") and can_tally(job.runtime, layouts(parts | parameters), norm.reduced):
        return job.rows(program, parts | parameters, norm.reduced, *parameters)
    if job.has("out_x"):
        job.rows(program, parts, norm.reduced, folds=1)
    inputs = [part for part in job.pick("x", "grad", "rstd", "mean").values() if part is not None]
    return job.sums(_parameter_terms, list(parameters.values()), norm.other_than(norm.weighted), *inputs)
