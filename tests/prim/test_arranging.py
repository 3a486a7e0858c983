import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import asarray, zeros
from ruda.kernels.plan import Builder, plans
from tests.support.arrays import assert_same, is_channels_last, normal, on_device, seeds

host = pytest.mark.host


@pytest.mark.parametrize("axis", [0, -1, None])
def test_concatenate_joins_tensors_host_data_and_empty_ones(rng, axis):
    parts = [normal(rng, *((n, 4) if axis == 0 else (4, n))) for n in (3, 0, 1)]
    assert_same(prim.concatenate([on_device(parts[0], "offset"), *parts[1:]], axis), np.concatenate(parts, axis))


def test_concatenate_promotes_and_keeps_the_order_in_memory(rng):
    assert_same(prim.concatenate([[1, 2], [0.5]]), np.array([1, 2, 0.5], np.float32))
    images = [on_device(normal(rng, 2, channels, 3, 3), "channels_last") for channels in (1, 4)]
    assert is_channels_last(prim.concatenate(images, 1))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack_makes_a_contiguous_tensor_of_contiguous_ones(rng, axis):
    parts = [normal(rng, 3, 4) for _ in range(2)]
    stacked = prim.stack(parts, axis)
    assert_same(stacked, np.stack(parts, axis))
    assert stacked.contiguous() is stacked


@host
@pytest.mark.parametrize("axis", [None, 0, (-1, 0), ()])
def test_flip_copies(rng, axis):
    x = normal(rng, 3, 4)
    tensor = asarray(x)
    flipped = prim.flip(tensor, axis)
    tensor[...] = 0
    assert_same(flipped, np.flip(x, axis))


@host
@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=2), seeds)
def test_pad_by_more_than_the_tensor_holds(mode, axes, rng):
    x, widths = normal(rng, *(n for n, *_ in axes)), [pair for _, *pair in axes]
    options = {"constant_values": [(1, 2), (3, 4)][: x.ndim]} if mode == "constant" else {}
    assert_same(prim.pad(x, widths, mode, **options), np.pad(x, widths, mode, **options))


def launches_of(runtime, call, *args, **options):
    before = runtime.stats().launches
    return call(*args, **options), runtime.stats().launches - before


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("count", "launches"), [(2, 1), (3, 1), (8, 1), (10, 2)])
def test_joining_takes_a_launch_for_each_eight_tensors(runtime, rng, layout, count, launches):
    for axis, lengths in [(1, (4, 16, 20, 8)), (1, (1, 5, 19)), (3, (2, 7, 33)), (0, (1, 2))]:
        shapes = [np.insert([2, 4, 4], axis, lengths[n % len(lengths)]) for n in range(count)]
        parts = [normal(rng, *shape) for shape in shapes]
        joined, taken = launches_of(runtime, prim.concatenate, [on_device(x, layout) for x in parts], axis)
        assert taken == launches
        assert_same(joined, np.concatenate(parts, axis))
    parts = [normal(rng, 2, 3, 4, 5) for _ in range(count)]
    stacked, taken = launches_of(runtime, prim.stack, [on_device(x, layout) for x in parts], -1)
    assert taken == launches
    assert_same(stacked, np.stack(parts, -1))


def test_tensors_of_mixed_types_and_orders_are_joined_in_one_launch(runtime, rng):
    parts = [normal(rng, 9, 20), rng.integers(0, 9, (9, 20)).astype(np.int16)]
    joined, launches = launches_of(runtime, prim.concatenate, [asarray(parts[0]), on_device(parts[1], "reversed_axes")])
    assert launches == 1
    assert_same(joined, np.concatenate(parts))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.complex128])
def test_a_constant_pad_is_one_launch(runtime, rng, layout, dtype):
    for side, widths in [(7, (1, 1)), (18, (0, 1)), (16, (4, 20))]:
        x, pairs = rng.integers(0, 99, (2, 4, side, side)).astype(dtype), [(0, 0), (0, 0), widths, widths]
        padded, launches = launches_of(runtime, prim.pad, on_device(x, layout), pairs, constant_values=(3, 5))
        assert launches == 1
        assert_same(padded, np.pad(x, pairs, constant_values=(3, 5)))


