"""Checks the operands of a norm, chooses between its two forms, and runs it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda.core import Metadata, OptionError, ShapeError
from ruda.core.arguments import checked_needs
from ruda.core.dtypes import DType, compute_type
from ruda.core.metadata import dense, memory_order
from ruda.dnn._normalization import by_cells, by_rows
from ruda.dnn._normalization.job import Job
from ruda.dnn._normalization.norm import Norm
from ruda.dnn._normalization.results import NormGradients
from ruda.dnn._operands import PLANS, allocated, as_real, check_shape, float_type, hashable, layout_of, optional_dtype
from ruda.kernels import Runtime, Tensor, TensorLike, tensors
from ruda.kernels.dsl import Value
from ruda.kernels.skeletons.steps import Step

_WEIGHTS = ("weight", "bias", "out_weight", "out_bias")
_STATISTICS = ("mean", "rstd", "running_mean", "running_var", "out_mean", "out_rstd")
_OPTIONAL = ("weight", "bias", "running_mean", "running_var")
# Longer rows would leave a CPU core's cache, or with all the others a GPU's, between their passes.
_LONGEST_CPU_ROW_BYTES, _LONGEST_GPU_ROW = 2**21, 2**14
_LEAST_CELL, _LEAST_RUN = 8, 8


class Call(NamedTuple):
    """`option` is that of `Norm.of`. A forward call has an `eps`, and a backward one has `needs`."""

    operator: str
    kind: str
    option: Any = None
    is_training: bool = True
    with_stats: bool = False
    eps: float = 0
    momentum: float = 0
    needs: tuple[bool, ...] | None = None
    bias_dtype: DType | None = None


def checked_eps(operator: str, eps: Any) -> float:
    return as_real(operator, "eps", eps, "a finite number that is not negative", 0, 3.4e38)


def backward_call(operator: str, kind: str, option: Any, needs: Sequence[bool], bias_dtype: Any) -> Call:
    wanted = checked_needs(operator, needs, NormGradients._fields)
    return Call(operator, kind, hashable(option), needs=wanted, bias_dtype=optional_dtype(operator, bias_dtype))


def on_device(operator: str, **operands: TensorLike | None) -> dict[str, Any]:
    given = {name: x for name, x in operands.items() if x is not None or name not in _OPTIONAL}
    return dict(zip(given, tensors(operator, **given), strict=True))


def run(call: Call, operands: dict[str, Tensor]) -> list[Any]:
    """The output, the mean and the rstd; or the gradients of x, the weight and the bias. Unwanted ones are None."""
    runtime = operands["x"]._runtime
    layouts, step = _plan(runtime, call, tuple(operands), *map(layout_of, operands.values()))
    results = allocated(runtime, layouts)
    step((*operands.values(), *results))
    return results


def _check(call: Call, norm: Norm, given: dict[str, Metadata]) -> None:
    operator, x = call.operator, given["x"]
    float_type(operator, (*_WEIGHTS, *_STATISTICS), **given)
    for name, layout in given.items():
        if name in _WEIGHTS or name.startswith("running"):
            spanned = "the channels" if norm.of_channels else "the normalised axes"
            check_shape(operator, name, layout, norm.weight_shape, f"{spanned} of x {x.shape}")
        elif name in _STATISTICS:
            check_shape(operator, name, layout, norm.sizes(norm.kept), f"the statistics of x {x.shape}")
        else:
            check_shape(operator, name, layout, x.shape, "x")
    if call.kind != "batch" or call.needs is not None:
        return
    running = [name in given for name in ("running_mean", "running_var")]
    if not all(running) and (any(running) or not call.is_training):
        raise OptionError(f"{operator}: give both running_mean and running_var or, with training=True, neither")
    if call.is_training and x.size and norm.count(norm.reduced) == 1:
        raise ShapeError(f"{operator}: training needs more than one value for each channel, but x has shape {x.shape}")


def _results(call: Call, norm: Norm, given: dict[str, Metadata]) -> dict[str, Metadata | None]:
    x, weight = given["x"], given.get("weight")
    if call.needs is None:
        statistic = dense(norm.sizes(norm.kept), compute_type(x.dtype)) if call.with_stats else None
        return {"out": norm.result(x), "out_mean": statistic if norm.is_centred else None, "out_rstd": statistic}
    parameter = dense(norm.weight_shape, (weight or x).dtype)
    of_bias = parameter if call.bias_dtype is None else parameter._replace(dtype=call.bias_dtype)
    float_type(call.operator, ["bias_dtype"], x=x, bias_dtype=of_bias)
    wanted = {"out_x": norm.result(x), "out_weight": weight and parameter, "out_bias": of_bias}
    return {name: layout if need else None for (name, layout), need in zip(wanted.items(), call.needs, strict=True)}


def _suits_rows(job: Job) -> bool:
    norm, x = job.norm, job["x"].layout
    if not x.size or norm.count(norm.within_cells) < _LEAST_CELL:
        return True
    order = [axis for axis in memory_order(x) if x.shape[axis] > 1]
    run = 1
    while order and order[-1] in norm.within_cells:
        run *= x.shape[order.pop()]
    length = norm.count(norm.reduced)
    if run < _LEAST_RUN or job.runtime.schedule == "gpu":
        return run >= _LEAST_RUN and length <= _LONGEST_GPU_ROW
    fills_cores = norm.count(norm.kept) >= 2 * job.runtime.limits.compute_units or length <= _LONGEST_GPU_ROW
    return fills_cores and length * x.dtype.itemsize <= _LONGEST_CPU_ROW_BYTES


@dataclass(frozen=True)
class _Track:
    momentum: Value
    unbiasing: Value

    def __call__(self, old_mean: Value, old_variance: Value, mean: Value, variance: Value) -> tuple[Value, Value]:
        stays = 1 - self.momentum
        return stays * old_mean + self.momentum * mean, stays * old_variance + self.momentum * self.unbiasing * variance


def _forward(job: Job, call: Call) -> None:
    if not call.is_training:
        return by_cells.evaluate(job, call.eps)
    form, statistics = by_rows if _suits_rows(job) else by_cells, job.pick("out_mean", "out_rstd")
    if not (job.has("running_mean") and job["x"].layout.size):
        form.forward(job, call.eps, statistics)
        return None
    mean, variance = statistics["out_mean"] or job.scratch(job.norm.kept), job.scratch(job.norm.kept)
    form.forward(job, call.eps, {**statistics, "out_mean": mean, "out_variance": variance})
    count, running = job.norm.count(job.norm.reduced), [job["running_mean"], job["running_var"]]
    return job.map(
        _Track(job.number(call.momentum), job.number(count / (count - 1))), running, *running, mean, variance
    )


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, call: Call, names: tuple[str, ...], *layouts: Metadata
) -> tuple[list[Metadata | None], Step]:
    given = dict(zip(names, layouts, strict=True))
    norm = Norm.of(call.operator, call.kind, given["x"], call.option)
    _check(call, norm, given)
    results = _results(call, norm, given)
    runtime._check_size(call.operator, *results.values())

    def view(name: str, layout: Metadata | None) -> Metadata | None:
        way = norm.as_weight if name in _WEIGHTS else norm.as_statistic if name in _STATISTICS else norm.as_data
        return layout and way(layout)

    job = Job(runtime, norm, {name: view(name, layout) for name, layout in {**given, **results}.items()})
    if call.needs is None:
        _forward(job, call)
    elif job.has(*results) and call.is_training and _suits_rows(job):
        by_rows.backward(job)
    elif job.has(*results):
        by_cells.backward(job, call.is_training)
    return list(results.values()), job.script.step()
