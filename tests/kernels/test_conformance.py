"""What every `Runtime` must do. Point RUDA_RUNTIME at a back end to check it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import DTypeError, OutOfMemoryError, bool_, float32, float64, int8, int16, int32, int64, uint8, uint64
from ruda.kernels.dsl import Value, barrier, global_id, group_size, kernel, local_array, local_id
from tests.support.arrays import assert_same
from tests.support.runtimes import twin
from tests.support.single_precision import DOUBLE_IN_SOURCE, supported


@pytest.fixture
def fresh(runtime):
    """A runtime with its own queue, pool and counters."""
    with rk.use(twin(runtime)) as other:
        yield other


def test_transfers_honour_offsets(runtime):
    storage, got = runtime._new_storage(10), np.zeros(6, uint8)
    runtime._upload(storage, 0, np.arange(10, dtype=uint8))
    runtime._upload(storage, 3, np.array([70, 71], uint8))
    runtime._download(storage, 2, got)
    assert got.tolist() == [2, 70, 71, 5, 6, 7]


def test_scalars_of_every_size_arrive_in_any_order(runtime):
    @kernel
    def unpack(scalars, whole, real):
        for position, value in enumerate(scalars):
            (real if value.dtype.kind == "f" else whole)[position] = value

    numbers = [
        (int8, -3),
        (int64, -(2**40)),
        (bool_, 1),
        (int16, 999),
        (supported(float64), 0.1 if runtime.limits.float64 else 0.125),
        (uint8, 200),
        (float32, 1.5),
        (uint64, 2**62),
        (int32, -7),
        (int8, 4),
    ]
    whole, real = rk.zeros(10, int64), rk.zeros(10, supported(float64))
    unpack.launch([dtype.type(number) for dtype, number in numbers], whole, real, grid=1, group=1)
    assert [w or r for w, r in zip(whole.numpy().tolist(), real.numpy().tolist(), strict=True)] == [
        n for _, n in numbers
    ]


def test_all_the_advertised_local_memory_can_be_used(runtime):
    @kernel
    def ends(out, length):
        shared, last = local_array(int32, length), group_size() - 1
        shared[local_id() * ((length - 1) // last)] = local_id()
        barrier()
        out[global_id()] = shared[(last - local_id()) * ((length - 1) // last)]

    out = rk.empty(8, int32)
    ends.launch(out, min(runtime.limits.local_bytes, 2**20) // 4, grid=2, group=4)
    assert out.numpy().tolist() == [3, 2, 1, 0] * 2


def test_an_empty_grid_launches_nothing(runtime):
    x, before = rk.asarray(np.ones((0, 3), float32)), runtime.stats().launches
    assert (x + 1).numpy().shape == (0, 3)
    assert runtime.stats().launches == before


def test_launches_run_in_order_through_reused_memory(fresh):
    x = rk.asarray([0, 1])
    for _ in range(700):
        x = x + 1
    assert x.numpy().tolist() == [700, 701]
    assert (fresh.stats().launches, fresh.stats().peak_bytes) == (700, 32)


def test_the_pool_counts_reuses_and_releases(fresh):
    first = rk.empty(1000)
    view, buffer = first[5:], first._storage.buffer
    del first
    assert (fresh.stats().bytes_in_use, fresh.stats().cached_bytes) == (4000, 0)
    del view
    gc.collect()
    assert (fresh.stats().bytes_in_use, fresh.stats().cached_bytes, fresh.stats().peak_bytes) == (0, 4000, 4000)
    assert rk.empty(1000)._storage.buffer is buffer
    fresh.reset_peak()
    fresh.empty_cache()
    assert (fresh.stats().cached_bytes, fresh.stats().peak_bytes) == (0, 0)


def test_memory_from_a_reference_cycle_can_be_used_again(fresh):
    cycle = [rk.empty(1000)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert_same(rk.asarray(np.ones(1000, float32)), np.ones(1000, float32))


def test_running_out_of_memory_is_survivable(runtime):
    with rk.use(twin(runtime, memory_bytes=10_000, allocation_bytes=8000)):
        with pytest.raises(OutOfMemoryError, match="largest buffer"):
            rk.empty(2001)
        held = rk.ones(1500)
        with pytest.raises(OutOfMemoryError, match="tensors hold"):
            rk.empty(1500)
        del held
        assert_same(rk.ones(1999), np.ones(1999, float32))


def test_a_device_without_float64_says_to_cast(runtime):
    with rk.use(twin(runtime, float64=False)):
        for action in (
            lambda: rk.asarray(np.ones(1)),
            lambda: rk.zeros(1, float64),
            lambda: rk.ones(1).astype(float64),
        ):
            with pytest.raises(DTypeError, match="has no float64; cast"):
                action()
        assert_same(rk.asarray(np.ones(1), float32) * np.float64(0.5) + rk.arange(0.25, 1), np.array([0.75], float32))


@pytest.mark.parametrize("line", ["double4 x;", "(double)x", "x * 0.5;", "1e-05 + x", "2. * x"])
def test_a_double_would_be_noticed_in_a_source(line):
    assert DOUBLE_IN_SOURCE.search(line)
    assert not DOUBLE_IN_SOURCE.search("float doubled_1 = x_2.s0 * 0.5f + 1e-05f + 1.5e+10f + as_float(0x7e5U);")


@pytest.mark.threads
def test_threads_share_a_runtime(fresh):
    def count(step):
        x = rk.zeros(3, int32, runtime=fresh)
        for _ in range(50):
            x = x + step
        return x.numpy().tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(count, range(8))) == [[50 * step] * 3 for step in range(8)]
    assert fresh.stats().bytes_in_use == 0


@pytest.mark.large
def test_events_time_the_queued_work(runtime):
    @kernel
    def spin(out, steps: Value):
        x = out[0]
        for _ in range(steps):
            x = x * 0.5 + 1
        out[0] = x

    out = rk.zeros(1)
    short, long = (
        min(runtime.time(lambda n=steps: spin.launch(out, n, grid=1, group=1)) for _ in range(3))
        for steps in (1, 10**7)
    )
    assert 0 <= short < long
    assert out.item() == 2


def test_compiled_kernels_are_kept_on_disk_and_damage_is_harmless(runtime, tmp_path, monkeypatch):
    def compiles():
        other = twin(runtime)
        assert (rk.asarray([1.0], runtime=other) + 2).item() == 3
        return other.stats().compiles

    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    assert (compiles(), compiles()) == (1, 0)
    (entry,) = (tmp_path / "kernels").iterdir()
    for damaged in (entry.read_bytes()[:-100], b""):
        entry.write_bytes(damaged)
        assert (compiles(), compiles()) == (1, 0)
    monkeypatch.setenv("RUDA_CACHE_DIR", str(entry / "not a folder"))
    assert (compiles(), compiles()) == (1, 1)
