import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError, bfloat16
from ruda.kernels import asarray, use, zeros
from tests.support.arrays import assert_same, layouts, on_device, seeds
from tests.support.runtimes import twin

SPECIALS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def keys(rng, shape, dtype=np.float32):
    """With many ties and, for floats, NaNs and zeros of both signs."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        pool = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 500, dtype, endpoint=True)
        return rng.choice(np.append(pool, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)), shape)
    return rng.choice(np.append(rng.standard_normal(200), SPECIALS * 3), shape).astype(dtype)


def stable_order(x, axis, descending):
    x = x.astype(np.float64) if x.dtype == bfloat16 else x
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def assert_same_bits(tensor, expected):
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    assert tensor.numpy().tobytes() == expected.tobytes()


def check(x, axis=-1, descending=False, layout="contiguous"):
    order, tensor = stable_order(x, axis, descending), on_device(x, layout)
    assert_same(prim.argsort(tensor, axis, descending=descending), order)
    assert_same_bits(prim.sort(tensor, axis, descending=descending), np.take_along_axis(x, order, axis))


@pytest.mark.parametrize(("shape", "descending"), [((19, 3), True), ((3, 70), False), ((1, 257), True)])
def test_sorts_are_stable_with_nans_and_both_zeros(rng, shape, descending):
    check(keys(rng, shape), descending=descending)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 1024), np.int32), ((3, 9001), np.int32), ((4097,), np.uint32), ((100_001,), np.float32)]
)
def test_long_rows(rng, shape, dtype):
    check(keys(rng, shape, dtype), descending=dtype == np.int32)


def check_values(x, descending):
    assert_same_bits(prim.sort(x, descending=descending), np.take_along_axis(x, stable_order(x, -1, descending), -1))


@pytest.mark.host
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32, np.float64])
@pytest.mark.parametrize("shape", [(3, 769), (2, 1500), (1, 8193), (3, 20_001)])
def test_merged_values_keep_their_bits_and_the_order_of_their_ties(rng, shape, dtype):
    distinct = rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    few = rng.choice(keys(rng, 3, dtype), shape)
    for x in (keys(rng, shape, dtype), distinct, few, np.sort(distinct), np.sort(few)[:, ::-1]):
        check_values(x, descending=False)
        check_values(x, descending=True)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"),
    [
        pytest.param(32, np.float32, marks=pytest.mark.oclgrind),
        *(pytest.param(*each, marks=pytest.mark.host) for each in [(64, np.int32), (16, np.int64)]),
    ],
)
def test_merging_with_other_vectors_and_little_local_memory(runtime, rng, vector_bytes, dtype):
    with use(twin(runtime, "cpu", vector_bytes=vector_bytes, local_bytes=2**14)):
        check_values(keys(rng, (1, 2101), dtype), descending=False)


@pytest.mark.gpu_schedule
@pytest.mark.parametrize(("units", "length", "launches"), [(1, 50_001, 8), (132, 200_001, 12)])
def test_a_gpu_takes_two_launches_for_each_byte_or_with_many_chunks_three(runtime, rng, units, length, launches):
    x = rng.integers(0, 2**32, length, np.uint32)
    x[::3] = rng.choice([0, 2**32 - 1, 255], x[::3].size)
    with use(twin(runtime, compute_units=units)) as gpu:
        assert_same(prim.argsort(x), np.argsort(x, kind="stable"))
        assert gpu.stats().launches == launches


@pytest.mark.oclgrind
def test_a_radix_sort_is_free_of_races(runtime, rng):
    """Rows are so many that a work-group takes several tiles."""
    with use(twin(runtime, compute_units=1)):
        check(keys(rng, (6, 2200), np.int8))


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "length"), [(np.int64, 5000), (bfloat16, 4096)])
def test_other_sizes_of_key(rng, dtype, length):
    x = keys(rng, (2, length), dtype)
    assert_same(prim.argsort(x), stable_order(x, -1, False))


@pytest.mark.host
@pytest.mark.parametrize(
    ("dtype", "length"),
    [(np.float16, 100), (np.int16, 100), (np.float64, 5000), (np.uint64, 5000), (np.int8, 100), (np.bool_, 5000)],
)
def test_every_type_has_its_order(rng, dtype, length):
    check(keys(rng, (2, length), dtype), descending=True)


@pytest.mark.host
@given(st.lists(st.integers(0, 30), min_size=1, max_size=2), st.data(), st.booleans(), layouts, seeds)
def test_any_axis_of_any_view(shape, data, descending, layout, rng):
    check(keys(rng, shape), data.draw(st.integers(-len(shape), len(shape) - 1)), descending, layout)


@pytest.mark.host
def test_descending_order_is_pytorchs(rng):
    x = keys(rng, (4, 50))
    assert_same(prim.argsort(x, descending=True), torch.from_numpy(x).argsort(descending=True, stable=True).numpy())


@pytest.mark.host
def test_complex_numbers_sort_as_in_numpy(rng):
    x = (rng.integers(0, 3, 40) + 1j * rng.integers(0, 3, 40)).astype(np.complex64)
    x[5], x[9] = complex(0, np.nan), complex(np.nan, 1)
    check(x)


@pytest.mark.parametrize(
    ("shape", "k", "axis", "largest"),
    [
        ((3, 50), 10, -1, True),
        ((3, 40), 1, 1, False),
        ((2, 9), 9, 1, True),
        ((2100,), 17, 0, True),
        pytest.param((100_003,), 10, 0, False, marks=pytest.mark.host),
        pytest.param((2, 50_001), 100, 1, False, marks=pytest.mark.large),
        *(pytest.param((2, 5000), k, 1, True, marks=pytest.mark.host) for k in (1024, 3000)),
    ],
)
def test_topk_is_the_start_of_a_stable_sort(rng, shape, k, axis, largest):
    x = keys(rng, shape)
    order = stable_order(x, axis, largest).take(range(k), axis)
    found = prim.topk(x, k, axis, largest=largest)
    assert_same(found.indices, order)
    assert_same_bits(found.values, np.take_along_axis(x, order, axis))


def test_empty_0d_and_flattened_tensors():
    assert prim.sort(zeros((0, 5))).shape == (0, 5)
    assert prim.topk(zeros((2, 5)), 0).indices.shape == (2, 0)
    assert_same(prim.sort(asarray(1.5)), np.float32(1.5))
    assert_same(prim.argsort([[3.0, 1.0], [2.0, 0.0]], None), np.array([3, 1, 2, 0]))


@pytest.mark.large
def test_new_lengths_compile_nothing_and_memory_grows_with_the_input(runtime):
    def scratch_per_element(length):
        x = zeros(length)
        runtime.reset_peak()
        before = runtime.stats().bytes_in_use
        prim.argsort(x)
        return (runtime.stats().peak_bytes - before) / length

    first, compiles = scratch_per_element(10_000), runtime.stats().compiles
    assert scratch_per_element(10_011) < 1.01 * first
    assert runtime.stats().compiles == compiles
    assert scratch_per_element(100_000) < 1.1 * first


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.sort([1, 2], 1), ShapeError, "sort: axis 1 is out of range"),
        (lambda: prim.topk([1, 2], 3), OptionError, "topk: k must be an integer from 0 to 2"),
        (lambda: prim.topk([1, 2], 1.0), OptionError, "topk: k must be an integer"),
        (lambda: prim.topk([1j], 1), DTypeError, "topk: x is complex64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.host
@pytest.mark.parametrize(("shape", "axis", "k"), [((2**13, 2**9), 0, 2000), ((2**22,), 0, 5000)])
def test_a_large_topk_takes_no_more_scratch_memory_than_its_operand(runtime, rng, shape, axis, k):
    x = rng.integers(0, 1000, shape).astype(np.float32)
    tensor = on_device(x)
    runtime.reset_peak()
    before = runtime.stats().peak_bytes
    values, indices = prim.topk(tensor, k, axis, largest=False)
    assert runtime.stats().peak_bytes - before <= x.nbytes + 2 * 12 * values.size + 2**25
    order = np.argsort(x.astype(np.int16), axis, kind="stable")[:k]
    assert_same(indices, order)
    assert_same(values, np.take_along_axis(x, order, axis))


@pytest.mark.host
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, np.int64])
def test_topk_by_selection_resolves_ties_as_a_sort_does(monkeypatch, rng, dtype, largest):
    monkeypatch.setattr("ruda.prim._sorting.plan.LONGEST_SORTED", 1000)
    monkeypatch.setattr("ruda.prim._sorting.plan._has_room_to_sort", lambda *_: False)
    x = (rng.integers(-4, 5, (1000, 2)) * rng.choice([1, 1000], (1000, 2))).astype(dtype)
    values, indices = prim.topk(x, 600, 0, largest=largest)
    order = np.argsort(-x if largest else x, 0, kind="stable")[:600]
    assert_same(indices, order)
    assert_same(values, np.take_along_axis(x, order, 0))


@pytest.mark.host
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, bfloat16, np.float32, np.uint64])
def test_radix_selection_ends_within_runs_of_nans_zeros_and_other_ties(monkeypatch, rng, dtype):
    monkeypatch.setattr("ruda.prim._sorting.plan.LONGEST_SORTED", 1000)
    monkeypatch.setattr("ruda.prim._sorting.plan._has_room_to_sort", lambda *_: False)
    x = keys(rng, 2003, dtype)
    if np.dtype(dtype).kind not in "biu":
        x = np.where(rng.random(x.size) < 0.9, rng.choice([np.nan, -np.nan, 0.0, -0.0], x.size).astype(dtype), x)
    tensor = on_device(x[::-1].copy())[::-1]
    for largest, k in ((False, 500), (False, 1500), (True, 500), (True, 1500)):
        values, indices = prim.topk(tensor, k, largest=largest)
        order = stable_order(x, 0, largest)[:k]
        assert_same(indices, order)
        assert_same_bits(values, x[order])
    for rank in (0, 500, 1500, -1):
        assert prim.argkth(tensor, rank).item() == stable_order(x, 0, False)[rank]


@pytest.mark.host
def test_many_complex_lines_are_sorted_in_batches(runtime, rng):
    x = rng.integers(0, 9, (2**13, 2**10)).astype(np.float32).view(np.complex64)
    tensor = on_device(x)
    runtime.reset_peak()
    before = runtime.stats().peak_bytes
    order = prim.argsort(tensor)
    assert runtime.stats().peak_bytes - before <= x.nbytes + 2 * 8 * x.size
    assert_same(order, np.argsort((9 * x.real + x.imag).astype(np.int8), kind="stable"))


@pytest.mark.large
@pytest.mark.parametrize("length", [500, 3001])
def test_argkth_finds_what_a_stable_sort_puts_there(monkeypatch, rng, length):
    monkeypatch.setattr("ruda.prim._sorting.plan.LONGEST_SORTED", 1000)
    x = rng.choice(np.array([np.nan, -np.inf, -0.0, 0, 1, 1.5, -7], np.float32), length)
    tensor, order = on_device(x), np.argsort(x, kind="stable")
    for k in (0, 1, 200, length // 2, -1):
        assert prim.argkth(tensor, k).item() == order[k]
    assert_same(prim.argkth(tensor, on_device(np.array([[7]]))), order[7:8, None])
    with pytest.raises(IndexError, match=f"argkth: index {length} is out of range"):
        prim.argkth(tensor, length).item()
