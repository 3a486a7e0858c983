"""What PyTorch and NumPy lack, or get wrong, as explicit formulas in float64."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional as F

NO_PADDING = ((0, 0), (0, 0))


def attention(
    query, key, value, mask, bias, kept=1, *, scale=None, softcap=None, is_causal=False, causal_align="top_left"
):
    if query.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores if bias is None else scores + bias
    (queries, keys), seen = scores.shape[-2:], torch.ones(scores.shape, dtype=torch.bool)
    seen = seen.tril(0 if causal_align == "top_left" else keys - queries) if is_causal else seen
    seen = seen if mask is None else seen & torch.from_numpy(np.asarray(mask))
    scores = scores.masked_fill(~seen & seen.any(-1, keepdim=True), -math.inf)
    return (torch.softmax(scores, -1) * seen * kept) @ value


def _bilinear(x, down, across):
    """`x` is `[N, groups, C, H, W]`, and the coordinates are `[N, groups, 1, positions]`."""
    height, width = x.shape[-2:]
    total = 0
    for row, column in itertools.product((down.floor(), down.floor() + 1), (across.floor(), across.floor() + 1)):
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixel = torch.where(inside, row * width + column, 0).long().expand(-1, -1, x.shape[2], -1)
        share = torch.where(row > down, down - row + 1, row + 1 - down)
        share = share * torch.where(column > across, across - column + 1, column + 1 - across)
        total = total + share * torch.where(inside, x.flatten(3).gather(3, pixel), 0)
    return total


def deform_conv2d(x, offset, weight, mask, bias, stride=(1, 1), padding=NO_PADDING, dilation=(1, 1)):
    (batch, channels), kernel, size = x.shape[:2], weight.shape[2:], offset.shape[2:]
    offset = offset.reshape(batch, -1, *kernel, 2, *size)
    grid = torch.meshgrid(*map(torch.arange, (*kernel, *size)), indexing="ij")
    down, across = (
        (offset.select(4, a) + grid[a] * dilation[a] + grid[2 + a] * stride[a] - padding[a][0]).flatten(2)[:, :, None]
        for a in (0, 1)
    )
    samples = _bilinear(x.unflatten(1, (offset.shape[1], -1)), down, across)
    if mask is not None:
        samples = samples * mask.reshape(down.shape)
    columns = samples.reshape(batch, -1, *size)
    return F.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=channels // weight.shape[1])


def _nearest(length, count, mode):
    return np.eye(length)[(2 * np.arange(count) + (mode == "nearest-exact")) * length // (2 * count)]


def _lanczos(length, count, mode):
    distances = np.arange(length) - ((np.arange(count)[:, None] + 0.5) * length / count - 0.5)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (abs(distances) < 3)
    return weights / weights.sum(1, keepdims=True)


MATRICES = {"nearest": _nearest, "nearest-exact": _nearest, "lanczos3": _lanczos}


def applied(matrices, x):
    for matrix in matrices:
        x = np.tensordot(x.astype(float), matrix, (2, 1))
    return x


def philox_words(seed, first, count):
    """The stream's words, from Python's integers."""
    found = []
    for counter in range(first // 4, (first + count) // 4 + 1):
        state = [counter % 2**32, counter >> 32, 0, 0]
        for step in range(10):
            keys = [(key + step * by) % 2**32 for key, by in ((seed, 0x9E3779B9), (seed >> 32, 0xBB67AE85))]
            p, q = divmod(state[0] * 0xD2511F53, 2**32), divmod(state[2] * 0xCD9E8D57, 2**32)
            state = [q[0] ^ state[1] ^ keys[0], q[1], p[0] ^ state[3] ^ keys[1], p[1]]
        found += state
    return np.array(found[first % 4 :][:count], np.int64)
