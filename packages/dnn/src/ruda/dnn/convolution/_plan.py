"""Which kernels a problem gets: those that the caller forces, a tuned winner, or a heuristic's choice."""

import functools
import logging
import math
from collections.abc import Callable, Hashable
from typing import NoReturn

from ruda.core import ConvSetupError
from ruda.core.dtypes import DType
from ruda.dnn._gemm import tensor_cores
from ruda.dnn._gemm.method import Method
from ruda.dnn.convolution import _col2im, _implicit_gemm, _mending
from ruda.dnn.convolution._direct import cpu_planar
from ruda.dnn.convolution._direct import plan as direct
from ruda.dnn.convolution._phases import count_phases, emit_without_products
from ruda.dnn.convolution._problems import Correlation, WeightGradient
from ruda.dnn.convolution._tensor_cores import CorrelationGemm, WeightGradientGemm, suits
from ruda.dnn.convolution._winograd import cpu_weights
from ruda.dnn.convolution._winograd import plan as winograd
from ruda.kernels import Runtime
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import cpu_lanes, round_up
from ruda.kernels.skeletons.gemm import tilings
from ruda.kernels.skeletons.gemm.tensor import Strategy, device_refusal
from ruda.kernels.skeletons.map import emit_fill
from ruda.kernels.skeletons.pairs import Steps
from ruda.kernels.tune import Choice, Emit, LocalTuner, layout_class, select, size_class

_log = logging.getLogger("ruda")
_TUNERS = {name: LocalTuner(name, seconds=20) for name in ("convolution", "transposed convolution", "weight gradient")}

# Winograd is less accurate, so it has to be clearly faster.
_WINOGRAD_BELOW = 0.9
# A GEMM in pairs of bfloat16s takes half the time, and moves far fewer bytes than Winograd's float32 spectra.
_WINOGRAD_BELOW_PAIRS = 0.35
# Each phase is a launch, which a problem with fewer products for each than this does not repay.
_PHASE_PRODUCTS, _MOST_PHASES = 2**14, 27
# Groups with no more outputs than this are narrow in a planar image, however many inputs they have.
PLANAR_NARROW = 4
_GPU_NARROW = 16
_MOST_DIRECT_CHANNELS, _MOST_DIRECT_INPUTS, _MOST_DIRECT_TERMS = 32, 2**12, 2**16
_MOST_REPEATS = 2.5
# Pixels of so many channels are long enough to stream.
_LONG_PIXEL = 128
# As a multiple of the time of its multiply-adds, on a CPU.
_COL2IM_COST = 1.8


def _refuse(operator: str, strategy: object, reason: str) -> NoReturn:
    raise ConvSetupError(f'{operator}: strategy "{strategy}" cannot take this problem: {reason}')


def check_geometry(
    operator: str, strategy: object, kernel: tuple[int, ...], strides: tuple[int, ...], transposed: bool
) -> None:
    """The refusals that do not depend on the input or the device."""
    if strategy == "winograd" and (reason := winograd.geometry_refusal(kernel, strides)):
        _refuse(operator, strategy, reason)
    if strategy == "col2im" and not transposed:
        _refuse(operator, strategy, "it is for transposed convolutions and data gradients")


def check_tensor_cores(plan: Builder, method: Method, dtype: DType, groups: int) -> None:
    """The refusals of a forced `Strategy`, if there is one, that do not depend on the input's shape."""
    if not isinstance(method.strategy, Strategy):
        return
    if reason := device_refusal(plan.runtime, method.strategy, dtype, method.precision):
        _refuse(plan.name, method.strategy, reason)
    if groups != 1:
        _refuse(plan.name, method.strategy, f"tensor cores take only groups=1, not {groups}")


def _winograd_below(runtime: Runtime, dtype: DType) -> float:
    return _WINOGRAD_BELOW_PAIRS if Steps.of(runtime, dtype).are_pairs else _WINOGRAD_BELOW


def _suits_pairs(runtime: Runtime, filters: tuple[int, ...], dtype: DType) -> bool:
    """Only a GEMM multiplies pairs of bfloat16s. It then leads once a group nearly fills a vector."""
    return Steps.of(runtime, dtype).are_pairs and 4 * min(filters[1:3]) > 3 * cpu_lanes(runtime, dtype)


def has_narrow_groups(runtime: Runtime, filters: tuple[int, ...], dtype: DType) -> bool:
    """Whether the groups of filters `[G, O, C, ...]` would leave most of a GEMM's tile empty."""
    (groups, outputs, inputs), lanes = filters[:3], cpu_lanes(runtime, dtype)
    if runtime.schedule == "gpu":
        return outputs < _GPU_NARROW and (groups > 1 or outputs <= 4)
    if _suits_pairs(runtime, filters, dtype):
        return False
    return (groups > 1 and outputs <= lanes) or (outputs <= 2 and inputs <= lanes)


