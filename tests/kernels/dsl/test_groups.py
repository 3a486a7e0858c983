import operator

import numpy as np
import pytest

from ruda.kernels import asarray, dsl, empty
from ruda.kernels.dsl import Value, barrier, global_id, group_id, group_reduce, kernel, local_array, local_id
from tests.support.arrays import assert_same


def test_items_know_their_place_in_three_dimensions():
    @kernel
    def places(out):
        x, y, z = global_id(0), global_id(1), global_id(2)
        width, height = (dsl.group_count(axis) * dsl.group_size(axis) for axis in (0, 1))
        out[(z * height + y) * width + x] = 100 * z + 10 * y + x

    out = empty((4, 3, 8), np.int32)
    places.launch(out, grid=(2, 3, 2), group=(4, 1, 2))
    z, y, x = np.indices(out.shape, np.int32)
    assert_same(out, 100 * z + 10 * y + x)


def test_local_memory_is_shared_within_a_group():
    @kernel
    def reverse(x, out, rounds: Value):
        shared, size = local_array(x.dtype, dsl.group_size()), dsl.group_size()
        value = x[global_id()]
        for _ in range(rounds):
            shared[local_id()] = value
            barrier()
            value = shared[size - 1 - local_id()] + 1
            barrier()
        out[global_id()] = value

    x, out = np.arange(96, dtype=np.float16).reshape(3, 32), empty((3, 32), np.float16)
    reverse.launch(asarray(x), out, 3, grid=3, group=32)
    assert_same(out, x[:, ::-1] + 3)


@pytest.mark.parametrize(("group", "dtype"), [(1, "i4"), (5, "f4"), (32, "i8"), (48, "i4"), (64, "f4"), (64, "i1")])
def test_group_reductions_give_every_item_the_result(group, dtype, rng):
    @kernel
    def spread(x, out, rounds: Value):
        value = x.load(2 * global_id(), 2)
        for _ in range(rounds):
            out[global_id()] = group_reduce(value, operator.add) - group_reduce(value, dsl.maximum)

    x, out = rng.integers(-2, 3, (3, 2 * group)).astype(dtype), empty((3, group), dtype)
    spread.launch(asarray(x), out, 2, grid=3, group=group)
    assert_same(out, np.broadcast_to((x.sum(1) - x.max(1))[:, None], out.shape).astype(dtype))


def test_a_whole_group_may_return_before_a_barrier():
    @kernel
    def first_group(out):
        if group_id() > 0:
            return
        out[global_id()] = group_reduce(local_id(), operator.add)

    out = asarray([0] * 8)
    first_group.launch(out, grid=2, group=4)
    assert out.numpy().tolist() == [6, 6, 6, 6, 0, 0, 0, 0]
