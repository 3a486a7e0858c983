import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import asarray, full, synchronize, use, zeros
from tests.support.arrays import assert_same, layouts, normal, on_device, seeds
from tests.support.runtimes import twin
from tests.support.single_precision import supported

host = pytest.mark.host
shapes = st.lists(st.integers(1, 9), min_size=1, max_size=2)


def small(rng, *shape):
    """Floats whose sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype(np.float32)


def scattered(x, indices, source, axis, reduce):
    key = list(np.indices(source.shape))
    key[axis] = np.broadcast_to(indices, source.shape)
    expected, key = x.copy(), tuple(part.ravel() for part in key)
    if reduce == "assign":
        expected[key] = source.ravel()
    else:
        {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[reduce].at(
            expected, key, source.ravel()
        )
    return expected


def added(x, indices, source, axis):
    expected = x.copy()
    np.add.at(expected, (*[slice(None)] * axis, indices), source)
    return expected


@pytest.mark.parametrize(("shape", "axis"), [((7, 20), 0), ((7, 19), 0), ((7, 20), 1), ((7, 20), None)])
def test_take_reads_slices_and_counts_negative_indices_from_the_end(rng, shape, axis):
    x, indices = normal(rng, *shape), rng.integers(-7, 7, (3, 11))
    assert_same(prim.take(x, indices, axis), np.take(x, indices, axis))


@pytest.mark.parametrize("shape", [(6, 30), (1, 30)])
def test_take_along_axis_broadcasts_the_other_axes(rng, shape):
    x, indices = normal(rng, 6, 11), rng.integers(-11, 11, shape)
    assert_same(prim.take_along_axis(x, indices, 1), np.take_along_axis(x, indices, 1))


@pytest.mark.host
@given(shapes, st.data(), layouts, layouts, seeds)
def test_index_add_is_the_adjoint_of_take_on_any_view(shape, data, x_layout, source_layout, rng):
    axis, x = data.draw(st.integers(0, len(shape) - 1)), small(rng, *shape)
    indices = rng.integers(-shape[axis], shape[axis], data.draw(st.integers(0, 12)))
    taken, tensor = np.take(x, indices, axis), on_device(x, x_layout)
    assert_same(prim.take(tensor, indices, axis), taken)
    assert prim.index_add(tensor, indices, on_device(taken, source_layout), axis, out=tensor) is tensor
    assert_same(tensor, added(x, indices, taken, axis))


def test_no_update_is_lost_at_repeated_indices():
    assert prim.index_add(zeros(3), [0, 2, 0, 0], [1.0, 2.0, 4.0, 8.0], 0).numpy().tolist() == [13, 0, 2]


@pytest.mark.parametrize(
    ("reduce", "shape", "axis", "depth"),
    [
        ("assign", (3, 5), 1, 100),
        ("assign", (5, 3), 0, 20),
        ("add", (3, 5), 1, 100),
        ("add", (5, 3), 0, 20),
        *(pytest.param(reduce, (2, 30), 1, 25, marks=pytest.mark.host) for reduce in ("mul", "min", "max")),
    ],
)
def test_scatter_combines_duplicates_and_the_last_assignment_wins(rng, reduce, shape, axis, depth):
    picked = (*shape[:axis], depth, *shape[axis + 1 :])
    x, indices, source = small(rng, *shape), rng.integers(-shape[axis], shape[axis], picked), small(rng, *picked)
    tensor = asarray(x)
    assert_same(prim.scatter(tensor, indices, source, axis, reduce=reduce), scattered(x, indices, source, axis, reduce))
    assert_same(tensor, x)


@pytest.mark.parametrize(
    ("shape", "count"),
    [((5, 20), 70), *(pytest.param(*case, marks=pytest.mark.large) for case in [((3,), 5000), ((20_000,), 150_000)])],
)
def test_index_add_with_long_and_short_runs_of_one_index(rng, shape, count):
    x, indices, source = small(rng, *shape), rng.integers(0, shape[0], count), small(rng, count, *shape[1:])
    assert_same(prim.index_add(x, indices, source, 0), added(x, indices, source, 0))


@pytest.mark.parametrize(("dtype", "reduce"), [(np.bool_, "add"), (np.bool_, "mul"), (np.int8, "add")])
def test_long_runs_of_narrow_values_combine_in_their_own_type(rng, dtype, reduce):
    x, indices = np.full(4, reduce == "mul", dtype), rng.integers(0, 3, 100)
    source = np.choose(indices, [101, 0, rng.integers(0, 2, 100) * 101]).astype(dtype)
    assert_same(prim.scatter(x, indices, source, 0, reduce=reduce), scattered(x, indices, source, 0, reduce))


@pytest.mark.large
def test_crowded_sums_are_accurate_and_repeat_exactly(rng):
    indices, source = rng.integers(0, 3, 150_000), rng.random(150_000, np.float32) + 1000
    first, second = (prim.index_add(zeros(3), indices, source, 0).numpy() for _ in range(2))
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, np.bincount(indices, source), rtol=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("width", [(), (19,)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), pytest.param(np.float64, 1e-13, marks=host)])
def test_one_frequent_index_among_many_bins_does_not_stall(dtype, tolerance, width):
    count = 2**15 if dtype == np.float32 else 2**18
    indices, source = np.append(np.zeros(count, int), count), np.full((count + 1, *width), 0.1, dtype)
    first, second = (prim.index_add(zeros((count + 1, *width), dtype), indices, source, 0).numpy() for _ in range(2))
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first[[0, -1]], [count * source[0], source[0]], rtol=tolerance)


def test_small_terms_reach_many_large_totals(runtime):
    """More than a CPU's table has room for."""
    x, indices = np.full(40, 2**24, np.float32), np.append(np.repeat([3, 9, 20], 100), np.arange(40))
    source = np.append(np.ones(300, np.float32), np.full(40, 2, np.float32))
    with use(twin(runtime, float64=False)):
        found = prim.index_add(x, indices, source, 0).numpy()
    np.testing.assert_allclose(found, added(x.astype(np.float64), indices, source, 0), rtol=0, atol=2)


