"""Random operands in awkward layouts, and comparison with a float64 reference."""

import numpy as np
import torch
from hypothesis import strategies as st

from ruda.core import bfloat16, float16, float32, float64
from ruda.kernels import asarray
from tests.support.single_precision import supported

FLOATS = (float32, float16, bfloat16, float64)
TOLERANCE = {float32: 1e-5, float16: 1e-3, bfloat16: 8e-3, float64: 1e-12}
TF32_TOLERANCE = 1e-3
LAYOUTS = ("contiguous", "channels_last", "reversed_axes", "sliced", "flipped", "offset")

floats = st.sampled_from(FLOATS).map(supported)
layouts = st.sampled_from(LAYOUTS)
seeds = st.integers(0, 2**16).map(np.random.default_rng)


def normal(rng, *shape, dtype=float32):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def exact(host):
    """A host array as a float64 PyTorch tensor."""
    return None if host is None else torch.from_numpy(np.array(host, np.float64))


def differentiated(function, rng, *operands):
    """PyTorch's result in float64, a random gradient for it in the first operand's type, and the operands' own."""
    leaves = [exact(operand).requires_grad_() for operand in operands]
    result = function(*leaves)
    grad = normal(rng, *result.shape, dtype=operands[0].dtype)
    return result.detach().numpy(), grad, torch.autograd.grad(result, leaves, exact(grad))


def on_device(host, layout="contiguous"):
    """A tensor with the values of `host`. Whatever lies in the gaps of a view is NaN, or all ones."""
    host = np.asarray(host)
    rank = host.ndim
    if layout in ("channels_last", "reversed_axes") and rank > 1:
        order = (0, *range(2, rank), 1) if layout == "channels_last" else tuple(reversed(range(rank)))
        return asarray(host.transpose(order).copy()).permute(np.argsort(order).tolist())
    if layout == "flipped" and rank:
        return asarray(np.flip(host).copy())[(slice(None, None, -1),) * rank]
    if layout == "sliced" and rank:
        shape, key = [n + 2 for n in host.shape[:-1]], [slice(1, -1)] * (rank - 1)
        shape, key = (*shape, 2 * host.shape[-1] + 1), (*key, slice(1, None, 2))
        around = np.full(np.prod(shape) * host.itemsize, 0xFF, np.uint8).view(host.dtype).reshape(shape)
        around[key] = host
        return asarray(around)[key]
    if layout == "offset":
        return asarray(np.concatenate([np.ones(1, host.dtype), host.ravel()]))[1:].reshape(host.shape)
    return asarray(host.copy())


def assert_close(tensor, expected, dtype=float32, tf32=False):
    """The relative error in the 2-norm is within what the API promises for `dtype`."""
    expected = np.asarray(expected, np.float64)
    assert (tensor.shape, tensor.dtype) == (expected.shape, dtype)
    error = np.linalg.norm(tensor.numpy().astype(np.float64) - expected)
    assert error <= (TF32_TOLERANCE if tf32 and dtype == float32 else TOLERANCE[dtype]) * np.linalg.norm(expected)


def assert_same(tensor, expected):
    expected = np.asarray(expected)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    got = tensor.numpy()
    if expected.dtype == bfloat16:
        got, expected = got.astype(float32), expected.astype(float32)
    np.testing.assert_array_equal(got, expected)


def is_channels_last(tensor):
    return tensor.strides[1] == 1 and tensor.strides[-1] == tensor.shape[1]
