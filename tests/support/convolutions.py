"""Every pass of a convolution, beside PyTorch's in float64."""

from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional as F

from ruda import dnn
from ruda.core import float32, float64
from tests.support.arrays import TOLERANCE, assert_close, exact, normal, on_device

FIRST, LAST = "contiguous", "channels_last"
PASSES = ("forward", "x", "weight")


def convolve(x, weight, bias=None, *, padding=0, **options):
    if not isinstance(padding, int | str):
        x, padding = F.pad(x, [side for pair in reversed(padding) for side in pair]), 0
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, padding=padding, **options)


def convolve_transposed(x, weight, bias=None, *, padding=0, output_padding=0, **options):
    """The whole result, cropped and lengthened, since PyTorch has no uneven padding."""
    rank = x.ndim - 2
    padding = [(padding, padding)] * rank if isinstance(padding, int) else padding
    extra = [output_padding] * rank if isinstance(output_padding, int) else output_padding
    result = getattr(F, f"conv_transpose{rank}d")(x, weight, **options)
    for axis, ((before, after), more) in enumerate(zip(padding, extra, strict=True), 2):
        longer = F.pad(result, [0, 0] * (rank + 1 - axis) + [0, more])
        result = longer.narrow(axis, before, longer.shape[axis] - before - after)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def assert_within_windows(tensor, expected, magnitudes):
    """NaNs and infinities match, and each other output is within 1e-4 of its `magnitudes`, the sum of its |terms|."""
    got, expected = tensor.numpy().astype(float64), np.asarray(expected)
    with np.errstate(over="ignore"):
        rounded = expected.astype(tensor.dtype).astype(float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(np.where(np.isfinite(got), 0, got), np.where(finite, 0, rounded))
    bounds = 10 * TOLERANCE[tensor.dtype] * np.asarray(magnitudes)[finite]
    errors = abs(got[finite] - expected[finite])
    assert (errors <= bounds).all(), f"{(errors > bounds).sum()} outputs are off, by up to {(errors - bounds).max()}"


class Problem(NamedTuple):
    x: tuple
    weight: tuple
    options: dict
    transposed: bool = False

    def operator(self, which="forward"):
        suffix = "" if which == "forward" else f"_{which}_backward"
        return getattr(dnn, f"conv{'_transpose' * self.transposed}{len(self.x) - 2}d{suffix}")

    def check(self, rng, which="forward", strategy=None, layouts=(LAST, LAST, LAST), dtype=float32, tf32=False):
        """`layouts` are those of x, the weight and the gradient."""
        x, weight = normal(rng, *self.x, dtype=dtype), normal(rng, *self.weight, dtype=dtype)
        outputs = self.weight[1] * self.options.get("groups", 1) if self.transposed else self.weight[0]
        bias = normal(rng, outputs, dtype=float64 if dtype == float64 else float32)
        leaves = {"x": exact(x).requires_grad_(), "weight": exact(weight).requires_grad_()}
        expected = (convolve_transposed if self.transposed else convolve)(*leaves.values(), exact(bias), **self.options)
        last = bias
        if which != "forward":
            grad = normal(rng, *expected.shape, dtype=dtype)
            (expected,), last = torch.autograd.grad(expected, leaves[which], exact(grad)), on_device(grad, layouts[2])
        options = {"strategy": strategy, "precision": "tf32" if tf32 else "strict", **self.options}
        result = self.operator(which)(*map(on_device, (x, weight), layouts), last, **options)
        assert_close(result, expected.detach(), dtype, tf32)
        return result

    def operands(self, rng, dtype=float32):
        """x, the weight and the gradient, by name."""
        x, weight = normal(rng, *self.x, dtype=dtype), normal(rng, *self.weight, dtype=dtype)
        shape = self._expected("forward", x, weight, None).shape
        return {"x": x, "weight": weight, "grad": normal(rng, *shape, dtype=dtype)}

    def _expected(self, which, x, weight, grad):
        leaves = {"x": exact(x).requires_grad_(), "weight": exact(weight).requires_grad_()}
        result = (convolve_transposed if self.transposed else convolve)(*leaves.values(), **self.options)
        return result.detach() if which == "forward" else torch.autograd.grad(result, leaves[which], exact(grad))[0]

    def check_windows(self, operands, which="forward", strategy=None, layout=LAST):
        """Each output follows from its own window. `which` may also be "prepared"."""
        x, weight, grad = (on_device(each, layout) for each in operands.values())
        if which == "prepared":
            which, result = "forward", dnn.prepare_conv(weight, strategy=strategy, **self.options)(x)
        else:
            last = None if which == "forward" else grad
            result = self.operator(which)(x, weight, last, strategy=strategy, **self.options)
        magnitudes = self._expected(which, *map(abs, operands.values()))
        assert_within_windows(result, self._expected(which, *operands.values()), magnitudes)


@st.composite
def problems(draw, transposed=False, winograd=False, depthwise=False):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([4, 5, 19] if depthwise else [1, 1, 2, 3]))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    kernel, dilation, padding = each(1, 5 - rank), each(1, 2), tuple(zip(each(0, 2), each(0, 2), strict=True))
    stride = each(1, 3)
    if winograd:
        last = draw(st.sampled_from([(3, 3), (3, 3), (1, 3), (3, 1)])) if rank > 1 else (3,)
        kernel, stride = kernel[:-2] + last, (1,) * rank
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    slack = [d * (k - 1) + 1 - sum(p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    least = [max(2 - room if transposed else room, 1) for room in slack]
    size = [low + extra for low, extra in zip(least, each(0, (20, 9, 2)[rank - 1]), strict=True)]
    inputs = draw(st.sampled_from([1, 1, 2, 4] if depthwise else [1, 3, 4, 17]))
    outputs = draw(st.sampled_from([1, 1, 2, 4] if depthwise else [1, 2, 8, 19]))
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, n - 1)) for n in map(max, stride, dilation))
    return Problem((draw(st.integers(1, 2)), groups * inputs, *size), weight + kernel, options, transposed)
