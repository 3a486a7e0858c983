"""A forward convolution as one product: output positions by output channels, for each group."""

import math

from ruda.core import ConvOptions, Metadata, ShapeError
from ruda.core._metadata import image_like
from ruda.dnn._gemm.fusion import AddThenActivate
from ruda.dnn._operands import Plan
from ruda.dnn.convolution._geometry import output_shape
from ruda.kernels import Runtime
from ruda.kernels._skeletons.axes import Axes, stride_of
from ruda.kernels._skeletons.gemm import Epilogue, Patches, Placement, Product, Slide, Strided, View, plan_gemm
from ruda.kernels.dsl._arguments import array, size

X, WEIGHT, BIAS, RESIDUAL, OUT = range(5)


def _groups(channels: int, stride: int, groups: int) -> Axes:
    return Axes.coarse((groups,), (channels // groups * stride,))


def _positions(image: Metadata) -> Axes:
    return Axes.of((image.shape[0], *image.shape[2:]), (image.strides[0], *image.strides[2:]))


def _placement(place: int, image: Metadata, groups: int) -> Placement:
    channels, stride = image.shape[1], image.strides[1]
    columns = Axes.of((channels // groups,), (stride,))
    return Placement(array(place, image), _groups(channels, stride, groups), _positions(image), columns)


def filters(weight: Metadata, groups: int) -> Strided:
    """`[out_channels, in_channels, *kernel]` as it lies: a line for each output channel."""
    (outputs, inputs, *kernel), (line, step, *taps) = weight.shape, weight.strides
    return Strided(
        array(WEIGHT, weight),
        batch=_groups(outputs, line, groups),
        lines=Axes.of((outputs // groups,), (line,)),
        step=stride_of(step if inputs > 1 else 1),
        taps=Axes.of(kernel, taps),
    )


def _patches(x: Metadata, kernel: tuple[int, ...], outputs: tuple[int, ...], options: ConvOptions) -> View:
    if max(kernel) > 1 or any(map(any, options.padding)):
        return Patches.of(
            X,
            x,
            kernel,
            outputs,
            [Slide(s, p[0], d) for s, p, d in zip(options.stride, options.padding, options.dilation, strict=True)],
            options.groups,
        )
    sample, channel, *spatial = x.strides
    lines = Axes.of((x.shape[0], *outputs), (sample, *map(int.__mul__, spatial, options.stride)))
    step = stride_of(channel if x.shape[1] > options.groups else 1)
    return Strided(array(X, x), _groups(x.shape[1], channel, options.groups), lines, step)


def plan_forward(
    runtime: Runtime, operator: str, x: Metadata, weights: Strided, weight_shape: tuple[int, ...],
    bias: Metadata | None, residual: Metadata | None, options: ConvOptions, formula: AddThenActivate,
) -> Plan:  # fmt: skip
    out = image_like(x, output_shape(operator, x, weight_shape, options))
    (channels, run), kernel, groups = weight_shape[:2], weight_shape[2:], options.groups
    addends = []
    if bias is not None:
        per_channel = bias._replace(shape=out.shape, strides=(0, *bias.strides, *[0] * len(kernel)))
        addends.append(_placement(BIAS, per_channel, groups))
    if residual is not None:
        if residual.shape != out.shape:
            raise ShapeError(f"{operator}: residual must have the result's shape {out.shape}, got {residual.shape}")
        addends.append(_placement(RESIDUAL, residual, groups))
    product = Product(
        left=_patches(x, kernel, out.shape[2:], options),
        right=weights,
        epilogue=Epilogue(_placement(OUT, out, groups), tuple(addends), formula),
        batches=size(groups),
        rows=size(out.shape[0] * math.prod(out.shape[2:])),
        columns=size(channels // groups),
        run=size(run),
        taps=math.prod(kernel),
    )
    return Plan(runtime, out, plan_gemm(runtime, product))