def test_a_roll_is_one_launch_of_one_of_two_kernels(runtime, rng):
    x = normal(rng, 3, 4, 21)
    prim.roll(asarray(x), 1, 0)
    prim.roll(asarray(x), 1, (0, 1, 2))
    kernels = len(runtime._handles)
    for shift, axis in [
        (0, 0),
        (-5, -1),
        (100, 1),
        (7, None),
        ((1, 2), None),
        (1, (0, 2)),
        ((1, 2, 3, 1), (0, 1, 2, 0)),
    ]:
        rolled, launches = launches_of(runtime, prim.roll, asarray(x), shift, axis)
        assert launches == 1
        assert_same(rolled, np.roll(x, shift, axis))
    assert len(runtime._handles) == kernels


def test_a_new_size_uploads_nothing(monkeypatch):
    """An upload would wait for the queue, at each token of a model whose cache and mask grow."""
    x = zeros((2, 3, 12, 13))
    monkeypatch.setattr(Builder, "constant", lambda *_: pytest.fail("it needs a table"))
    for length in 11, 12:
        prim.concatenate([x[:, :, :length], x[:, :, :1]], 2)
        prim.pad(x[:, :, :length], [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=0.5)
        prim.roll(x[0], (length, 1), (1, 2))


def test_sizes_cause_no_compile_and_constants_no_plan(runtime):
    def run(batch, side, value):
        x = zeros((batch, 3, side, side))
        prim.concatenate([x, x], 1)
        return prim.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=value)

    run(1, 8, 0.5)
    kernels = len(runtime._handles)
    run(2, 5, 1.5)
    known = len(plans)
    assert run(2, 5, -2.5)[0, 0, 0, 0].item() == -2.5
    assert (len(runtime._handles), len(plans)) == (kernels, known)


@host
@pytest.mark.parametrize("columns", [1024, 1027])
def test_large_results_are_right_where_they_pass_the_caches(rng, columns):
    x = normal(rng, 2048, columns)
    tensor = asarray(x)
    assert_same(prim.concatenate([tensor, tensor[:, 16:]], 1), np.concatenate([x, x[:, 16:]], 1))
    assert_same(prim.concatenate([tensor, asarray(np.asfortranarray(x)), tensor]), np.concatenate([x] * 3))
    assert_same(prim.pad(prim.stack([tensor] * 2), (0, 1)), np.pad(np.stack([x] * 2), (0, 1)))


def test_pad_fills_an_empty_tensor():
    assert_same(prim.pad(zeros(0), (1, 2), constant_values=7), np.full(3, 7, np.float32))


@host
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.concatenate([]), ShapeError, "concatenate: arrays is empty"),
        (lambda: prim.concatenate([[[1]], [[1, 2]]]), ShapeError, r"concatenate: arrays\[1\] has shape \(1, 2\)"),
        (lambda: prim.concatenate([1, 2]), ShapeError, "has no axis to join along"),
        (lambda: prim.stack([[1], [1, 2]]), ShapeError, "stack: .* must be equal"),
        (lambda: prim.stack(3), DTypeError, "stack: arrays must be a list"),
        (lambda: prim.flip([1], (0, -1)), OptionError, "flip: .* twice"),
        (lambda: prim.roll([1], (1, 2), (0, 0, 0)), ShapeError, "roll: shift .* must have one length"),
        (lambda: prim.roll([1], 0.5), ShapeError, "roll: shift must be made of integers"),
        (lambda: prim.pad([1], -1), OptionError, "pad: pad_width must be integers of 0 or more"),
        (lambda: prim.pad([1], (1, 2, 3)), OptionError, "pad: pad_width must be an integer"),
        (lambda: prim.pad([1], 1, "mean"), OptionError, "pad: mode must be one of"),
        (lambda: prim.pad([1], 1, "edge", constant_values=2), OptionError, "pad: constant_values goes with"),
        (lambda: prim.pad([1], 1, constant_values=np.nan), DTypeError, "pad: constant_values nan do not fit int64"),
        (lambda: prim.pad(zeros(0), 1, "wrap"), ShapeError, "pad: axis 0 of x is empty"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
