"""These operators are made of copies, whose kernels have their own tests."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda import prim
from ruda.core import DTypeError, OptionError, ShapeError
from ruda.kernels import asarray, zeros
from tests.support.arrays import assert_same, is_channels_last, normal, on_device, seeds

pytestmark = pytest.mark.host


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


@pytest.mark.parametrize("axis", [None, 0, (-1, 0), ()])
def test_flip_copies(rng, axis):
    x = normal(rng, 3, 4)
    tensor = asarray(x)
    flipped = prim.flip(tensor, axis)
    tensor[...] = 0
    assert_same(flipped, np.flip(x, axis))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=2), seeds)
def test_pad_by_more_than_the_tensor_holds(mode, axes, rng):
    x, widths = normal(rng, *(n for n, *_ in axes)), [pair for _, *pair in axes]
    options = {"constant_values": [(1, 2), (3, 4)][: x.ndim]} if mode == "constant" else {}
    assert_same(prim.pad(x, widths, mode, **options), np.pad(x, widths, mode, **options))


def test_pad_fills_an_empty_tensor():
    assert_same(prim.pad(zeros(0), (1, 2), constant_values=7), np.full(3, 7, np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.concatenate([]), ShapeError, "concatenate: arrays is empty"),
        (lambda: prim.concatenate([[[1]], [[1, 2]]]), ShapeError, r"concatenate: arrays\[1\] has shape \(1, 2\)"),
        (lambda: prim.concatenate([1, 2]), ShapeError, "has no axis to join along"),
        (lambda: prim.stack([[1], [1, 2]]), ShapeError, "stack: .* must be equal"),
        (lambda: prim.stack(3), DTypeError, "stack: arrays must be a list"),
        (lambda: prim.flip([1], (0, -1)), OptionError, "flip: .* twice"),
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