@pytest.mark.parametrize("run", [2, 64, 65, 130])
def test_a_few_rows_of_halves_are_rounded_once_without_a_copy(runtime, run):
    x, indices = full((5000, 4), 2048, np.float16), np.append(np.arange(31), np.full(run, 77))
    runtime.reset_peak()
    before = runtime.stats().peak_bytes
    prim.index_add(x, indices, 0.75, 0, out=x)
    assert runtime.stats().peak_bytes - before < 5000 * 4 * 2
    assert_same(x, added(np.full((5000, 4), 2048.0), indices, 0.75, 0).astype(np.float16))


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        pytest.param((9, 21), (40, 1), marks=pytest.mark.oclgrind),
        pytest.param((3, 37), (3, 90), marks=pytest.mark.oclgrind),
        pytest.param((700, 1030), (900, 1), marks=pytest.mark.host),
        pytest.param((701, 1003), (701, 500), marks=pytest.mark.host),
    ],
    ids=["rows", "segments", "many rows", "many segments"],
)
def test_a_cpu_sums_many_halves_in_single_precision_without_a_copy(runtime, rng, shape, counts):
    """The sums are exact in float32, and most of the terms would vanish one by one."""
    axis, host = int(counts[1] > 1), rng.integers(1024, 2048, shape).astype(np.float16)
    indices = np.minimum(rng.integers(0, 2 * shape[axis], counts), shape[axis] - 1)
    source = (rng.integers(-2, 4, counts if axis else (counts[0], shape[1])) / 8).astype(np.float16)
    with use(twin(runtime, "cpu")) as cpu:
        x, at, terms = map(asarray, (host, indices, source))
        cpu.reset_peak()
        before = cpu.stats().peak_bytes
        prim.scatter(x, at, terms, axis, reduce="add", out=x)
        assert cpu.stats().peak_bytes - before < 4 * host.size or host.size < 1000
    expected = scattered(host.astype(float), np.broadcast_to(indices, source.shape), source.astype(float), axis, "add")
    assert_same(x, expected.astype(np.float16))


