"""An error that only the device can see stays with its cause: the call, its thread and what it has spoiled."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.kernels import require
from ruda.kernels.dsl import kernel

COMPLAINT = "take: index 99 is out of range"


@pytest.fixture
def table(runtime):
    yield rk.asarray([1.0, 2.0, 3.0, 4.0])
    runtime.clear_errors()


def in_another_thread(call):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(call).result()


@pytest.mark.threads
def test_the_thread_that_queued_a_bad_index_gets_the_error(table):
    prim.take(table, [0, 99])
    assert in_another_thread(lambda: prim.take(table, [3, 0]).numpy().tolist()) == [4, 1]
    in_another_thread(rk.synchronize)
    with pytest.raises(IndexError, match=COMPLAINT):
        rk.synchronize()
    rk.synchronize()


@pytest.mark.threads
def test_a_spoiled_result_raises_in_any_thread(table):
    bad = prim.take(table, [0, 99])
    with pytest.raises(IndexError, match=COMPLAINT):
        in_another_thread(bad.numpy)
    with pytest.raises(IndexError, match=COMPLAINT):
        table.numpy()


@pytest.mark.parametrize("computed", ["before the error is raised", "after it"])
def test_what_is_computed_from_a_spoiled_result_never_reads_as_good(table, computed):
    bad, good = prim.take(table, [0, 99]), prim.take(table, [0, 1])
    if computed == "after it":
        with pytest.raises(IndexError):
            rk.synchronize()
    updated = rk.zeros(4)
    updated[:2] += bad
    for result in (bad, bad[:1], bad + good, prim.sum(bad), dnn.matmul(bad, good), updated):
        for read in (rk.Tensor.numpy, repr, pickle.dumps):
            with pytest.raises(IndexError, match=COMPLAINT):
                read(result)
    assert (good + good).numpy().tolist() == [2, 4]
    assert table.numpy().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("call", [lambda x: prim.take(x, [99], 0), lambda x: prim.index_add(x, [99], 1.0, 0)])
def test_a_result_without_elements_is_spoiled_too(call):
    x = rk.zeros((4, 0))
    bad = call(x)
    for _ in range(2):
        with pytest.raises(IndexError, match="index 99 is out of range"):
            bad.numpy()
    assert x.numpy().shape == (4, 0)


def test_a_users_kernel_spoils_only_what_it_writes(table):
    @kernel
    def add(a, b, left, right, index: rk.dsl.Value):
        (left if index == 0 else right)[0] = a[0] + b[0]

    left, right = rk.zeros(1), rk.zeros(1)
    add.launch(prim.take(table, [99]), table, left, right, 0, grid=1, group=1)
    for _ in range(2):
        with pytest.raises(IndexError, match=COMPLAINT):
            left.numpy()
    assert table.numpy().tolist() == [1, 2, 3, 4]


def test_one_bad_call_among_hundreds_spoils_only_its_own_result(table):
    good, bad = rk.asarray([1]), rk.asarray([99])
    results = [prim.take(table, bad if call == 70 else good) for call in range(200)]
    with pytest.raises(IndexError, match=COMPLAINT):
        rk.synchronize()
    with pytest.raises(IndexError, match=COMPLAINT):
        results.pop(70).numpy()
    assert {result.item() for result in results} == {2}


@pytest.mark.host
def test_a_running_total_does_not_collect_the_calls_that_went_well(table):
    total, index = rk.zeros(1), rk.asarray([1])
    for _ in range(1000):
        total += prim.take(table, index)
    assert len(total._storage.faults) < 100
    assert total.item() == 2000


def test_spoiled_memory_is_not_shared_with_another_library(table, runtime):
    bad = prim.take(table, [0, 99])
    with pytest.raises(IndexError, match=COMPLAINT):
        bad.to_pyopencl() if runtime.device.backend == "opencl" else bad.to_pycuda()


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x, good: x.__setitem__(..., 2.0),
        lambda x, good: x.__setitem__(..., good + good),
        lambda x, good: prim.add(good, good, out=x),
    ],
)
def test_only_overwriting_all_of_a_spoiled_tensor_mends_it(table, overwrite):
    bad, good = prim.take(table, [0, 99]), rk.ones(2)
    overwrite(bad[:1], good[:1])
    bad += good
    for _ in range(2):
        with pytest.raises(IndexError, match=COMPLAINT):
            bad.numpy()
    overwrite(bad, good)
    assert bad.numpy().tolist() == [2, 2]


def test_clearing_the_errors_lets_a_spoiled_tensor_be_read(table, runtime):
    prim.index_add(table, [0, 99], 1.0, 0, out=table)
    runtime.clear_errors()
    assert table.numpy().tolist() == [1, 2, 3, 4]


def _is_less(a, b):
    return a < b


@pytest.mark.parametrize("length", [0, 3, 700])
def test_a_requirement_fails_if_any_position_does(table, length):
    x, result = rk.asarray(np.arange(2 * length, dtype=np.float32).reshape(2, length)), table.copy()
    require(_is_less, x, rk.asarray(2.0 * length), message="unseen", spoils=[result])
    assert result.numpy().tolist() == [1, 2, 3, 4]
    require(_is_less, x, rk.asarray(2.0 * length - 1), message="x is {too} large", spoils=[result])
    for _ in range(2 * bool(length)):
        with pytest.raises(RuntimeError, match=r"x is \{too\} large"):
            (result + 1).numpy()
    rk.synchronize()
