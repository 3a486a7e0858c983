import threading

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import DeviceError, ShapeError
from ruda.kernels.dsl import global_id, kernel
from tests.support.arrays import assert_same

pytestmark = pytest.mark.opencl
HOST = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module")
def cl():
    import pyopencl.array

    return pyopencl


@pytest.fixture(scope="module")
def context(cl):
    return cl.Context([rk.get_runtime().queue.device])


@pytest.fixture(scope="module")
def queue(cl, context):
    return cl.CommandQueue(context)


def test_an_array_is_shared_both_ways_on_its_own_queue(cl, queue):
    array = cl.array.to_device(queue, HOST)
    tensor = rk.asarray(array[1:, ::-2])
    tensor *= 2
    expected = HOST.copy()
    expected[1:, ::-2] *= 2
    np.testing.assert_array_equal(array.get(), expected)
    assert tensor.runtime is rk.runtime_for(queue) is not rk.get_runtime()
    array += 1
    assert_same(tensor, expected[1:, ::-2] + 1)


def test_arrays_are_operands_outputs_and_kernel_arguments(cl, queue):
    @kernel
    def negate(x):
        x[global_id()] = -x[global_id()]

    array, out = cl.array.to_device(queue, HOST), cl.array.empty(queue, HOST.shape, np.float32)
    assert_same(dnn.matmul(array[1:, 1:5], HOST), HOST[1:, 1:5] @ HOST)
    prim.relu(array, out=out)
    negate.launch(out, grid=HOST.size, group=1)
    np.testing.assert_array_equal(out.get(), -np.maximum(HOST, 0))
    assert rk.zeros_like(cl.array.empty(queue, (0, 2), np.int8)).runtime is rk.runtime_for(queue)


def test_arrays_that_share_a_buffer_are_seen_to_overlap(cl, queue):
    host = np.arange(5000, dtype=np.float32)
    array = cl.array.to_device(queue, host)
    tail = cl.array.Array(queue, (5000 - 1024,), np.float32, data=array.data[4096:])
    prim.relu(array[:-1024], out=tail)
    np.testing.assert_array_equal(array.get()[1024:], host[:-1024])


def test_an_exported_buffer_stays_out_of_the_pool(runtime):
    view = (rk.asarray(HOST) + 1).to_pyopencl()[1:]
    others = [rk.zeros(HOST.shape) for _ in range(4)]
    np.testing.assert_array_equal(view.get(), HOST[1:] + 1)
    assert rk.asarray(view).runtime is runtime is others[0].runtime
    assert not hasattr(others[0], "__cuda_array_interface__")


@pytest.mark.parametrize("keeps_a_queue", [True, False])
def test_work_on_another_queue_is_waited_for(keeps_a_queue, cl, queue):
    array, other, gate = (
        cl.array.to_device(queue, 0 * HOST),
        cl.CommandQueue(queue.context),
        cl.UserEvent(queue.context),
    )
    array.add_event(cl.enqueue_copy(other, array.data, HOST, is_blocking=False, wait_for=[gate]))
    shared = array if keeps_a_queue else array.with_queue(None)
    prim.relu(shared, out=shared)
    threading.Timer(1, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    np.testing.assert_array_equal(shared.get(queue if keeps_a_queue else other), np.maximum(HOST, 0))


def test_bad_queues_and_arrays_are_named(cl, queue):
    array = cl.array.to_device(queue, HOST)
    with pytest.raises(DeviceError, match="matmul: operands are on different queues"):
        dnn.matmul(array, array.with_queue(cl.CommandQueue(queue.context)).T)
    with pytest.raises(DeviceError, match="relu: operands are on different queues"):
        prim.relu(rk.asarray(HOST), out=array)
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(DeviceError, match="needs an in-order queue"):
        rk.runtime_for(cl.CommandQueue(queue.context, properties=unordered))
    with pytest.raises(DeviceError, match="runtime_for: needs a"):
        rk.runtime_for("opencl")
    with pytest.raises(ShapeError, match="reach outside its buffer"):
        rk.asarray(cl.array.Array(queue, (25,), np.float32, data=array.data))
    with pytest.raises(DeviceError, match="to_pycuda"):
        rk.asarray(array).to_pycuda()


def test_tiny_work_on_an_exported_tensor_is_on_the_queue_at_once():
    x = rk.ones(4) + 1
    array = x.to_pyopencl()
    assert array.get().tolist() == [2] * 4
    x += rk.ones(4) * 3
    assert array.get().tolist() == [5] * 4
