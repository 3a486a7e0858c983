"""The kernels for a few rows: thin products, and attention on a static cache."""

import numpy as np
import pytest
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import bfloat16, float16, float32, float64
from tests.support import nvrtc, references
from tests.support.arrays import assert_close, exact, normal, on_device
from tests.support.runtimes import Planner

WEIGHTS = pytest.mark.parametrize("layout", ["contiguous", "reversed_axes"])


@WEIGHTS
@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"), [(1, 200, 72, bfloat16), (3, 67, 37, float32), (7, 136, 40, float16)], ids=str
)
def test_a_thin_layer_is_one_launch_with_its_epilogue(m, k, n, dtype, layout, rng, runtime):
    hosts = normal(rng, m, k, dtype=dtype), normal(rng, n, k, dtype=dtype), normal(rng, n, dtype=dtype)
    x, weight, bias = rk.asarray(hosts[0]), on_device(hosts[1], layout), rk.asarray(hosts[2])
    before = runtime.stats().launches
    result = dnn.linear(x, weight, bias, activation="relu")
    assert runtime.stats().launches == before + 1
    assert_close(result, F.relu(F.linear(*map(exact, hosts))), dtype)


@WEIGHTS
def test_a_nan_reaches_only_its_row_or_column_of_a_batch_of_thin_products(layout, rng):
    a, b = normal(rng, 2, 3, 68), normal(rng, 2, 36, 68)
    a[0, 2, -1], b[1, -1, -1] = np.nan, np.inf
    weights = rk.asarray(b).swapaxes(1, 2) if layout == "contiguous" else rk.asarray(b.swapaxes(1, 2).copy())
    expected = a.astype(float64) @ b.astype(float64).swapaxes(1, 2)
    np.testing.assert_allclose(dnn.matmul(a, weights).numpy(), expected, atol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize(
    ("heads", "queries", "width", "dtype", "as_bias"),
    [(3, 1, 64, float32, False), (1, 1, 40, bfloat16, True), (2, 4, 24, float16, False)],
    ids=str,
)
def test_the_hidden_part_of_a_static_cache_may_hold_anything(heads, queries, width, dtype, as_bias, rng, runtime):
    shapes = (3, 2 * heads, queries, width), (3, 2, 500, width), (3, 2, 500, width)
    query, key, value = (normal(rng, *shape, dtype=dtype) for shape in shapes)
    # One sample has a prefix, one has a window with its first keys kept, and one has nothing.
    keys, last = np.arange(500), np.arange(queries)[:, None]
    mask = np.stack([keys <= 62 + last, (keys < 3) | ((keys > 400) & (keys <= 496 + last)), keys < 0 * last])[:, None]
    expected = references.attention(*map(exact, (query, key, value)), mask, None)
    unused = np.broadcast_to(~mask.any(2), key.shape[:-1])
    key[unused], value[unused] = np.inf, np.nan
    option = {"attn_bias": np.where(mask, 0, -np.inf).astype(dtype)} if as_bias else {"attn_mask": mask}
    assert_close(dnn.attention(query, key, value, **option), expected, dtype)
    before = runtime.stats().launches
    dnn.attention(query, key, value, **option)
    assert runtime.stats().launches == before + 1


@pytest.mark.parametrize(
    ("key_axis", "value_axis", "overwrites", "launches"),
    [(1, 1, False, 1), (0, 0, False, 3), (1, 0, False, 3), (1, 1, True, 4)],
)
def test_jit_drops_the_copies_that_only_repeat_each_head(key_axis, value_axis, overwrites, launches, rng, runtime):
    @rk.jit
    def attend(query, key, value):
        pairs = (key, key_axis), (value, value_axis)
        repeated = [(x[:, None] if axis else x[None]).expand(2, 2, 9, 8).reshape(4, 9, 8) for x, axis in pairs]
        if overwrites:
            key[0, 0] = 7
        return dnn.attention(query, *repeated)

    query, key, value = normal(rng, 4, 1, 8), normal(rng, 2, 9, 8), normal(rng, 2, 9, 8)
    repeated = (x[[0, 0, 1, 1] if axis else [0, 1, 0, 1]] for x, axis in ((key, key_axis), (value, value_axis)))
    operands, before = list(map(rk.asarray, (query, key, value))), runtime.stats().launches
    result = attend(*operands)
    assert_close(result, references.attention(*map(exact, (query, *repeated)), None, None))
    assert runtime.stats().launches - before <= launches


@pytest.mark.nvrtc
@pytest.mark.parametrize(("rows", "dtype"), [(1, bfloat16), (8, float16), (4, float32)], ids=str)
def test_a_gpu_reads_weights_and_caches_in_vectors_and_does_not_spill(rows, dtype):
    with rk.use(Planner("gpu")) as planner:
        x, weight, cache = rk.empty((rows, 576), dtype), rk.empty((576, 576), dtype), rk.empty((3, 300, 64))
        dnn.matmul(x, weight), dnn.linear(x, weight)
        dnn.attention(rk.empty((3 * rows, 1, 64)), cache, cache, rk.empty((300,), bool))
    assert len(planner.functions) == 3
    for function in planner.functions:
        compiled = nvrtc.compile_for(function, "sm_90a")
        assert " 0 bytes stack frame, 0 bytes spill stores" in compiled.log
        assert compiled.ptx.count("ld.global.nc.v4") + compiled.ptx.count("ld.global.v4") >= 4
