"""The tilings that other vendors' limits choose give right results, on whatever device is here."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn
from ruda.core import bfloat16, float16, float32
from tests.support import references
from tests.support.arrays import assert_close, assert_same, exact, normal, on_device
from tests.support.convolutions import Problem
from tests.support.runtimes import ITEM_REGISTERS, twin

pytestmark = pytest.mark.gpu_schedule


@pytest.fixture
def on(runtime):
    """Switches to a GPU's registers, Apple's 32 KB of local memory, and one unit, which takes the largest tiles."""

    def switch(target):
        registers, local_bytes = ITEM_REGISTERS[target], min(runtime.limits.local_bytes, 2**15)
        return rk.use(twin(runtime, item_registers=registers, local_bytes=local_bytes, compute_units=1, capability=0))

    return switch


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "layout"),
    [
        (120, 44, 124, float16, "contiguous"),
        (124, 20, 120, bfloat16, "reversed_axes"),
        (61, 37, 125, float16, "contiguous"),
        (120, 37, 60, float16, "contiguous"),
        (13, 9, 127, float32, "contiguous"),
        (20, 0, 20, float32, "contiguous"),
    ],
    ids=str,
)
def test_products_that_load_without_branches(m, k, n, dtype, layout, on, rng):
    """They read an operand's first element in place of those past the end, which must leave no trace."""
    a, b = normal(rng, m, k, dtype=dtype), normal(rng, k, n, dtype=dtype)
    a[0, :1] = b[:1, 0] = np.nan
    with on("tgllp"):
        found = dnn.matmul(on_device(a, layout), on_device(b))
    assert_close(found[1:, 1:], (exact(a) @ exact(b))[1:, 1:], dtype)


@pytest.mark.parametrize(
    ("target", "which", "channels", "layout", "dtype"),
    [
        ("tgllp", "forward", 16, "contiguous", float16),
        ("tgllp", "forward", 12, "channels_last", float32),
        ("tgllp", "weight", 16, "contiguous", float32),
        ("gfx1030", "forward", 16, "contiguous", float16),
    ],
    ids=str,
)
def test_convolutions(target, which, channels, layout, dtype, on, rng):
    problem = Problem((2, channels, 15, 14), (60, channels, 3, 3), {"padding": 1, "stride": 2})
    with on(target):
        problem.check(rng, which, "implicit_gemm", (layout,) * 3, dtype)


@pytest.mark.parametrize(("target", "width", "dtype"), [("gfx1030", 96, float16), ("tgllp", 70, float32)], ids=str)
def test_attention_and_its_gradients(target, width, dtype, on, rng):
    hosts = [normal(rng, 1, length, width, dtype=dtype) for length in (100, 75, 75, 100)]
    leaves = [exact(host).requires_grad_() for host in hosts[:3]]
    expected = references.attention(*leaves, None, None, is_causal=True)
    expected.backward(exact(hosts[3]))
    with on(target):
        *operands, grad = map(on_device, hosts)
        output, stats = dnn.attention_with_stats(*operands, is_causal=True)
        gradients = dnn.attention_backward(*operands, grad, output, stats, is_causal=True)
    for found, wanted in zip((output, *gradients), (expected.detach(), *(x.grad for x in leaves)), strict=False):
        assert_close(found, wanted, dtype)


@pytest.mark.parametrize(("queries", "width"), [(8, 128), (3, 160), (70, 64)])
def test_what_a_mask_hides_changes_no_bit(queries, width, on, rng):
    query, key, value = (normal(rng, 1, length, width, dtype=float16) for length in (queries, 150, 150))
    mask, spoiled = np.arange(150) % 50 < 45, value.copy()
    spoiled[:, ~mask] = np.nan
    with on("tgllp"):
        clean, found = (dnn.attention(*map(on_device, (query, key, v, mask))) for v in (value, spoiled))
    assert_close(clean, references.attention(*map(exact, (query, key, value)), mask, None), float16)
    assert_same(found, clean.numpy())
