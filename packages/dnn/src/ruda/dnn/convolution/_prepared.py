"""Convolutions whose weights are packed once, for inference."""

import functools
from typing import Any

from ruda.core import ConvOptions, Metadata, OptionError
from ruda.core.arguments import Padding, PerAxis
from ruda.core.metadata import dense
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, fused
from ruda.dnn._gemm.method import Method, StrategyOption, method_of
from ruda.dnn._gemm.tensor_cores import padded
from ruda.dnn._operands import PLANS, Plan, float_type, hashable, layout_of
from ruda.dnn.convolution._direct import filter_order
from ruda.dnn.convolution._forward import forward
from ruda.dnn.convolution._geometry import resolve_options
from ruda.dnn.convolution._problems import grouped
from ruda.dnn.convolution._strategies import (
    PLANAR_NARROW,
    check_geometry,
    check_tensor_cores,
    has_narrow_groups,
    plan_correlation,
)
from ruda.kernels import Runtime, Tensor, TensorLike, empty, tensors, zeros
from ruda.kernels._tensor.copying import copy
from ruda.kernels.dsl import Formula
from ruda.kernels.skeletons.axes import ceil_div, cpu_lanes
from ruda.kernels.skeletons.gemm import panel_format
from ruda.kernels.skeletons.gemm.tensor import Strategy, strategies
from ruda.kernels.tune._plans import cleared_by_tuning

_OPERATOR = "prepared convolution"


def _pack(weight: Tensor, groups: int) -> Tensor:
    """`[group, panel, *kernel, in_channel, out_channel]`, with zeros to fill each group's last panel."""
    outputs, inputs, *kernel = weight.shape
    outputs //= groups
    width, dtype = panel_format(weight.runtime, outputs, weight.dtype)
    make = zeros if outputs % width else empty
    packed = make((groups, ceil_div(outputs, width), *kernel, inputs, width), dtype, runtime=weight.runtime)
    target = packed.permute(0, 1, -1, -2, *range(2, 2 + len(kernel)))
    source = weight.reshape(groups, outputs, inputs, *kernel)
    whole, rest = divmod(outputs, width)
    if whole:
        target[:, :whole] = source[:, : whole * width].reshape(groups, whole, width, inputs, *kernel)
    if rest:
        target[:, whole, :rest] = source[:, whole * width :]
    return packed


def _side_by_side(weight: Tensor, groups: int) -> Tensor:
    """`[G, O, C, *kernel]`, in the order that the direct kernels read. The others take it as they would any view."""
    filters = grouped(weight._meta, groups)
    lanes = cpu_lanes(weight.runtime, weight.dtype) if weight.runtime.schedule == "cpu" else 2
    return copy(weight._view(filters), order=filter_order(filters.ndim, filters.shape[1] < lanes))


def _may_take_tensor_cores(weight: Tensor, groups: int, method: Method) -> bool:
    if method.is_forced:
        return isinstance(method.strategy, Strategy)
    return groups == 1 and bool(strategies(weight.runtime, weight.dtype, method.precision))


def _by_taps(weight: Tensor) -> Tensor:
    """A copy that the tensor cores read in place."""
    layout = padded(weight._layout, (*range(2, weight.ndim), 0, 1))
    copied = Tensor._empty(weight.runtime, layout)[:, : weight.shape[1]]
    copied[...] = weight
    return copied


class PreparedConv:
    """A convolution with its own packed copy of the weights. `prepare_conv` makes one."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, options: ConvOptions, formula: AddThenActivate, method: Method
    ) -> None:
        runtime, groups = weight.runtime, options.groups
        shape = grouped(weight._layout, groups).shape
        is_narrow = shape[1] <= PLANAR_NARROW or has_narrow_groups(runtime, shape, weight.dtype)
        layouts: tuple[Metadata, Metadata | None]
        if _may_take_tensor_cores(weight, groups, method):
            self._packed = _by_taps(weight)
            layouts = grouped(self._packed._layout, groups), None
        elif method.strategy == "direct" or (is_narrow and not method.is_forced):
            self._packed = _side_by_side(weight, groups)
            layouts = self._packed._layout, None
        else:
            self._packed = _pack(weight, groups)
            layouts = dense(shape, weight.dtype), self._packed._layout
        self._bias = None if bias is None else bias.copy()
        self._problem = (dense(weight.shape, weight.dtype), *layouts, layout_of(self._bias), options, formula, method)

    def __call__(self, x: TensorLike, residual: TensorLike | None = None) -> Tensor:
        """`activation(conv(x) + bias + residual)`."""
        x, packed, residual = tensors(_OPERATOR, x=x, weight=self._packed, residual=residual)
        return _plan(x._runtime, x._layout, layout_of(residual), *self._problem)(x, packed, self._bias, residual)

    def __reduce__(self) -> Any:
        raise TypeError("a prepared convolution is packed for one device; pickle its weights and prepare them again")


@cleared_by_tuning
@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, x: Metadata, residual: Metadata | None, weight: Metadata, filters: Metadata,
    panels: Metadata | None, bias: Metadata | None, options: ConvOptions, formula: AddThenActivate, method: Method,
) -> Plan:  # fmt: skip
    float_type(_OPERATOR, weight=weight, x=x, residual=residual)
    if isinstance(formula.activation, Formula) and not formula.activation.is_current():
        raise OptionError(
            f"{_OPERATOR}: activation has changed since prepare_conv, through a name that it captures; "
            "bind the value, as in lambda v, slope=slope: v * slope"
        )
    problem = forward(_OPERATOR, x, weight, bias, residual, options, formula)
    return plan_correlation(runtime, _OPERATOR, problem._replace(filters=filters, panels=panels), method)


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

    >>> double = prepare_conv([[[2.0]]])
    >>> double([[[1.0, 2.0]]]).numpy()
    array([[[2., 4.]]], dtype=float32)
    """
    operator = "prepare_conv"
    method = method_of(operator, strategy, precision)
    weight, bias = tensors(operator, weight=weight, bias=bias)
    dtype = float_type(operator, weight=weight._layout, bias=layout_of(bias))
    geometry = hashable((stride, padding, dilation, groups))
    options = resolve_options(operator, weight.ndim - 2, weight._layout, layout_of(bias), *geometry)
    check_geometry(operator, strategy, weight.shape[2:], options.stride, transposed=False)
    if isinstance(strategy, Strategy):
        check_tensor_cores(weight.runtime, operator, method, dtype, options.groups)
    return PreparedConv(weight, bias, options, fused(operator, activation, dtype), method)