def _cost_in_planes(plan: Builder, problem: Correlation) -> float | None:
    """That of a CPU's planar kernel, if it should beat the implicit GEMM. It has no short cut for half types."""
    runtime, is_wide = plan.runtime, problem.source.dtype == problem.dtype
    if runtime.schedule != "cpu" or not is_wide or problem.panels is not None:
        return None
    # It would store a channels-last result one sum at a time.
    if problem.source.strides[-1] == 1 != problem.out.strides[-1]:
        return None
    cost = direct.planes_cost(runtime, problem)
    return cost if cost < _implicit_gemm.relative_cost(plan, problem) and direct.pads_planes(runtime, problem) else None


def _suits_direct(problem: Correlation) -> bool:
    """On wide groups its strips cannot win, and timing them would take long. And their running sums limit the terms."""
    is_small = min(problem.filters.shape[1:3]) <= _MOST_DIRECT_CHANNELS or problem.products < 2**22
    inputs, terms = problem.filters.shape[2], math.prod(problem.filters.shape[2:])
    return is_small and inputs <= _MOST_DIRECT_INPUTS and terms <= _MOST_DIRECT_TERMS


def _expected_best(plan: Builder, problem: Correlation, offered: dict[str, Emit], in_planes: float | None) -> str:
    runtime = plan.runtime
    (groups, outputs, inputs), lanes = problem.filters.shape[:3], cpu_lanes(runtime, problem.dtype)
    is_narrow = "direct" in offered and has_narrow_groups(runtime, problem.filters.shape, problem.source.dtype)
    if problem.transposed and not _implicit_gemm.tiles_the_result(problem):
        phases = count_phases(problem)
        if "direct" in offered and phases > 1 and problem.products < phases * _PHASE_PRODUCTS:
            return "direct"
        has_few_outputs = groups == 1 and outputs < (_GPU_NARROW if runtime.schedule == "gpu" else lanes)
        suits_columns = (has_few_outputs and inputs >= 8) or (phases > _MOST_PHASES and not is_narrow)
        if "col2im" in offered and suits_columns and not (in_planes and in_planes < _COL2IM_COST):
            return "col2im"
    if is_narrow or ("direct" in offered and outputs <= PLANAR_NARROW and cpu_planar.takes(runtime, problem)):
        return "direct"
    tiles = [tile for tile in winograd.TILES if f"winograd {tile}" in offered]
    costs = {f"winograd {tile}": winograd.relative_cost(plan, problem, tile) for tile in tiles}
    if in_planes:
        # Winograd's cost is a share of that of whole vectors of outputs.
        costs["direct"] = _WINOGRAD_BELOW * min(in_planes * outputs / round_up(outputs, lanes), 1)
    costs["implicit_gemm"] = _winograd_below(runtime, problem.source.dtype)
    return min(costs, key=costs.__getitem__)


def _key(plan: Builder, problem: Correlation, method: Method) -> Hashable:
    (groups, outputs, inputs), out = problem.filters.shape[:3], problem.out
    sizes = groups, outputs, inputs, out.shape[0] * math.prod(out.shape[2:-1]), out.shape[-1]
    geometry = tuple((k, s, before > 0, d) for k, (s, before, d) in zip(problem.kernel, problem.slides, strict=True))
    layouts = tuple(map(layout_class, (*problem.inputs, out)))
    cost, is_steady = problem.formula.cost_class(problem.dtype), problem.has_steady_filters(plan)
    return tuple(map(size_class, sizes)), geometry, layouts, cost, is_steady, method.precision


def _multiplies_missing_inputs(runtime: Runtime, problem: Correlation, way: str) -> bool:
    """Whether this way to do a transposed problem has zeros for them, rather than leave them out."""
    if way == "direct":
        return direct.pads_planes(runtime, problem)
    return way != "col2im" and _mending.has_padded_phase(problem)


def _by_tiling(runtime: Runtime, multiply: Callable[..., None], dtype: DType) -> dict[str, Emit]:
    return {f"implicit_gemm {name}": functools.partial(multiply, tiling=name) for name in tilings(runtime, dtype)}


def _emit_chosen(
    plan: Builder, problem: Correlation | WeightGradient, offered: dict[str, Emit], best: str, method: Method
) -> str:
    """Add the forced strategy, or else a tuned winner, a tensor-core kernel that suits or `best`; give its name."""
    gemm: tensor_cores.GemmProblem
    if isinstance(problem, Correlation):
        forward, gemm, tuner = problem, CorrelationGemm(problem), "transposed " * problem.transposed + "convolution"
    else:
        forward, gemm, tuner = problem.forward(), WeightGradientGemm(problem), "weight gradient"
    if isinstance(method.strategy, Strategy):
        forced = tensor_cores.force(plan.runtime, gemm, method.strategy, method.precision)
        if isinstance(forced, str):
            _refuse(plan.name, method.strategy, forced)
        forced(plan)
    elif method.is_forced:
        offered[best](plan)
    else:
        if forward.filters.shape[0] == 1 and forward.panels is None and count_phases(forward) <= _MOST_PHASES:
            more, faster = tensor_cores.offers(plan, gemm, method.precision, suits(forward))
            offered, best = more | offered, faster or best
        tolerance = method.tolerance(problem.out.dtype)
        choice = Choice({best: offered[best], **offered}, problem.inputs, [problem.out], tolerance)
        best = select(plan, _TUNERS[tuner], _key(plan, forward, method), choice, tune=method.tune)
    _log.debug("%s of %s: %s", plan.name, problem.source.shape, best)
    return best


