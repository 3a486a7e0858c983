"""`deform_conv2d`."""

import functools
from typing import Any

from ruda.core import Metadata
from ruda.core.arguments import Padding, PerAxis
from ruda.core.metadata import image_like
from ruda.dnn._deformable.blocks import Blocks, Operands
from ruda.dnn._deformable.geometry import resolve
from ruda.dnn._deformable.products import plan_output
from ruda.dnn._gemm.method import check_precision
from ruda.dnn._operands import PLANS, Plan, hashable, layout_of
from ruda.dnn._script import Part, Script
from ruda.kernels import Runtime, Tensor, TensorLike, tensors

_OPERATOR = "deform_conv2d"
X, OFFSET, WEIGHT, MASK, BIAS, RESULT = range(6)


def deform_conv2d(
    x: TensorLike,
    offset: TensorLike,
    weight: TensorLike,
    mask: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    precision: str = "strict",
) -> Tensor:
    """A convolution whose taps sample `x` bilinearly at `offset` from their places, scaled by `mask`.

    `x` is `[N, C, H, W]`, `weight` is `[O, C / groups, kh, kw]` and `bias` is `[O]`. For a result of
    `[N, O, h, w]`, `offset` is `[N, offset_groups * kh * kw * 2, h, w]`, in `(dy, dx)` pairs, and `mask` is
    `[N, offset_groups * kh * kw, h, w]`. Outside its edges `x` is zero.

    >>> half_a_pixel_right = [[[[0.0, 0.0]], [[0.5, 0.5]]]]
    >>> deform_conv2d([[[[2.0, 4.0]]]], half_a_pixel_right, [[[[1.0]]]]).numpy().tolist()
    [[[[3.0, 2.0]]]]
    """
    check_precision(_OPERATOR, precision)
    x, offset, weight, mask, bias = tensors(_OPERATOR, x=x, offset=offset, weight=weight, mask=mask, bias=bias)
    options = hashable((stride, padding, dilation))
    plan = _plan(x._runtime, x._layout, offset._layout, weight._layout, layout_of(mask), layout_of(bias), options)
    return plan(x, offset, weight, mask, bias)


@functools.lru_cache(maxsize=PLANS)
def _plan(
    runtime: Runtime, x: Metadata, offset: Metadata, weight: Metadata, mask: Metadata | None, bias: Metadata | None,
    options: tuple[Any, ...],
) -> Plan:  # fmt: skip
    geometry = resolve(_OPERATOR, x, offset, weight, mask, bias, options)
    out, groups = Part(RESULT, image_like(x, geometry.out_shape)), geometry.groups
    runtime._check_size(_OPERATOR, out.layout)
    addend = bias and Part(BIAS, bias._replace(shape=out.shape, strides=(0, *bias.strides, 0, 0)))
    script = Script(runtime, RESULT + 1)
    if x.size and out.layout.size:
        operands = Operands(
            geometry, Part(X, x), Part(OFFSET, offset), mask and Part(MASK, mask),
            Part(WEIGHT, weight).grouped(0, groups), out.grouped(1, groups),
        )  # fmt: skip
        _convolve(script, operands, addend and addend.grouped(1, groups))
    elif addend:
        script.copy(out, addend)
    else:
        script.clear(out)
    return Plan(runtime, out.layout, script.step())


def _convolve(script: Script, operands: Operands, bias: Part | None) -> None:
    blocks = Blocks(script, operands)
    weight = blocks.weight()
    for images, covering in blocks:
        pixels = blocks.pixels(images)
        for block in covering:
            blocks.interpolate(block, pixels, fills=True)
            out, addend = (part and part.cut((0, 3, 4), block) for part in (operands.result, bias))
            script.add(plan_output, blocks.columns(block), weight, out, addend)
