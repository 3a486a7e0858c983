import gc
import types

import numpy as np
import pytest
import torch

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import DeviceError, DTypeError, OptionError, ShapeError, bfloat16
from tests.support.arrays import assert_same
from tests.support.processes import python

pytestmark = pytest.mark.cuda
NON_BLOCKING = 1
HOST = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def cuda(runtime):
    """PyCUDA, with the primary context current."""
    from pycuda import driver, gpuarray

    with runtime.context:
        yield types.SimpleNamespace(Stream=driver.Stream, to_gpu=gpuarray.to_gpu, driver=driver)
        gc.collect()


def described(array, **changes):
    return types.SimpleNamespace(__cuda_array_interface__={**array.__cuda_array_interface__, **changes}, owner=array)


def test_a_gpuarray_is_shared_both_ways(cuda, runtime):
    array = cuda.to_gpu(HOST)
    tensor, before = rk.asarray(array[1:, ::-2]), runtime.stats().bytes_in_use
    tensor *= 2
    expected = HOST.copy()
    expected[1:, ::-2] *= 2
    np.testing.assert_array_equal(array.get(), expected)
    assert (tensor.runtime, runtime.stats().bytes_in_use) == (runtime, before)
    array.set(HOST)
    assert_same(tensor, HOST[1:, ::-2])


def test_gpuarrays_are_operands_and_outputs(cuda):
    array, out = cuda.to_gpu(HOST), cuda.to_gpu(HOST)
    assert_same(dnn.matmul(array[1:, 1:5], HOST), HOST[1:, 1:5] @ HOST)
    prim.relu(array, out=out)
    np.testing.assert_array_equal(out.get(), np.maximum(HOST, 0))


def test_two_wrappers_of_one_allocation_are_seen_to_overlap(cuda):
    host = np.arange(5000, dtype=np.float32)
    array = cuda.to_gpu(host)
    prim.relu(array[:-100], out=array[100:])
    np.testing.assert_array_equal(array.get()[100:], host[:-100])


def test_an_exported_array_keeps_its_memory():
    array = (rk.asarray(HOST) + 1)[1:].to_pycuda()
    others = [rk.zeros(HOST.shape) for _ in range(4)]
    assert_same(rk.asarray(array), HOST[1:] + 1)
    with others[0].runtime.context:
        np.testing.assert_array_equal(array.get(), HOST[1:] + 1)


def test_the_array_interface_round_trips():
    host = HOST.astype(bfloat16)
    tensor = rk.asarray(host)
    assert (tensor.__cuda_array_interface__["strides"], tensor.__cuda_array_interface__["stream"]) == (None, 1)
    assert_same(rk.asarray(described(tensor[::-1, 1:])), host[::-1, 1:])
    assert rk.asarray(described(tensor[:0])).shape == (0, 6)


def test_work_is_ordered_with_a_producers_stream_in_both_directions(cuda):
    array, stream, result = cuda.to_gpu(0 * HOST), cuda.Stream(NON_BLOCKING), np.empty_like(HOST)
    rk.synchronize()
    array.set_async(HOST, stream)
    tensor = rk.asarray(described(array, stream=stream.handle))
    tensor += 1
    array.get_async(stream, result)
    stream.synchronize()
    np.testing.assert_array_equal(result, HOST + 1)
    array.set_async(2 * HOST, stream)
    assert_same(tensor, 2 * HOST)


def test_a_stream_has_one_runtime_and_is_ordered_with_the_default_one(cuda, runtime):
    stream = cuda.Stream(NON_BLOCKING)
    own = rk.runtime_for(stream)
    assert own is rk.runtime_for(stream) is not runtime
    x, array = rk.asarray(HOST, runtime=own), cuda.to_gpu(0 * HOST)
    array.set_async(HOST)
    y = x + array
    assert (y.runtime, y.__cuda_array_interface__["stream"]) == (own, stream.handle)
    y += 1
    np.testing.assert_array_equal(y.to_pycuda().get(), 2 * HOST + 1)
    prim.relu(x, out=array)
    np.testing.assert_array_equal(array.get(), np.maximum(HOST, 0))
    with pytest.raises(DeviceError, match="different queues"):
        x + rk.ones(1)


def test_bad_arrays_are_named(cuda):
    array = cuda.to_gpu(HOST)
    address = array.__cuda_array_interface__["data"][0]
    with pytest.raises(OptionError, match="read-only"):
        rk.asarray(described(array, data=(address, True)))[...] = 0
    with pytest.raises(ShapeError, match="multiples of its 4-byte elements"):
        rk.asarray(described(array, data=(address + 2, False)))
    with pytest.raises(DTypeError, match="has a mask"):
        rk.asarray(described(array, mask=array))
    with pytest.raises(DTypeError, match="byte order"):
        rk.asarray(described(array, typestr=">f4"))
    with pytest.raises(ShapeError, match="as_strided"):
        rk.asarray(array[1:]).as_strided((1,), (1,), -1)
    with pytest.raises(DeviceError, match=r'to_pyopencl: .*\.to\("opencl"\)'):
        rk.ones(1).to_pyopencl()


@pytest.mark.parametrize(
    "code",
    [
        "import pycuda.autoinit; from pycuda import gpuarray; a = gpuarray.to_gpu(np.ones(2, 'f'))\n"
        "x = rk.asarray(a); x += 1; print(a.get()); assert x.runtime is not rk.get_runtime()",
        "import threading; kept = []\n"
        "t = threading.Thread(target=lambda: kept.append(rk.ones(2) + 1)); t.start(); t.join(); print(kept[0].numpy())",
        "x = rk.ones(2) + 1; print(x.numpy()); x + 1; x.runtime.context.handle.push()",
    ],
    ids=["the caller's own context", "opened on a thread that ends", "interrupted between a push and its pop"],
)
def test_the_process_ends_cleanly(code):
    run = python("-c", f"import numpy as np, ruda.kernels as rk\n{code}")
    assert (run.returncode, run.stdout, run.stderr) == (0, "[2. 2.]\n", "")


@pytest.mark.hardware
def test_pytorch_tensors_are_shared_both_ways(runtime):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    peer = torch.as_tensor(HOST, device=f"cuda:{runtime.device.index}").T * 2
    tensor = rk.asarray(peer)
    tensor += 1
    np.testing.assert_array_equal(peer.cpu(), HOST.T * 2 + 1)
    np.testing.assert_array_equal(torch.as_tensor(tensor * 2, device=peer.device).cpu(), HOST.T * 4 + 2)


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_real_side_streams_are_followed(name, runtime):
    library = pytest.importorskip(name)
    if name == "torch" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    side = library.cuda.Stream() if name == "torch" else library.cuda.Stream(non_blocking=True)
    # Each step is long enough for an unordered one to overtake it.
    for where in (runtime, rk.runtime_for(side)):
        with rk.use(where), torch.cuda.stream(side) if name == "torch" else side:
            array = library.from_dlpack(ours := rk.zeros(2**27))
            theirs = array + 1
            borrowed = rk.asarray(theirs)
            for _ in range(20):
                array += theirs
                ours += 1
                borrowed += 0
                theirs *= 1
            assert (float(array.min()), float(array.max())) == (40, 40)
