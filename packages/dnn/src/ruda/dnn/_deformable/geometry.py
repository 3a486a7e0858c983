"""Checks a deformable convolution's operands, and describes where its filter lies on the image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ruda.core import Metadata, ShapeError
from ruda.dnn._operands import check_image, float_type
from ruda.dnn.convolution._geometry import output_shape, resolve_options
from ruda.kernels.plan import Ref


class Geometry(NamedTuple):
    """Before its offset, tap `k` of output `p` samples the image at `p * stride - before + k * dilation`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    offset_groups: int
    out_shape: tuple[int, ...]

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def origin(self, position: Sequence[int], pixel: Sequence[int]) -> tuple[int, ...]:
        """Where the first tap of an output position lies, counted from a pixel."""
        return tuple(p * s - b - at for p, s, b, at in zip(position, self.stride, self.before, pixel, strict=True))


def _weight_groups(operator: str, x: Metadata, weight: Metadata) -> int:
    if weight.ndim != 4 or x.shape[1] == weight.shape[1]:
        return 1
    channels, each = x.shape[1], weight.shape[1]
    if not channels or not each or channels % each:
        raise ShapeError(
            f"{operator}: weight expects {each} input channels for each group (shape {weight.shape}) "
            f"but x has {channels}, which is not a whole number of groups"
        )
    return channels // each


def _offset_groups(operator: str, x: Metadata, offset: Metadata, taps: int, out: tuple[int, ...]) -> int:
    groups, extra = divmod(offset.shape[1], 2 * taps) if offset.ndim == 4 else (0, 0)
    if not groups or extra or (offset.shape[0], *offset.shape[2:]) != (out[0], *out[2:]):
        raise ShapeError(
            f"{operator}: offset must have shape ({out[0]}, offset_groups * {2 * taps}, {out[2]}, {out[3]}), "
            f"a (dy, dx) pair for each of {taps} taps at each output position; got {offset.shape}"
        )
    if x.shape[1] % groups:
        raise ShapeError(
            f"{operator}: offset has {groups} groups (shape {offset.shape}), "
            f"which must divide the {x.shape[1]} channels of x"
        )
    return groups


def resolve(
    operator: str, x: Ref, offset: Ref, weight: Ref, mask: Ref | None, bias: Ref | None, window: Sequence[Any]
) -> Geometry:
    """Check the operands against each other, and against the `window`: stride, padding and dilation as given."""
    stride, padding, dilation = window
    float_type(operator, x=x, offset=offset, weight=weight, mask=mask, bias=bias)
    check_image(operator, x, 2)
    groups = _weight_groups(operator, x, weight)
    checked = resolve_options(operator, 2, weight, bias, stride, padding, dilation, groups)
    out = output_shape(operator, x, weight.shape, checked)
    taps = weight.shape[2] * weight.shape[3]
    offset_groups = _offset_groups(operator, x, offset, taps, out)
    wanted = (out[0], offset_groups * taps, *out[2:])
    if mask is not None and mask.shape != wanted:
        raise ShapeError(f"{operator}: mask must have shape {wanted}, one value for each offset pair; got {mask.shape}")
    before = tuple(before for before, _ in checked.padding)
    return Geometry(weight.shape[2:], checked.stride, before, checked.dilation, groups, offset_groups, out)
