"""The simulated driver finds what it claims to find."""

import contextlib
import ctypes
import gc
import threading

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import DeviceError, OutOfMemoryError
from ruda.kernels.dsl import global_id, kernel
from tests.support import planted
from tests.support.processes import python, ruda, script
from tests.support.runtimes import twin
from tests.support.simulator import fault_of

pytestmark = pytest.mark.simulator
RISING, FALLING = 1, 2


@pytest.fixture
def simulator():
    library = ctypes.CDLL("libcuda.so.1")
    yield library
    library.simSetOrder(0)


@pytest.mark.parametrize("order", [RISING, FALLING])
@pytest.mark.parametrize(
    ("faulty", "group", "report"),
    [
        (planted.missing_barrier, 8, "missing barrier"),
        (planted.one_too_far, 8, "out-of-bounds write by thread 7"),
        (planted.misaligned_vector, 1, "misaligned"),
    ],
)
def test_a_planted_bug_is_caught_in_either_order(faulty, group, report, order, simulator):
    x = rk.asarray(np.zeros(8, np.float32))
    simulator.simSetOrder(order)
    assert report in fault_of(lambda: faulty.launch(x, grid=1, group=group))


def test_threads_really_run_in_both_orders(simulator):
    @kernel
    def last_writer(x):
        x[0] = global_id()

    x, seen = rk.empty(1, np.int32), []
    for order in (RISING, FALLING):
        simulator.simSetOrder(order)
        last_writer.launch(x, grid=1, group=8)
        seen.append(x.item())
    assert seen == [7, 0]


def test_a_product_is_fused_with_its_sum():
    @kernel
    def residue(x):
        x[0] = x[0] * x[1] - x[2]

    near_one = np.float32(1 + 2**-20)
    x = rk.asarray(np.array([near_one, near_one, near_one * near_one]))
    residue.launch(x, grid=1, group=1)
    assert x.numpy()[0] == 2**-40


def test_a_wrong_argument_size_is_refused(runtime, monkeypatch, capfd):
    x, enqueue = rk.ones(2), runtime._enqueue
    (x + x).numpy()
    monkeypatch.setattr(runtime, "_enqueue", lambda *args: enqueue(*args[:-1], args[-1][:-4]))
    with pytest.raises(DeviceError, match="failed while launching map_gpu"):
        x + x
    assert "wrong size of arguments" in capfd.readouterr().err


def test_a_missing_wait_between_streams_gives_stale_data(runtime):
    from pycuda import driver, gpuarray

    with runtime.context:
        array, stream = gpuarray.to_gpu(np.zeros(2, np.float32)), driver.Stream(1)
        array.set_async(np.ones(2, np.float32), stream)
        assert array.get().tolist() == [0, 0]
        stream.synchronize()
        assert array.get().tolist() == [1, 1]


def test_memory_dropped_on_another_thread_is_freed(runtime, simulator):
    gc.collect()
    other, before = twin(runtime), simulator.simLiveAllocations()
    held = [rk.empty(100, runtime=other)]
    assert simulator.simLiveAllocations() == before + 1
    thread = threading.Thread(target=lambda: (held.clear(), other.empty_cache()))
    thread.start()
    thread.join()
    assert simulator.simLiveAllocations() == before


def test_the_pool_makes_room_when_the_driver_is_out_of_memory(runtime):
    first, second = twin(runtime)._pool, twin(runtime)._pool
    with contextlib.ExitStack() as clean_up:
        clean_up.callback(first.release), clean_up.callback(second.release)
        held = first.take(2**30)
        second.take(2**27)
        assert second.take(2**30 - 2**27 - 2**24 - runtime.stats().cached_bytes).nbytes
        with pytest.raises(OutOfMemoryError):
            second.take(2**30 + 1)
        del held


def test_two_devices_do_not_mix():
    first, second = rk.ones(2), rk.ones(2, runtime="cuda:1")
    with pytest.raises(DeviceError, match="operands are on different devices"):
        first + second
    assert (first.to("cuda:1") + second).numpy().tolist() == [2, 2]
    assert rk.asarray(second.to_pycuda()).runtime is second.runtime


@pytest.mark.parametrize(
    ("variables", "code", "reason"),
    [
        ({"LD_LIBRARY_PATH": "broken"}, "", "PyCUDA finds no NVIDIA driver"),
        ({"PYTHONPATH": None}, "sys.modules['pycuda'] = None", "PyCUDA is not installed"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "", "the NVIDIA driver does not start"),
        ({}, "sys.modules['cuda.bindings'] = None", "NVRTC is missing"),
    ],
)
def test_a_missing_piece_is_named_and_opencl_takes_over(variables, code, reason, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    variables = {name: tmp_path if value == "broken" else value for name, value in variables.items()}
    main = f"import sys\n{code}\nimport ruda.dnn\nfrom ruda.kernels._cli import main\nsys.exit(main(['devices']))"
    run = python("-c", main, RUDA_RUNTIME=None, **variables)
    assert reason in run.stdout
    assert run.returncode == 0


def test_cuda_is_the_default_and_needs_no_pyopencl():
    code = "import sys; sys.modules['pyopencl'] = None; print((rk.ones(1) + 1).runtime.device.spec)"
    assert script(code, RUDA_RUNTIME=None) == "cuda:0"
    assert "Simulated GPU" in ruda("devices").stdout