@pytest.mark.parametrize("count", [132, pytest.param(5000, marks=pytest.mark.large)])
@pytest.mark.parametrize(("unit", "width"), [(-1, 4), (1j, 1)])
def test_parts_of_a_long_product_may_overflow_where_the_running_one_does_not(count, unit, width):
    factors = np.tile([2.0**120, 2.0**120, 2.0**-120 * unit, 2.0**-120], count // 4)
    x = np.full((2, width), 2.0**-120, np.complex64 if unit == 1j else np.float32)
    source = np.tile(np.append(3, factors)[:, None], width).astype(x.dtype)
    found = prim.scatter(x, np.append(0, np.ones(count, int))[:, None], source, 0, reduce="mul")
    np.testing.assert_array_equal(found.numpy(), x * np.c_[[3, unit ** (count // 4 % 4)]])


def test_a_product_that_starts_at_zero_stays_there():
    assert prim.scatter([0.0, 1.0], np.zeros(100, int), 1e30, 0, reduce="mul").numpy().tolist() == [0, 1]


@pytest.mark.large
@pytest.mark.parametrize("reduce", ["assign", "add"])
def test_a_scatter_whose_keys_outgrow_its_operands_goes_in_slices(rng, runtime, monkeypatch, reduce):
    monkeypatch.setattr("ruda.kernels.skeletons.indexing.scatter.scratch_allowance", lambda *_: 400)
    x, indices, source = small(rng, 3, 5), rng.integers(-5, 5, (3, 100)), small(rng, 3, 100)
    with use(twin(runtime)):
        assert_same(prim.scatter(x, indices, source, 1, reduce=reduce), scattered(x, indices, source, 1, reduce))


@pytest.mark.host
@pytest.mark.float64
def test_numbers_are_taken_in_the_type_of_x():
    assert prim.scatter(zeros(2, np.float64), [0, 1], [0.1, 1e60], 0).numpy().tolist() == [0.1, 1e60]
    for source in (300, [300]):
        with pytest.raises(DTypeError, match="scatter: 300 does not fit uint8"):
            prim.scatter(zeros(2, np.uint8), [0], source, 0)


@pytest.mark.host
def test_halves_are_summed_in_single_precision():
    found = prim.index_add(zeros(100, np.float16), np.zeros(3000, np.int32), 1, 0)
    assert (found.dtype, found[0].item()) == (np.float16, 3000)


@pytest.mark.host
def test_complex_numbers_move_add_and_multiply(rng):
    x, source = ((small(rng, n) + 1j * small(rng, n)).astype(supported(np.dtype(complex))) for n in (5, 7))
    indices = rng.integers(0, 5, 7)
    assert_same(prim.take(x, indices), x[indices])
    assert_same(prim.scatter(x, indices, source, 0, reduce="mul"), scattered(x, indices, source, 0, "mul"))
    x, indices, source = x.astype(np.complex64), np.tile(indices, 50), np.tile(source, 50).astype(np.complex64)
    assert_same(prim.index_add(x, indices, source, 0), added(x, indices, source, 0))


@pytest.mark.host
@pytest.mark.parametrize("width", [4, 7])
def test_many_short_rows_are_taken(rng, width):
    x, indices = normal(rng, 50, width), rng.integers(-50, 50, 20_001)
    assert_same(prim.take(x, indices, 0), x[indices])


def test_out_may_overlap_the_source(rng):
    x, indices = small(rng, 12), rng.permutation(12)
    tensor = asarray(x)
    assert_same(prim.index_add(tensor, indices, tensor, 0, out=tensor), added(x, indices, x, 0))


@pytest.mark.parametrize("bad", [4, -5, 2**40, -(2**63)])
def test_a_bad_index_raises_once_at_the_next_read(bad):
    x = asarray([1.0, 2.0, 3.0, 4.0])
    taken = prim.take(x, [1, bad], 0)
    with pytest.raises(IndexError, match=f"take: index {bad} is out of range for axis 0, which has size 4"):
        x.numpy()
    assert x.numpy().tolist() == [1, 2, 3, 4]
    with pytest.raises(IndexError, match=f"take: index {bad}"):
        taken.numpy()


@pytest.mark.parametrize("count", [4, 100])
def test_a_scatter_with_a_bad_index_writes_nothing_and_spoils_no_other(runtime, count):
    around, indices = zeros(9), np.arange(count) % 3
    prim.index_add(around[3:6], np.append(indices, 3), np.ones(count + 1, np.float32), 0, out=around[3:6])
    good = prim.index_add(zeros(3), indices, np.ones(count, np.float32), 0)
    runtime.empty_cache()
    with pytest.raises(IndexError, match="index_add: index 3 is out of range"):
        synchronize()
    assert good.numpy().sum() == count
    runtime.clear_errors()
    assert not around.numpy().any()


@pytest.mark.host
def test_huge_unsigned_indices_and_empty_axes_are_out_of_range():
    with pytest.raises(IndexError, match="take"):
        prim.take([1.0], np.array([2**64 - 1], np.uint64)).numpy()
    with pytest.raises(IndexError, match="take_along_axis: index 0 is out of range for axis 1, which has size 0"):
        prim.take_along_axis(zeros((1, 0)), [[0]], 1).numpy()
    assert prim.take(zeros((0, 3)), [], 0).shape == (0, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: prim.take(x, i, 1),
        lambda x, i: prim.take_along_axis(x, [i], 1),
        lambda x, i: prim.index(x, np.s_[:, i]),
        lambda x, i: prim.index_put(x, np.s_[:, i], 1),
        lambda x, i: prim.index_add(x, i, 1, 1),
        lambda x, i: prim.scatter(x, [i], 1, 1),
    ],
)
def test_indices_are_checked_while_another_axis_is_empty(call):
    call(zeros((0, 3)), [2, -3])
    synchronize()
    call(zeros((0, 3)), [2, 3])
    with pytest.raises(IndexError, match="index 3 is out of range for axis 1"):
        synchronize()


@pytest.mark.slow
def test_indices_past_2_to_the_32():
    x, far = zeros(2**32 + 9, np.uint8), [2**32 + 1, 2**31 + 5, -1, 2**32 + 1]
    prim.index_add(x, far, [1, 2, 4, 8], 0, out=x)
    assert prim.take(x, far).numpy().tolist() == [9, 2, 4, 9]
    assert prim.nonzero(x)[0].numpy().tolist() == [2**31 + 5, 2**32 + 1, 2**32 + 8]
    assert prim.topk(x, 2).indices.numpy().tolist() == [2**32 + 1, 2**32 + 8]


MASK = np.arange(12).reshape(3, 4) % 3 == 0
KEYS = [
    [2, 0, -1],
    ([[0], [2]], [1, 3, 3]),
    (slice(None), [1, 1], slice(None, None, -2)),
    ([0, 1], slice(1, 3), [4, 0]),
    (1, slice(None), [0, 2]),
    (..., None, [3]),
    MASK,
    (MASK, 2),
    (None, slice(None), MASK[0], 1),
    (True, [1, 2]),
    (slice(1, None), 2),
    [],
]


@pytest.mark.host
@pytest.mark.parametrize("key", KEYS)
def test_subscripts_read_and_write_as_in_numpy(rng, key):
    x = small(rng, 3, 4, 5)
    tensor, values = asarray(x), small(rng, *x[key].shape)
    assert_same(prim.index(tensor, key), x[key])
    x[key] = values
    assert_same(prim.index_put(tensor, key, values), x)


@pytest.mark.host
def test_index_put_accumulates(rng):
    x, values = small(rng, 3, 5), small(rng, 4, 5)
    assert_same(prim.index_put(asarray(x), [2, 0, 2, 2], values, accumulate=True), added(x, [2, 0, 2, 2], values, 0))


def test_a_mask_on_the_device_selects_and_assigns(rng):
    x = normal(rng, 9, 11)
    tensor = on_device(x, "reversed_axes")
    assert_same(prim.index(tensor, asarray(x < 0)), x[x < 0])
    assert_same(prim.index_put(tensor, asarray(x < 0), -x[x < 0]), abs(x))
    assert_same(prim.index_put(tensor, asarray(x[:, 0] < 0), 0), np.where(x[:, :1] < 0, 0, abs(x)))


@pytest.mark.host
@pytest.mark.parametrize(
    ("dtype", "value"), [(np.bool_, True), (np.int8, -2.5), (np.float16, -0.0), (np.complex64, 2j), (np.complex128, 3)]
)
def test_a_number_is_put_under_a_mask_in_one_launch(runtime, dtype, value):
    x, mask = (np.arange(37) % 2).astype(dtype), np.arange(37) % 3 == 0
    tensor, chosen = on_device(x), on_device(mask)
    before = runtime.stats().launches
    prim.index_put(tensor, chosen, value)
    assert runtime.stats().launches == before + 1
    x[mask] = value
    assert tensor.numpy().tobytes() == x.tobytes()


@pytest.mark.host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.take([1], [0.0]), DTypeError, "take: indices must be integers, got float32"),
        (lambda: prim.take([1], [0], 1), ShapeError, "take: axis 1 is out of range"),
        (lambda: prim.take_along_axis([[1]], [0], 0), ShapeError, "take_along_axis: indices need 2 axes"),
        (lambda: prim.take_along_axis(zeros((2, 3)), [[0], [0], [0]], 1), ShapeError, "must broadcast with x"),
        (lambda: prim.scatter([1], [0], [1], 0, reduce="mean"), OptionError, "scatter: reduce must be one of"),
        (lambda: prim.scatter([1], [0], [0.5], 0), DTypeError, "scatter: source is float32, which x, of int64"),
        (lambda: prim.scatter([1j], [0], [1], 0, reduce="max"), DTypeError, "complex numbers have no order"),
        (lambda: prim.index_add([1], [0], [1, 2], 0), ShapeError, r"index_add: source has shape \(2,\)"),
        (lambda: prim.index_add([1.0], [0], 1, 0, out=zeros(2)), ShapeError, "index_add: out has shape"),
        (lambda: prim.index_add([1.0, 2], [0], 1, 0, out=zeros(1).expand(2)), ShapeError, "overlaps itself"),
        (lambda: prim.index([1, 2], [0.5]), IndexError, "index: arrays in a key must be integers or bools"),
        (lambda: prim.index([1, 2], [True]), IndexError, r"index: a mask of shape \(1,\)"),
        (lambda: prim.index([1, 2], ([0], [0])), IndexError, "index: 2 indices are too many"),
        (lambda: prim.index([[1]], ([0, 0], [0, 0, 0])), IndexError, "index: indices of shapes"),
        (lambda: prim.index_put([1], [0], 1), DTypeError, "index_put: x is written to"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.host
@pytest.mark.large
@pytest.mark.float64
def test_many_doubles_in_few_bins_keep_their_digits(rng):
    indices, x = rng.integers(0, 2, 2**18 + 1), np.array([[0.0, 1.0], [5.0, 0.0], [-0.0, -0.0]])
    found = prim.index_add(x, indices, asarray([0.1, 0.7], np.float64).expand(len(indices), 2), 0).numpy()
    np.testing.assert_allclose(found, x + np.bincount(indices, minlength=3)[:, None] * [0.1, 0.7], rtol=1e-12)
    assert np.signbit(found[2]).all()


def test_cores_share_out_many_sums_into_few_bins(rng):
    x, indices, source = (
        -np.zeros((3, 7), np.float32).T,
        rng.integers(0, 6, 2**17 + 1),
        rng.random((2**17 + 1, 3), np.float32),
    )
    x[1] = 5
    expected = x.astype(np.float64)
    np.add.at(expected, indices, source)
    found = prim.index_add(x, indices, source, 0).numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert np.signbit(found[6]).all()

    target, indices[-1] = asarray(x), 7
    prim.index_add(target, indices, source, 0, out=target)
    with pytest.raises(IndexError, match="index_add"):
        synchronize()
    with pytest.raises(IndexError, match="index_add"):
        target.numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex64])
@pytest.mark.parametrize("shape", [(2, 3, 7, 40), (1, 1, 5, 1), (3, 1, 4, 2500)])
def test_one_index_is_put_in_one_launch(rng, shape, dtype):
    host_x, values = (normal(rng, *each, dtype=dtype) for each in (shape, (*shape[:2], 1, 2 * shape[3])))
    x, source, position = asarray(host_x), asarray(values)[..., ::2], asarray([-2])
    before = x.runtime.stats().launches
    prim.index_put(x, (slice(None), slice(None), position), source)
    assert x.runtime.stats().launches == before + 1
    host_x[:, :, [-2]] = values[..., ::2]
    np.testing.assert_array_equal(x.numpy(), host_x)

    prim.index_put(x, (slice(None), slice(None), asarray([shape[2]])), source + 1)
    with pytest.raises(IndexError, match=str(shape[2])):
        synchronize()
    x.runtime.clear_errors()
    np.testing.assert_array_equal(x.numpy(), host_x)
