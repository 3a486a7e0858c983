"""DLPack on CUDA. The other side of each capsule is the real NumPy or PyTorch, told that the memory is the host's."""

import ctypes
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import ruda.kernels as rk
from ruda import dnn, prim
from ruda.core import DeviceError, OptionError, RudaError, bfloat16
from ruda.core.dtypes import COMPLEX_PART, FLOATS, INTEGERS, bool_
from tests.support.arrays import assert_same
from tests.support.cuda_peers import CPU, CUDA, Library, Producer, device_memory, field, numpy_view, relabelled
from tests.support.processes import python
from tests.support.simulator import counted

pytestmark = pytest.mark.simulator
HOST = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)
DTYPES = [bool_, *INTEGERS, *FLOATS, *COMPLEX_PART]
VERSIONS = [None, (1, 0)]
READ_ONLY, IS_COPIED = 1, 2


@pytest.fixture(autouse=True)
def context(runtime):
    with runtime.context:
        yield
        gc.collect()


def installed(name, monkeypatch):
    library = Library(name)
    for module, stand_in in library.modules().items():
        monkeypatch.setitem(sys.modules, module, stand_in)
    return library


@pytest.fixture(params=["torch", "cupy"])
def known(request, monkeypatch):
    return installed(request.param, monkeypatch)


@pytest.fixture(params=["torch", "cupy", "stranger"])
def peer(request, monkeypatch):
    return installed(request.param, monkeypatch)


def flags(capsule):
    return field(capsule, -8, ctypes.c_uint64).value


def in_pytorch(tensor, **options):
    capsule = relabelled(tensor.__dlpack__(**options), CUDA, CPU)
    rk.synchronize()
    return torch.from_dlpack(capsule)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_goes_to_pytorch_and_comes_from_it(dtype, version):
    host = np.arange(24).reshape(4, 6).astype(dtype)
    tensor = rk.asarray(host)
    theirs = in_pytorch(tensor[1:, 1::2].swapaxes(0, 1), max_version=version)
    assert (str(theirs.dtype), theirs.stride()) == (f"torch.{dtype}", (2, 6))
    assert theirs.tolist() == host[1:, 1::2].T.tolist()
    back = rk.from_dlpack(Producer(theirs, max_version=version), copy=False)
    assert (back.shape, back.strides) == ((3, 3), (2, 6))
    assert_same(back.as_strided((2,), (1,)), host[1, 1:3])


@pytest.mark.parametrize("key", [np.s_[::-1, 4:0:-2], np.s_[1, 2, ...], np.s_[:0], np.s_[None, 2:3, 1:2]], ids=str)
def test_views_go_to_numpy_and_come_from_it(key):
    tensor, memory = rk.asarray(HOST), device_memory(HOST)
    capsule = tensor[key].__dlpack__(max_version=(1, 0))
    rk.synchronize()
    np.testing.assert_array_equal(numpy_view(capsule), HOST[key], strict=True)
    borrowed = rk.asarray(Producer(memory[key]))
    assert (borrowed.shape, borrowed.dtype) == (HOST[key].shape, HOST.dtype)
    borrowed += 1
    expected = HOST.copy()
    expected[key] += 1
    np.testing.assert_array_equal(memory, expected)


def test_no_negative_stride_is_exported():
    tensor = rk.asarray(HOST)
    for key, is_shared in ((np.s_[::-1, 4:0:-2], False), (np.s_[1:0:-1], True), (np.s_[0:0:-1], True)):
        theirs = numpy_view(tensor[key].__dlpack__(max_version=(1, 0), copy=False if is_shared else None))
        assert min(theirs.strides) >= 0
        assert in_pytorch(tensor[key]).tolist() == HOST[key].tolist()
    with pytest.raises(BufferError, match="only as a copy"):
        tensor[::-1].__dlpack__(copy=False)


