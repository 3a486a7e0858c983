"""Makes room for a norm's results, and chooses the form that computes them."""

from ruda.core.dtypes import DType
from ruda.core.metadata import dense, memory_order, subscript
from ruda.dnn._normalization import by_cells, by_rows, cpu, gpu
from ruda.dnn._normalization.problem import Backward, Forward, NormProblem
from ruda.dnn._normalization.running import Parameters, affine, scale_of
from ruda.kernels import Runtime
from ruda.kernels.dsl import Value
from ruda.kernels.plan import Builder, Ref, Scalar
from ruda.kernels.skeletons import emit_map
from ruda.kernels.skeletons.summation import NEUTRAL_ZERO

# Longer rows would leave a CPU core's cache, or with all the others a GPU's, between their passes.
_LONGEST_CPU_ROW_BYTES, _LONGEST_GPU_ROW = 2**21, 2**14
_LEAST_CELL, _LEAST_RUN = 8, 8


def _suits_rows(runtime: Runtime, norm: NormProblem, x: Ref) -> bool:
    if not x.size or norm.count(norm.within_cells) < _LEAST_CELL:
        return True
    order = [axis for axis in memory_order(x) if x.shape[axis] > 1]
    run = 1
    while order and order[-1] in norm.within_cells:
        run *= x.shape[order.pop()]
    length = norm.count(norm.reduced)
    if run < _LEAST_RUN or runtime.schedule == "gpu":
        return run >= _LEAST_RUN and length <= _LONGEST_GPU_ROW
    fills_cores = norm.count(norm.kept) >= 2 * runtime.limits.compute_units or length <= _LONGEST_GPU_ROW
    return fills_cores and length * x.dtype.itemsize <= _LONGEST_CPU_ROW_BYTES


def emit_forward(plan: Builder, norm: NormProblem, operands: Forward, eps: Scalar) -> None:
    """Normalise `x` with its own statistics."""
    operands = Forward(**norm.views(operands._asdict()))
    form = by_rows if _suits_rows(plan.runtime, norm, operands.x) else by_cells
    form.emit_forward(plan, norm, operands, eps.to(norm.dtype, plan.name))


def _moving_averages(
    old_mean: Value, old_variance: Value, mean: Value, variance: Value, momentum: Value, unbiasing: Value
) -> tuple[Value, Value]:
    stays = 1 - momentum
    return stays * old_mean + momentum * mean, stays * old_variance + momentum * unbiasing * variance


def emit_training(
    plan: Builder, norm: NormProblem, operands: Forward, running: list[Ref], eps: Scalar, momentum: Scalar
) -> None:
    """`emit_forward`, and move the `running` mean and variance towards those of a batch that is not empty."""
    mean, variance = operands.out_mean or plan.empty(norm.statistic), plan.empty(norm.statistic)
    emit_forward(plan, norm, operands._replace(out_mean=mean, out_variance=variance), eps)
    count = norm.count(norm.reduced)
    factors = momentum.to(norm.dtype, plan.name), Scalar.of(count / (count - 1), norm.dtype)
    emit_map(plan, _moving_averages, running, [*running, mean, variance, *factors])


def _normalized(x: Value, mean: Value, variance: Value, weight: Value, bias: Value, eps: Value) -> Value:
    return affine(x, mean, scale_of(variance, eps, weight), bias)


def _scale(variance: Value, weight: Value, eps: Value) -> Value:
    return scale_of(variance, eps, weight)


def _mean_and_rstd(mean: Value, variance: Value, eps: Value) -> tuple[Value, Value]:
    return mean, scale_of(variance, eps)


def emit_inference(plan: Builder, norm: NormProblem, operands: Forward, running: list[Ref], eps: Scalar) -> None:
    """Normalise `x` with the `running` mean and variance, in one launch. Giving back the statistics takes another."""
    x, out, eps = operands.x, operands.out, eps.to(norm.dtype, plan.name)
    parameters = Parameters(running[0], running[1], operands.weight, operands.bias)
    schedule = cpu if plan.runtime.schedule == "cpu" else gpu
    if x.size and (plan.is_dry or not schedule.emit(plan, x, out, parameters, eps)):
        key = (slice(None), *[None] * (x.ndim - 2))
        weight = subscript(operands.weight, key) if operands.weight else Scalar.of(1.0, norm.dtype)
        bias = subscript(operands.bias, key) if operands.bias else Scalar.of(NEUTRAL_ZERO, norm.dtype)
        mean, variance = (subscript(each, key) for each in running)
        if plan.is_dry:  # A graph fuses the second map into what comes before, and prepares the first.
            scale = plan.empty_like(variance, norm.dtype)
            emit_map(plan, _scale, scale, [variance, weight, eps])
            emit_map(plan, affine, out, [x, mean, scale, bias])
        else:
            emit_map(plan, _normalized, out, [x, mean, variance, weight, bias, eps])
    if operands.out_mean is not None and operands.out_rstd is not None:
        emit_map(plan, _mean_and_rstd, [operands.out_mean, operands.out_rstd], [*running, eps])


def emit_backward(
    plan: Builder, norm: NormProblem, given: Backward, needs: tuple[bool, ...], bias_dtype: DType
) -> list[Ref | None]:
    """The gradients of `x`, the weight and the bias, or None for those that are not needed."""
    of_weight = given.weight and dense(norm.weight_shape, given.weight.dtype)
    layouts = norm.result(given.x), of_weight, dense(norm.weight_shape, bias_dtype)
    gradients = [plan.empty(layout) if need and layout else None for layout, need in zip(layouts, needs, strict=True)]
    if any(gradients):
        outputs = dict(zip(("out_x", "out_weight", "out_bias"), gradients, strict=True))
        operands = Backward(**norm.views(given._asdict() | outputs))
        form = by_rows if norm.is_training and _suits_rows(plan.runtime, norm, operands.x) else by_cells
        form.emit_backward(plan, norm, operands)
    return gradients
