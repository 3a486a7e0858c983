"""Atomic updates of global and local memory."""

import dataclasses

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import DTypeError
from ruda.kernels import asarray
from ruda.kernels.dsl import atomic_add, atomic_max, atomic_min, barrier, global_id, kernel, local_array, local_id
from tests.support.arrays import assert_same


@kernel(checked=False)
def tally(x, bins, totals, tickets):
    i, own = global_id(), local_array(x.dtype, (1, 2))
    if local_id() == 0:
        own[0, 0], own[0, 1] = 0, 0
    barrier()
    atomic_add(own, (0, bins[i]), x[i])
    atomic_min(totals, (1, bins[i]), x[i])
    atomic_max(totals, (2, bins[i]), x[i])
    tickets[i] = atomic_add(totals, (3, 0), 1)
    barrier()
    if local_id() == 0:
        for j in range(2):
            atomic_add(totals, (0, j), own[0, j])


@pytest.mark.parametrize(
    ("dtype", "group"),
    [(dtype, 1) for dtype in (np.uint32, np.int64, np.float32)]
    + [(dtype, 16) for dtype in (np.int32, np.uint64, np.float32, np.float64)],
)
def test_no_update_is_lost(rng, dtype, group):
    scale = 2**33 if np.dtype(dtype).itemsize == 8 else 1
    x = (rng.integers(0 if np.dtype(dtype).kind == "u" else -99, 99, 256) * scale).astype(dtype)
    bins, expected = rng.integers(0, 2, 256, np.int32), np.full((4, 2), 50, dtype)
    totals, tickets = asarray(expected.T.copy()).T, rk.empty(256, dtype)
    tally.launch(asarray(x), asarray(bins), totals, tickets, grid=256 // group, group=group)
    for row, ufunc in zip(expected, (np.add, np.minimum, np.maximum), strict=False):
        ufunc.at(row, bins, x)
    expected[3, 0] += 256
    assert_same(totals, expected)
    np.testing.assert_array_equal(np.sort(tickets.numpy()), np.arange(50, 306))


def test_a_nan_stays():
    x, totals = np.float32([1, np.nan, 2, 3]), rk.zeros((4, 2))
    tally.launch(asarray(x), asarray(np.int32([0, 0, 0, 1])), totals, rk.empty(4), grid=4, group=1)
    assert_same(totals[:3], np.float32([[np.nan, 3], [np.nan, 0], [np.nan, 3]]))


@kernel
def count(total):
    atomic_add(total, 0, 1)


@pytest.mark.host
def test_an_atomic_is_a_write_of_a_replayed_graph():
    @rk.jit
    def counted(total):
        before = total * 2
        for _ in range(5):
            count.launch(total, grid=20_000, group=1)
        return before + total

    total = rk.zeros(1)
    assert [counted(total).item() for _ in range(3)] == [100_000, 400_000, 700_000]
    assert total.item() == 300_000


@pytest.mark.host
def test_a_device_without_wide_atomics_says_so(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "limits", dataclasses.replace(runtime.limits, atomics64=False))
    with pytest.raises(DTypeError, match=r"count: .* has no 64-bit atomics"):
        count.launch(rk.empty(1, np.int64), grid=1, group=1)
