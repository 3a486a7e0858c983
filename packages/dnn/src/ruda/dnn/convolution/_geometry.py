"""Checks a convolution's shapes and options, and works out its result's shape."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeAlias

from ruda.core import (
    ConvOptions,
    ConvTransposeOptions,
    Metadata,
    OptionError,
    ShapeError,
    conv_output_size,
    conv_transpose_output_size,
)
from ruda.core.arguments import same_padding
from ruda.dnn._gemm.method import Method, method_of
from ruda.dnn._operands import check_image
from ruda.kernels.skeletons.gemm import Slide

# A call's options, unchecked, in one flat tuple, which makes the quickest key: the rank, then the geometry, then the
# strategy and the precision. With a rank of None, the geometry is one `ConvOptions` or `ConvTransposeOptions`.
Given: TypeAlias = tuple[Any, ...]


def taken_apart(operator: str, given: Given, transposed: bool = False) -> tuple[int | None, list[Any], Method]:
    """The rank, the arguments of the class of options in their order, and the method."""
    rank, *geometry, strategy, precision = given
    if rank is None:
        (options,), kind = geometry, ConvTransposeOptions if transposed else ConvOptions
        if not isinstance(options, kind):
            raise OptionError(f"{operator}: options must be a ruda.core.{kind.__name__}, got {options!r}")
        geometry = [getattr(options, field.name) for field in dataclasses.fields(options)]
    return rank, geometry, method_of(operator, strategy, precision)


class Convolution(NamedTuple):
    """A call that has been checked. `shape` is that of the convolution's result."""

    groups: int
    slides: tuple[Slide, ...]
    shape: tuple[int, ...]
    method: Method

    @staticmethod
    def of(
        operator: str, given: Given, x: Metadata, weight: Metadata, bias: Metadata | None, transposed: bool = False
    ) -> Convolution:
        rank, geometry, method = taken_apart(operator, given, transposed)
        if rank is None:
            rank = weight.ndim - 2
        else:
            check_image(operator, x, rank)
        options: ConvOptions | ConvTransposeOptions
        if transposed:
            _check_weight(operator, rank, weight, "in_channels, out_channels")
            options = ConvTransposeOptions.for_rank(rank, operator, *geometry)
            _check_channels(operator, weight, options.groups, "input", bias, weight.shape[1] * options.groups)
            shape = _transposed_output_shape(operator, x, weight.shape, options)
        else:
            options = resolve_options(operator, rank, weight, bias, *geometry)
            shape = output_shape(operator, x, weight.shape, options)
        slides = map(Slide, options.stride, (before for before, _ in options.padding), options.dilation)
        return Convolution(options.groups, tuple(slides), shape, method)


def _check_weight(operator: str, rank: int, weight: Metadata, channels: str) -> None:
    if weight.ndim != rank + 2 or rank < 1:
        raise ShapeError(
            f"{operator}: weight must have {max(rank, 1) + 2} axes, [{channels} / groups, *kernel], "
            f"but its shape is {weight.shape}"
        )
    if 0 in weight.shape[2:]:
        raise ShapeError(f"{operator}: weight has shape {weight.shape}, and its kernel sizes must be at least 1")


def _check_channels(
    operator: str, weight: Metadata, groups: int, kind: str, bias: Metadata | None, outputs: int
) -> None:
    if weight.shape[0] % groups:
        raise ShapeError(
            f"{operator}: groups={groups} must divide the {weight.shape[0]} {kind} channels "
            f"of weight (shape {weight.shape})"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(f"{operator}: bias must have shape {(outputs,)} to match weight, got {bias.shape}")


def resolve_options(operator: str, rank: int, weight: Metadata, bias: Metadata | None, *geometry: Any) -> ConvOptions:
    """Check what does not depend on the input, and give the options with an entry for each axis."""
    stride, padding, dilation, groups = geometry
    _check_weight(operator, rank, weight, "out_channels, in_channels")
    named = isinstance(padding, str)
    if named and padding not in ("same", "valid"):
        raise OptionError(f'{operator}: padding must be "same", "valid" or integers, got {padding!r}')
    options = ConvOptions.for_rank(rank, operator, stride, 0 if named else padding, dilation, groups)
    if padding == "same":
        if max(options.stride) > 1:
            raise OptionError(
                f'{operator}: padding="same" needs a stride of 1, got {stride}; give the padding in numbers'
            )
        pairs = tuple(map(same_padding, weight.shape[2:], options.dilation))
        options = ConvOptions(options.stride, pairs, options.dilation, options.groups)
    _check_channels(operator, weight, options.groups, "output", bias, weight.shape[0])
    return options


def output_shape(operator: str, x: Metadata, weight: tuple[int, ...], options: ConvOptions) -> tuple[int, ...]:
    check_image(operator, x, len(weight) - 2)
    if x.shape[1] != weight[1] * options.groups:
        raise ShapeError(
            f"{operator}: weight expects {weight[1] * options.groups} input channels "
            f"(shape {weight}, groups={options.groups}) but x has {x.shape[1]}"
        )
    sizes = tuple(map(conv_output_size, weight[2:], options.stride, options.padding, options.dilation, x.shape[2:]))
    if 0 in sizes:
        raise ShapeError(
            f"{operator}: the kernel {weight[2:]} with dilation {options.dilation} is larger than x, "
            f"{x.shape[2:]} with padding {options.padding}; pad more or use a smaller kernel"
        )
    return (x.shape[0], weight[0], *sizes)


def _transposed_output_shape(
    operator: str, x: Metadata, weight: tuple[int, ...], options: ConvTransposeOptions
) -> tuple[int, ...]:
    check_image(operator, x, len(weight) - 2)
    if x.shape[1] != weight[0]:
        raise ShapeError(
            f"{operator}: weight expects {weight[0]} input channels (shape {weight}) but x has {x.shape[1]}"
        )
    geometry = options.stride, options.padding, options.output_padding, options.dilation
    sizes = tuple(map(conv_transpose_output_size, weight[2:], *geometry, x.shape[2:]))
    if 0 in sizes:
        raise ShapeError(
            f"{operator}: padding {options.padding} crops the whole result, for x of size {x.shape[2:]} and the "
            f"kernel {weight[2:]}; pad less"
        )
    return (x.shape[0], weight[1] * options.groups, *sizes)


def check_result_shape(operator: str, name: str, given: Metadata | None, shape: tuple[int, ...]) -> None:
    if given is not None and given.shape != shape:
        raise ShapeError(f"{operator}: {name} must have the result's shape {shape}, got {given.shape}")