def test_a_byte_offset_and_missing_strides_are_understood():
    class Offset(Producer):
        def __dlpack__(self, stream):
            capsule = super().__dlpack__(stream=stream)
            field(capsule, 0, ctypes.c_uint64).value -= 24
            field(capsule, 32, ctypes.c_uint64).value, field(capsule, 40, ctypes.c_uint64).value = 0, 24
            return capsule

    assert_same(rk.from_dlpack(Offset(device_memory(HOST)[1:])), HOST[1:])


def test_the_capsule_names_its_version_and_its_device():
    tensor = rk.asarray(HOST, runtime="cuda:1")
    assert tensor.__dlpack_device__() == (CUDA, 1)
    for version, name in {None: "dltensor", (0, 8): "dltensor", (1, 0): "_versioned", (2, 1): "_versioned"}.items():
        capsule = tensor.__dlpack__(max_version=version)
        assert f'{name}"' in repr(capsule)
        assert (field(capsule, 8).value, field(capsule, 12).value) == (CUDA, 1)
    assert field(capsule, -32).value == 1


def test_read_only_memory_stays_so():
    memory = device_memory(HOST)
    memory.flags.writeable = False
    for tensor in (rk.from_dlpack(Producer(memory)), rk.asarray(HOST).imag):
        assert flags(capsule := tensor.__dlpack__(max_version=(1, 0))) == READ_ONLY
        assert not numpy_view(capsule).flags.writeable
        with pytest.raises(OptionError, match="read-only"):
            tensor += 1
        with pytest.raises(BufferError, match="readonly"):
            tensor.__dlpack__()
        assert flags(tensor.__dlpack__(max_version=(1, 0), copy=True)) == IS_COPIED


def test_copies_are_made_only_where_they_are_allowed():
    tensor, memory = rk.asarray(HOST), device_memory(HOST)
    in_pytorch(tensor, copy=True).zero_()
    rk.from_dlpack(Producer(memory), copy=True)[...] = 0
    assert_same(tensor, HOST)
    np.testing.assert_array_equal(memory, HOST)
    capsule = tensor.__dlpack__(dl_device=(CUDA, 1), max_version=(1, 0))
    assert (field(capsule, 12).value, flags(capsule)) == (1, IS_COPIED)
    np.testing.assert_array_equal(numpy_view(capsule), HOST)
    assert_same(moved := rk.from_dlpack(Producer(memory), runtime="cuda:1"), HOST)
    assert moved.runtime.device.index == 1
    with pytest.raises(BufferError, match="only as a copy"):
        tensor.__dlpack__(dl_device=(CUDA, 1), copy=False)
    with pytest.raises(BufferError, match="copy is False"):
        rk.from_dlpack(Producer(memory), runtime="cuda:1", copy=False)
    with pytest.raises(BufferError, match="no CUDA device 7"):
        tensor.__dlpack__(dl_device=(CUDA, 7))


def test_what_cannot_be_shared_is_refused():
    tensor, theirs = rk.asarray(HOST), torch.from_numpy(device_memory(HOST))
    for stream in (0, -2, 1.0, True, "1"):
        with pytest.raises(OptionError, match="stream must be"):
            tensor.__dlpack__(stream=stream)
    with pytest.raises(RudaError, match="share a tensor"):
        rk.jit(lambda x: x.__dlpack__())(tensor)
    with pytest.raises(DeviceError, match="require gradient"):
        rk.asarray(Producer(theirs.detach().requires_grad_()))
    with pytest.raises(RudaError, match=r"Unsupported dtype|float8_e5m2 is not supported"):
        rk.asarray(Producer(theirs.view(torch.float8_e5m2)))

    class Future(Producer):
        def __dlpack__(self, **options):
            field(capsule := super().__dlpack__(**options), -32).value = 2
            return capsule

    with pytest.raises(DeviceError, match="version 2 of DLPack"):
        rk.asarray(Future(theirs))


def test_a_spoiled_tensor_is_not_exported(runtime):
    spoiled = prim.take(rk.asarray(HOST), rk.asarray([99]), axis=0)
    for _ in range(2):
        with pytest.raises(IndexError, match="index 99"):
            spoiled.__dlpack__()
    runtime.clear_errors()


