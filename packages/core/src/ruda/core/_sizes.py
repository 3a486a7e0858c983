"""Output sizes along one axis. A `padding` is an int, or a pair `(before, after)`."""

from collections.abc import Sequence
from numbers import Integral

from ruda.core._errors import OptionError, ShapeError
from ruda.core.arguments import as_count, padding_pair


def _slack(kernel: int, stride: int, padding: int | Sequence[int], dilation: int, rule: str, **sizes: int) -> int:
    """The total padding less the span of the dilated kernel. `sizes` are only checked."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 0:
            raise OptionError(f"{rule}: {name} must be an integer of at least 0, got {size!r}")
    as_count(stride, 1, rule, "stride")
    span = as_count(dilation, 1, rule, "dilation") * (as_count(kernel, 1, rule, "kernel") - 1) + 1
    return sum(padding_pair(padding, rule)) - span


def conv_output_size(kernel: int, stride: int, padding: int | Sequence[int], dilation: int, size_in: int) -> int:
    """How many times the kernel fits into the padded input; 0 if it never does."""
    slack = _slack(kernel, stride, padding, dilation, "conv_output_size", size_in=size_in)
    return max((size_in + slack) // stride + 1, 0)


def conv_transpose_output_size(
    kernel: int, stride: int, padding: int | Sequence[int], output_padding: int, dilation: int, size_in: int
) -> int:
    """The length that a transposed convolution gives; 0 if the padding crops all of it."""
    slack = _slack(
        kernel, stride, padding, dilation, "conv_transpose_output_size", size_in=size_in, output_padding=output_padding
    )
    return max((size_in - 1) * stride - slack + output_padding, 0)


def pool_output_size(
    kernel: int, stride: int, padding: int | Sequence[int], dilation: int, size_in: int, ceil_mode: bool = False
) -> int:
    """The number of windows. `ceil_mode` keeps a partial last one, unless it starts in the padding."""
    room = _slack(kernel, stride, padding, dilation, "pool_output_size", size_in=size_in) + size_in
    windows = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (windows - 1) * stride >= size_in + padding_pair(padding, "pool_output_size")[0]:
        windows -= 1
    return max(windows, 0)


def calculate_padding_out(
    kernel: int, stride: int, padding: int | Sequence[int], dilation: int, size_in: int, size_out: int
) -> int:
    """The output padding with which a transposed convolution of `size_out` elements restores `size_in`.

    >>> calculate_padding_out(3, 2, 1, 1, size_in=8, size_out=4)
    1
    """
    slack = _slack(kernel, stride, padding, dilation, "calculate_padding_out", size_in=size_in, size_out=size_out)
    extra = size_in + slack - (size_out - 1) * stride
    if size_out < 1 or not 0 <= extra < max(stride, dilation):
        expected = conv_output_size(kernel, stride, padding, dilation, size_in)
        raise ShapeError(
            f"calculate_padding_out: this convolution turns size_in={size_in} into {expected}, not size_out={size_out}"
        )
    return extra
