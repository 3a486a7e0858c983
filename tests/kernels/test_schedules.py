"""The choices that other devices would make, run on this one."""

import numpy as np
import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import float16, float32, int64
from ruda.kernels.dsl import _kernel
from ruda.kernels.skeletons.gemm import gpu_tiling
from tests.support.arrays import assert_close, exact, normal, on_device
from tests.support.runtimes import twin

pytestmark = pytest.mark.large


def check_a_small_network(rng, layout="channels_last"):
    x, weight, classifier = normal(rng, 2, 40, 12, 11), normal(rng, 36, 40, 3, 3) / 19, normal(rng, 50, 36)
    expected = F.max_pool2d(F.conv2d(exact(x), exact(weight), padding=1).relu(), 3, 2, 1)
    expected = F.softmax(F.linear(expected.mean((2, 3)), exact(classifier)), 1)
    y = dnn.max_pool2d(dnn.conv2d(on_device(x, layout), weight, padding=1, activation="relu"), 3, stride=2, padding=1)
    assert_close(dnn.softmax(dnn.linear(dnn.adaptive_avg_pool2d(y * 1.0, 1).reshape(2, -1), classifier)), expected)


@pytest.mark.parametrize(
    ("vector_bytes", "vector_registers", "local_bytes", "compute_units", "layout"),
    [(32, 16, 2**18, 12, "channels_last"), (32, 16, 2**15, 3, "contiguous"), (16, 32, 2**15, 64, "channels_last")],
    ids=["AVX2", "AVX2 with little local memory", "NEON"],
)
def test_the_cpu_schedule_follows_the_device(
    vector_bytes, vector_registers, local_bytes, compute_units, layout, runtime, rng
):
    limits = {"vector_bytes": vector_bytes, "vector_registers": vector_registers, "compute_units": compute_units}
    with rk.use(twin(runtime, "cpu", local_bytes=min(local_bytes, runtime.limits.local_bytes), **limits)):
        check_a_small_network(rng, layout)


def test_indices_can_be_64_bit(runtime, rng, monkeypatch):
    monkeypatch.setattr(_kernel, "NARROW_INDEX_LIMIT", 0)
    with rk.use(twin(runtime)) as wide:
        check_a_small_network(rng)
    assert all(any(scalar.type.dtype == int64 for scalar in function.scalars) for function in wide._programs)


@pytest.mark.gpu_schedule
@pytest.mark.parametrize("tile", gpu_tiling.TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
@pytest.mark.parametrize(
    ("dtype", "layout", "parts"), [(float32, "contiguous", 1), (float16, "reversed_axes", 3)], ids=str
)
def test_every_gpu_tile(tile, dtype, layout, parts, runtime, rng, monkeypatch):
    monkeypatch.setattr(gpu_tiling, "_choose", lambda *_: (tile, parts))
    a, b = normal(rng, 152, 104, dtype=dtype), normal(rng, 104, 136, dtype=dtype)
    with rk.use(twin(runtime, "gpu")):
        assert_close(dnn.matmul(on_device(a, layout), on_device(b, layout)), exact(a) @ exact(b), dtype)


def test_padding_too_wide_for_32_bit_offsets():
    result = dnn.conv2d(np.ones((1, 2, 2, 2), float32), np.ones((1, 2, 1, 1), float32), stride=2**31, padding=2**31)
    assert result.numpy().tolist() == [[[[0, 0, 0], [0, 2, 0], [0, 0, 0]]]]