def test_asarray_prefers_dlpack_and_passes_its_stream():
    producer = Producer(device_memory(HOST))
    producer.__cuda_array_interface__ = None
    own = rk.runtime_for(stream := Library("cupy").Stream())
    assert rk.asarray(producer).runtime is not rk.asarray(producer, runtime=own).runtime is own
    assert producer.streams == [1, stream.ptr]


def test_a_producers_memory_lives_as_long_as_any_view_of_it():
    memory = device_memory(HOST)
    alive, view = weakref.ref(memory), rk.from_dlpack(Producer(memory))[1:]
    del memory
    assert_same(view, HOST[1:])
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize("version", VERSIONS)
def test_the_deleter_frees_the_tensor_however_it_is_called(runtime, version):
    def unused():
        kept.append(rk.asarray(HOST).__dlpack__(max_version=version))
        return kept.clear

    def on_a_thread_without_the_gil():
        kept.append(in_pytorch(rk.asarray(HOST), max_version=version))
        thread = threading.Thread(target=kept.clear)
        return lambda: (thread.start(), thread.join())

    def with_an_exception_pending():
        def fail():
            with pytest.raises(ZeroDivisionError):
                print(kept.pop(), 1 / len(kept))

        unused()
        return fail

    gc.collect()
    kept, before = [], runtime.stats().bytes_in_use
    for export in (unused, on_a_thread_without_the_gil, with_an_exception_pending):
        drop = export()
        assert runtime.stats().bytes_in_use == before + HOST.nbytes
        drop()
        assert runtime.stats().bytes_in_use == before


def test_capsules_may_live_until_the_process_ends():
    code = """
import numpy as np, ruda.kernels as rk
from tests.support.cuda_peers import Library, Producer, numpy_view
x = rk.asarray(np.ones(2))
unused, consumed = x.__dlpack__(), numpy_view(x.__dlpack__(max_version=(1, 0)))
with x.runtime.context:
    own = rk.runtime_for(Library("cupy").Stream())
borrowed = rk.from_dlpack(Producer(consumed), runtime=own)
print(borrowed.numpy())
"""
    run = python("-c", code)
    assert (run.returncode, run.stdout, run.stderr) == (0, "[1. 1.]\n", "")


def test_a_side_stream_and_ruda_take_turns_on_its_array(peer):
    array, side = peer.asarray(0 * HOST), peer.Stream()
    with peer.on(side):
        array.set(HOST)
        tensor = rk.asarray(array)
        tensor += 1
        np.testing.assert_array_equal(array.get(), HOST + 1)
        array.set(2 * HOST)
    tensor += 1
    with peer.on(side):
        np.testing.assert_array_equal(array.get(), 2 * HOST + 1)


def test_a_side_stream_and_ruda_take_turns_on_a_tensor(peer):
    tensor, side = rk.asarray(HOST) + 1, peer.Stream()
    with peer.on(side):
        array = peer.from_dlpack(tensor)
        np.testing.assert_array_equal(array.get(), HOST + 1)
        array.set(2 * HOST)
    tensor += 1
    with peer.on(side):
        np.testing.assert_array_equal(array.get(), 2 * HOST + 1)
        array.set(3 * HOST)
    del array
    assert_same(tensor, 3 * HOST)


def test_a_stream_that_becomes_current_later_is_followed_without_a_wait_on_the_host(known):
    tensor = rk.asarray(HOST)
    array = known.from_dlpack(tensor)

    def take_turns():
        for turn in range(12):
            # Nothing else keeps these streams alive.
            with known.on(known.Stream()):
                array.set(turn * HOST)
                tensor[...] += 1
                np.testing.assert_array_equal(array.get(), turn * HOST + 1)

    assert counted(take_turns).context_waits == 0


def test_a_strangers_stream_may_be_destroyed_after_the_exchange():
    tensor, peer = rk.asarray(HOST), Library("stranger")
    with peer.on(peer.Stream()):
        array = peer.from_dlpack(tensor)
        array.set(2 * HOST)
    assert_same(tensor + 1, 2 * HOST + 1)
    del array
    assert [counted(tensor.numpy).context_waits for _ in range(2)] == [1, 0]


