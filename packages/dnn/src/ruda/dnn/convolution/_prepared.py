"""Convolutions whose weights are packed once, for inference."""

import functools
import math
from typing import Any

from ruda.core import ConvOptions, Metadata
from ruda.core._dtypes import DType
from ruda.core._options import Padding, PerAxis
from ruda.dnn._gemm.fusion import Activation, AddThenActivate, check_precision, fused
from ruda.dnn._operands import PLANS, Plan, float_type, hashable, layout_of
from ruda.dnn.convolution._geometry import check_strategy, resolve_options
from ruda.dnn.convolution._implicit_gemm import WEIGHT, plan_forward
from ruda.kernels import Runtime, Tensor, zeros
from ruda.kernels._skeletons.axes import Axes, Shape, ceil_div
from ruda.kernels._skeletons.gemm import Strided, panel_format
from ruda.kernels._tensor.creation import TensorLike, tensors
from ruda.kernels.dsl._arguments import array, index

_OPERATOR = "prepared convolution"


def _pack(weight: Tensor, groups: int) -> Tensor:
    """`[group, panel, *kernel, in_channel, out_channel]`, with zeros to fill each group's last panel."""
    outputs, inputs, *kernel = weight.shape
    outputs //= groups
    width, dtype = panel_format(weight.runtime, outputs, weight.dtype)
    packed = zeros((groups, ceil_div(outputs, width), *kernel, inputs, width), dtype, runtime=weight.runtime)
    target = packed.permute(0, 1, -1, -2, *range(2, 2 + len(kernel)))
    source = weight.reshape(groups, outputs, inputs, *kernel)
    whole, rest = divmod(outputs, width)
    if whole:
        target[:, :whole] = source[:, : whole * width].reshape(groups, whole, width, inputs, *kernel)
    if rest:
        target[:, whole, :rest] = source[:, whole * width :]
    return packed


def _panels(packed: Metadata) -> Strided:
    groups, panels, *kernel, inputs, width = packed.shape
    return Strided(
        array(WEIGHT, packed),
        batch=Axes.coarse((groups,), packed.strides[:1]),
        lines=Axes(Shape.of((panels, width)), (index(packed.strides[1]), 1)),
        step=width,
        taps=Axes.of((math.prod(kernel),), (inputs * width,)),
        panel=width,
    )


class PreparedConv:
    """A convolution with its own packed copy of the weights. `prepare_conv` makes one."""

    def __init__(self, weight: Tensor, bias: Tensor | None, options: ConvOptions, formula: AddThenActivate) -> None:
        self._packed = _pack(weight, options.groups)
        self._bias = None if bias is None else bias.copy()
        self._problem = (
            weight.shape,
            weight.dtype,
            self._packed._layout,
            layout_of(self._bias),
            options,
            formula,
        )

    def __call__(self, x: TensorLike, residual: TensorLike | None = None) -> Tensor:
        """`activation(conv(x) + bias + residual)`."""
        x, packed, residual = tensors(_OPERATOR, x=x, weight=self._packed, residual=residual)
        return _plan(x._runtime, x._layout, layout_of(residual), *self._problem)(x, packed, self._bias, residual)

    def __reduce__(self) -> Any:
        raise TypeError("a prepared convolution is packed for one device; pickle its weights and prepare them again")


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, x: Metadata, residual: Metadata | None, weight_shape: tuple[int, ...], dtype: DType,
    packed: Metadata, bias: Metadata | None, options: ConvOptions, formula: AddThenActivate,
) -> Plan:  # fmt: skip
    float_type(_OPERATOR, weight=packed._replace(dtype=dtype), x=x, residual=residual)
    return plan_forward(runtime, _OPERATOR, x, _panels(packed), weight_shape, bias, residual, options, formula)


def prepare_conv(
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: Activation = None,
    strategy: str | None = None,
    precision: str = "strict",
) -> PreparedConv:
    """Pack a snapshot of `weight` and `bias`, of any rank, for many calls of `op(x, residual=None)`.

    The arguments are those of `conv2d`.

    >>> double = prepare_conv([[[2.0]]])
    >>> double([[[1.0, 2.0]]]).numpy()
    array([[[2., 4.]]], dtype=float32)
    """
    operator = "prepare_conv"
    check_precision(operator, precision)
    check_strategy(operator, hashable(strategy))
    weight, bias = tensors(operator, weight=weight, bias=bias)
    dtype = float_type(operator, weight=weight._layout, bias=layout_of(bias))
    geometry = hashable((stride, padding, dilation, groups))
    options = resolve_options(operator, weight.ndim - 2, weight._layout, layout_of(bias), *geometry)
    return PreparedConv(weight, bias, options, fused(operator, activation, dtype))