def emit_correlation(plan: Builder, problem: Correlation, method: Method) -> None:
    """Write `problem.out`. A forced strategy that cannot is a `ConvSetupError`."""
    runtime, strategy = plan.runtime, method.strategy
    check_tensor_cores(plan, method, problem.source.dtype, problem.filters.shape[0])
    check_geometry(plan.name, strategy, problem.kernel, tuple(s.stride for s in problem.slides), problem.transposed)
    if not (problem.products and problem.out.size):
        emit_without_products(plan, problem)
        return

    multiply = functools.partial(_implicit_gemm.emit, problem=problem)
    offered: dict[str, Emit] = {"implicit_gemm": multiply}
    refusals = {tile: winograd.refusal(plan, problem, tile) for tile in winograd.TILES}
    tiles = [tile for tile, reason in refusals.items() if reason is None]
    offered |= {f"winograd {tile}": functools.partial(winograd.emit, problem=problem, tile=tile) for tile in tiles}
    if problem.transposed:
        reason = _col2im.refusal(runtime, problem)
        if reason and strategy == "col2im":
            _refuse(plan.name, strategy, reason)
        if not reason and (strategy == "col2im" or _col2im.repeats(runtime, problem) <= _MOST_REPEATS):
            offered["col2im"] = functools.partial(_col2im.emit, problem=problem)
    in_planes = _cost_in_planes(plan, problem)
    if in_planes or (problem.panels is None and (strategy == "direct" or _suits_direct(problem))):
        offered["direct"] = functools.partial(direct.emit, problem=problem)
    offered |= _by_tiling(runtime, multiply, problem.dtype)

    if strategy == "winograd":
        if not tiles:
            _refuse(plan.name, strategy, str(refusals[min(refusals)]))
        best = f"winograd {min(tiles, key=lambda tile: winograd.relative_cost(plan, problem, tile))}"
    else:
        best = str(strategy) if method.is_forced else _expected_best(plan, problem, offered, in_planes)
    chosen = _emit_chosen(plan, problem, offered, best, method)
    if problem.transposed and _multiplies_missing_inputs(runtime, problem, chosen):
        _mending.emit(plan, problem)


def _prefers_direct(runtime: Runtime, problem: WeightGradient) -> bool:
    """A product would copy every patch, which takes more output channels to repay than in the forward pass."""
    groups, outputs, inputs, *kernel = problem.out.shape
    if _suits_pairs(runtime, problem.out.shape, problem.source.dtype):
        return False
    if has_narrow_groups(runtime, problem.out.shape, problem.dtype) or (groups > 1 and outputs <= 16):
        return True
    if runtime.schedule == "gpu" or (problem.grad.dtype != problem.dtype and outputs > _MOST_DIRECT_CHANNELS):
        return False
    # A pointwise layer's images are plain matrices. The GEMM hides the packing of wide ones, and streams thin ones.
    few, many = sorted((outputs, inputs))
    suits_gemm = few > _MOST_DIRECT_CHANNELS or (few <= _implicit_gemm.THIN_CHANNELS and many >= _LONG_PIXEL)
    if suits_gemm and math.prod(kernel) == 1 and problem.source.strides[1] == problem.grad.strides[1] == 1:
        return False
    return direct.weight_gradient_cost(runtime, problem) < _implicit_gemm.weight_gradient_cost(problem)


def emit_weight_gradient(plan: Builder, problem: WeightGradient, method: Method) -> None:
    """Write `problem.out`. A forced strategy that cannot is a `ConvSetupError`."""
    strategy = method.strategy
    check_tensor_cores(plan, method, problem.source.dtype, problem.out.shape[0])
    if strategy == "col2im":
        others = 'a weight gradient has only "direct", "implicit_gemm", "winograd" and the tensor cores'
        _refuse(plan.name, strategy, others)
    if not (problem.forward().products and problem.source.size):
        emit_fill(plan, problem.out, 0)
        return
    multiply = functools.partial(_implicit_gemm.emit_weight_gradient, problem=problem)
    offered: dict[str, Emit] = {"implicit_gemm": multiply}
    is_direct = _prefers_direct(plan.runtime, problem)
    if strategy == "direct" or is_direct or min(problem.out.shape[1:3]) <= _MOST_DIRECT_CHANNELS:
        offered["direct"] = functools.partial(direct.emit_weight_gradient, problem=problem)
    offered |= _by_tiling(plan.runtime, multiply, problem.dtype)
    best = "direct" if is_direct else "implicit_gemm"
    if (reason := cpu_weights.refusal(plan.runtime, problem)) is None:
        offered["winograd"] = functools.partial(cpu_weights.emit, problem=problem)
        if cpu_weights.relative_cost(plan.runtime, problem) < _winograd_below(plan.runtime, problem.source.dtype):
            best = "winograd"
    elif strategy == "winograd":
        _refuse(plan.name, strategy, reason)
    _emit_chosen(plan, problem, offered, str(strategy) if method.is_forced else best, method)
