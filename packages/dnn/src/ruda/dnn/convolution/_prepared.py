"""Convolutions whose weights are packed once, for inference."""

import copy
from typing import Any, Literal

from ruda.core import Metadata, OptionError
from ruda.core.arguments import Padding, PerAxis
from ruda.core.metadata import dense
from ruda.dnn._gemm.fusion import Activation, fused
from ruda.dnn._gemm.method import Method, StrategyOption
from ruda.dnn._gemm.tensor_cores import padded
from ruda.dnn._operands import float_type
from ruda.dnn._unbatched import batch_optional
from ruda.dnn.convolution import _matrices as matrices
from ruda.dnn.convolution import _plan, _traits
from ruda.dnn.convolution._direct.layout import filter_order
from ruda.dnn.convolution._geometry import Convolution, Given, check_result_shape, resolve_options, taken_apart
from ruda.dnn.convolution._operators import empty_result, with_epilogue
from ruda.dnn.convolution._problems import Correlation, grouped
from ruda.dnn.convolution._tensor_cores import by_taps_order
from ruda.kernels import Runtime, Tensor, TensorLike, operator, tensors
from ruda.kernels.dsl import Formula
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons.axes import cpu_lanes
from ruda.kernels.skeletons.gemm import panel_format
from ruda.kernels.skeletons.gemm.tensor import Strategy, strategies
from ruda.kernels.skeletons.map import FusedMap, copied, emit_copy


def _reader(runtime: Runtime, filters: Metadata, method: Method) -> Literal["tensor cores", "direct", "gemm"]:
    """The kernels for which filters `[G, O, C, *kernel]` are packed."""
    if method.is_forced:
        is_direct = method.strategy == "direct"
        return "tensor cores" if isinstance(method.strategy, Strategy) else "direct" if is_direct else "gemm"
    if filters.shape[0] == 1 and strategies(runtime, filters.dtype, method.precision):
        return "tensor cores"
    is_narrow = filters.shape[1] <= _plan.PLANAR_NARROW or _plan.has_narrow_groups(
        runtime, filters.shape, filters.dtype
    )
    return "direct" if is_narrow else "gemm"


def _emit_packed(plan: Builder, filters: Ref, method: Method) -> Ref:
    """A copy of `filters` that their kernels read in place. Unless it is in panels, it is a view that any can read."""
    reader, runtime = _reader(plan.runtime, filters, method), plan.runtime
    if reader == "gemm":
        lines = matrices.filter_lines(filters, (1,), range(3, filters.ndim))
        return matrices.emit_filter_panels(
            plan, lines, filters.shape, *panel_format(runtime, filters.shape[1], filters.dtype)
        )
    if reader == "direct":
        lanes = cpu_lanes(runtime, filters.dtype) if runtime.schedule == "cpu" else 2
        layout = dense(filters.shape, filters.dtype, filter_order(filters.ndim, filters.shape[1] < lanes))
    else:
        layout = padded(filters, by_taps_order(filters.ndim))
    packed = plan.empty(layout)._replace(shape=filters.shape)
    emit_copy(plan, packed, filters)
    return packed


@operator
def _prepare_conv(plan: Builder, weight: Ref, bias: Ref | None, given: Given) -> tuple[Ref, Ref | None]:
    (_, geometry, method), dtype = taken_apart(plan.name, given), float_type(plan.name, weight=weight, bias=bias)
    options = resolve_options(plan.name, weight.ndim - 2, weight, bias, *geometry)
    _plan.check_geometry(plan.name, method.strategy, weight.shape[2:], options.stride, transposed=False)
    _plan.check_tensor_cores(plan, method, dtype, options.groups)
    packed = _emit_packed(plan, grouped(weight, options.groups), method)
    if bias is None:
        return packed, None
    snapshot = copied(plan, bias)
    return packed, snapshot


@operator(name="prepared convolution", traits=_traits.PREPARED)
@batch_optional(lambda arguments: arguments["given"][0].ndim - 2)
def _convolve(
    plan: Builder,
    x: Ref,
    weight: Ref,
    bias: Ref | None,
    residual: Ref | None,
    activation: Activation,
    given: Given,
    epilogue: FusedMap | None = None,
    channels_last: bool = False,
) -> Ref:
    """`weight` is packed. Before the options, `given` has the layout of the weight that it was packed from."""
    original = given[0]
    dtype = float_type(plan.name, weight=original, x=x, residual=residual)
    if isinstance(activation, Formula) and not activation.is_current():
        raise OptionError(
            f"{plan.name}: activation has changed since prepare_conv, through a name that it captures; "
            "bind the value, as in lambda v, slope=slope: v * slope"
        )
    groups, slides, shape, method = Convolution.of(plan.name, given[1:], x, original, bias)
    check_result_shape(plan.name, "residual", residual, shape)
    out, formula = empty_result(plan, x, shape, epilogue, channels_last), fused(plan.name, activation, dtype)
    problem = with_epilogue(Correlation(x, weight, out, slides), bias, residual, formula, epilogue)
    filters = grouped(original, groups)
    if weight.ndim > filters.ndim:
        problem = problem._replace(filters=Ref.new(filters), panels=weight)
    _plan.emit_correlation(plan, problem, method)
    return out


class PreparedConv:
    """A convolution with its own packed copy of the weights. `prepare_conv` makes one."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation, given: Given) -> None:
        # A function is kept as a `Formula`, which remembers what it computes now.
        formula = fused("prepare_conv", activation, weight.dtype).activation
        self._activation = formula if callable(activation) else activation
        self._packed, self._bias = _prepare_conv(weight, bias, given)
        # The caller may change a list later.
        self._given = dense(weight.shape, weight.dtype), *copy.deepcopy(given)

    def __call__(self, x: TensorLike, residual: TensorLike | None = None) -> Tensor:
        """`activation(conv(x) + bias + residual)`."""
        return _convolve(x, self._packed, self._bias, residual, self._activation, self._given)

    def __reduce__(self) -> Any:
        raise TypeError("a prepared convolution is packed for one device; pickle its weights and prepare them again")


def prepare_conv(
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: Activation = None,
    strategy: StrategyOption = None,
    precision: str = "strict",
) -> PreparedConv:
    """Pack a snapshot of `weight` and `bias`, of any rank, for many calls of `op(x, residual=None)`.

    The arguments are those of `conv2d`.

    Later changes to the originals have no effect. If an `activation` formula changes through a name that it captures,
    its next compile is an `OptionError`. A prepared convolution cannot be pickled.

    >>> double = prepare_conv([[[2.0]]])
    >>> double([[[1.0, 2.0]]]).numpy()
    array([[[2., 4.]]], dtype=float32)
    """
    weight, bias = tensors("prepare_conv", weight=weight, bias=bias)
    given = weight.ndim - 2, stride, padding, dilation, groups, strategy, precision
    return PreparedConv(weight, bias, activation, given)
