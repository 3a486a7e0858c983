"""Constructs that some driver's compiler gets wrong. `intel-cpu` and `pocl-7` run these on those drivers."""

import numpy as np
import pytest

from ruda import dnn, prim
from ruda.core import float16, float32, uint32
from ruda.kernels import asarray, empty, use
from ruda.kernels.dsl import Value, barrier, bitcast, kernel, local_array, local_id, maximum, where
from tests.support.arrays import assert_close, assert_same, differentiated, normal
from tests.support.runtimes import twin

ITEMS = 64


def test_a_negated_value_of_each_item_crosses_a_barrier(rng):
    @kernel
    def negations(x, out, trips: Value):
        shared, i = local_array(float32, ITEMS), local_id()
        a, b, c, d, e, f = (x[row * ITEMS + i] for row in range(6))
        forms = -a, b * -1, c * where(c > 0, -1, 1), bitcast(bitcast(d, uint32) ^ 2**31, float32), -0.0 - e
        for trip in range(trips):
            barrier()
            shared[i] = x[(6 + trip) * ITEMS + i]
            barrier()
            other = shared[ITEMS - 1 - i]
            for row, form in enumerate(forms):
                out[row * ITEMS + i] = maximum(form, other)
            out[5 * ITEMS + i] = other * 3 - f
            out[6 * ITEMS + i] = other - f * other

    x, out = rng.integers(-99, 99, (8, ITEMS)).astype(float32), empty((7, ITEMS))
    negations.launch(asarray(x), out, 2, grid=1, group=ITEMS)
    (a, b, c, d, e, f), other = x[:6], x[7, ::-1]
    assert_same(out, [*np.maximum([-a, -b, -abs(c), -d, -e], other), other * 3 - f, other - f * other])


@pytest.mark.parametrize("dtype", [float32, float16])
def test_a_loaded_value_crosses_a_barrier_though_its_memory_changes(dtype):
    @kernel
    def exchange(x, out):
        shared, i = local_array(float32, ITEMS), local_id()
        shared[i] = x[i] * 2
        barrier()
        near, far = shared[i], x[i]
        shared[i], x[i] = near + 100, far + 300
        barrier()
        out[i], out[ITEMS + i] = near + shared[ITEMS - 1 - i], far + x[ITEMS - 1 - i]

    x, out = np.arange(ITEMS, dtype=float32), empty((2, ITEMS))
    exchange.launch(asarray(x, dtype), out, grid=1, group=ITEMS)
    assert_same(out, [2 * x + 2 * x[::-1] + 100, x + x[::-1] + 300])


def test_a_loaded_value_outlasts_a_loop_that_changes_its_memory():
    @kernel
    def accumulate(x, trips: Value):
        first = x[local_id()]
        for _ in range(trips):
            x[local_id()] += first

    x = asarray(np.arange(ITEMS, dtype=float32))
    accumulate.launch(x, 3, grid=1, group=ITEMS)
    assert_same(x, 4 * np.arange(ITEMS, dtype=float32))


@pytest.mark.drivers
def test_a_long_sort_on_the_gpu_schedule(runtime, rng):
    keys = normal(rng, 9000)
    with use(twin(runtime, "gpu")):
        assert_same(prim.argsort(keys), np.argsort(keys, kind="stable"))


@pytest.mark.drivers
def test_attentions_gradients_on_the_gpu_schedule(runtime, rng):
    operands = [normal(rng, 2, 1, 100, 64) for _ in range(3)]
    _, grad, expected = differentiated(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, rng, *operands)
    with use(twin(runtime, "gpu")):
        found = dnn.attention_backward(*operands, grad, *dnn.attention_with_stats(*operands))
    for got, each in zip(found, expected, strict=False):
        assert_close(got, each)