def test_a_producer_may_reuse_memory_as_soon_as_ruda_drops_it(peer):
    array = peer.asarray(HOST)
    with peer.on(peer.Stream()):
        result = rk.asarray(array) + 1
        array.set(0 * HOST)
        array.get()
    assert_same(result, HOST + 1)


def test_the_pool_does_not_reuse_memory_that_a_consumer_still_writes(known, runtime):
    runtime.empty_cache()
    side, addresses, results = known.Stream(), set(), []

    def lend_and_drop():
        for _ in range(200):
            array = known.from_dlpack(rk.asarray(HOST))
            addresses.add(array.array.ctypes.data)
            with known.on(side):
                array.set(0 * HOST)
            del array
            results.append(rk.asarray(HOST))

    assert 1 <= counted(lend_and_drop).context_waits <= 200 // 32
    side.real.synchronize()
    assert all((result.numpy() == HOST).all() for result in results)
    assert len(addresses) < 200
    del results[:]
    runtime.empty_cache()
    assert runtime.stats().cached_bytes == 0


def test_jit_sees_a_consumers_writes_to_its_prepared_weights(known):
    x, weight = rk.asarray(HOST), rk.asarray(HOST)
    step = rk.jit(lambda x: x + prim.sum(weight))
    assert_same(step(x), HOST + HOST.sum())
    assert "prepared:" in step.explain(x)
    array = known.from_dlpack(weight)
    for factor in (2, 3):
        with known.on(known.Stream()):
            array.set(factor * HOST)
            assert_same(step(x), HOST + factor * HOST.sum())


def test_a_runtime_works_on_another_librarys_stream(known):
    side, array = known.Stream(), known.asarray(0 * HOST)
    own = rk.runtime_for(side)
    assert own.stream is side
    assert own is rk.runtime_for(type("Stream", (), {"__cuda_stream__": lambda self: (0, side.number)})())
    with rk.use(own), known.on(side):
        array.set(HOST)
        assert_same(rk.asarray(HOST) + array, 2 * HOST)
        result = rk.asarray(HOST) + 1
        # Without a handshake, only being on that stream puts the kernel before this read.
        np.testing.assert_array_equal(known.Array(numpy_view(result.__dlpack__(stream=-1))).get(), HOST + 1)
        assert own.time(lambda: result + 1) > 0


def test_a_replay_goes_to_another_librarys_stream(rng):
    library, matrix = Library("cupy"), rng.integers(-1, 2, (6, 6)).astype(np.float32)
    step = rk.jit(lambda x, w: dnn.matmul(dnn.matmul(dnn.matmul(x, w), w), w))
    with rk.use(rk.runtime_for(side := library.Stream())), library.on(side):
        x, w, results = rk.asarray(HOST), rk.asarray(matrix), []
        step(x, w).numpy()
        assert counted(lambda: results.extend(step(x, w) for _ in range(3))).graph_launches
        got = library.Array(numpy_view(results[-1].__dlpack__(stream=-1))).get()
    np.testing.assert_array_equal(got, HOST @ matrix @ matrix @ matrix)


def test_default_streams_and_other_things_for_runtime_for(runtime):
    from pycuda import gpuarray

    assert rk.runtime_for(types.SimpleNamespace(cuda_stream=0, device_index=1)) is rk.get_runtime("cuda:1")
    null = types.SimpleNamespace(ptr=0, device_id=-1, wait_event=None)
    with rk.get_runtime("cuda:1").context:
        assert rk.runtime_for(null) is rk.get_runtime("cuda:1")
    assert rk.runtime_for(null) is runtime
    with pytest.raises(DeviceError, match="in each thread"):
        rk.runtime_for(types.SimpleNamespace(ptr=2, wait_event=None))
    for other in (gpuarray.to_gpu(HOST), 5, None, bfloat16):
        with pytest.raises(DeviceError, match="runtime_for: needs a"):
            rk.runtime_for(other)
