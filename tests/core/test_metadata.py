import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ruda.core import Metadata, int64, metadata

pytestmark = pytest.mark.host
many = settings(max_examples=300)


def positions(meta):
    grids = np.indices(meta.shape, sparse=True)
    return np.broadcast_to(meta.offset + sum(g * s for g, s in zip(grids, meta.strides, strict=True)), meta.shape)


@st.composite
def views(draw):
    shape = draw(arrays.array_shapes(min_dims=0, min_side=0, max_dims=4, max_side=5))
    key = draw(arrays.basic_indices(shape, allow_newaxis=True))
    host = np.asarray(np.arange(math.prod(shape)).reshape(shape)[key])
    order = draw(st.permutations(range(host.ndim)))
    meta = metadata.permute(metadata.subscript(metadata.dense(shape, int64), key), order)
    return meta, host.transpose(order)


@many
@given(views())
def test_indexing_and_permuting_match_numpy(view):
    meta, host = view
    np.testing.assert_array_equal(positions(meta), host, strict=True)
    assert metadata.is_dense(meta) == host.flags.c_contiguous


@many
@given(views(), st.data())
def test_reshape_is_a_view_exactly_when_numpys_is(view, data):
    meta, host = view
    divisors = [n for n in range(1, host.size + 1) if host.size % n == 0] or [3]
    first = data.draw(st.sampled_from(divisors))
    shape = data.draw(st.sampled_from([(first, host.size // first), (1, host.size // first, 1, first)]))
    reshaped, expected = metadata.reshape(meta, shape), host.reshape(shape)
    assert (reshaped is not None) == (host.size <= 1 or np.shares_memory(expected, host))
    if reshaped is not None:
        np.testing.assert_array_equal(positions(reshaped), expected)


@many
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3))
def test_self_overlap_and_extent_are_exact(axes):
    meta = Metadata(tuple(n for n, _ in axes), tuple(s for _, s in axes))
    reached = positions(meta)
    assert metadata.overlaps_itself(meta) == (np.unique(reached).size < reached.size)
    assert metadata.extent(meta) == ((reached.min(), reached.max() + 1) if reached.size else (0, 0))


def test_memory_order_asks_later_operands_only_about_broadcast_axes():
    row, transposed = Metadata((3, 4), (0, 1)), Metadata((3, 4), (1, 3))
    assert metadata.memory_order(row, transposed) == (1, 0)
    assert metadata.memory_order(Metadata((3, 4), (4, 1)), transposed) == (0, 1)
