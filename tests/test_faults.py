"""The whole product under faults. Each runs in a process of its own, which must not hang, abort or be wrong."""

import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from ruda.kernels._runtime import cache
from tests.support.processes import python, script

pytestmark = [pytest.mark.host, pytest.mark.opencl]

# Several packages' kernels, with scratch memory, checked against NumPy.
WORK = """
from ruda import dnn, fft, prim

def work(seed, runtime=None):
    host = np.random.default_rng(seed).standard_normal((24, 24), np.float32)
    x = rk.asarray(host, runtime=runtime)
    np.testing.assert_allclose(dnn.matmul(x, x).numpy(), host @ host, atol=1e-4)
    np.testing.assert_allclose(prim.sum(x * x, 1).numpy(), (host * host).sum(1), rtol=1e-5)
    return x
"""
CAP = """
import os, resource

def cap(more):
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))
"""


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """A cache folder that has the kernels of `work`."""
    folder = tmp_path_factory.mktemp("warm")
    script(WORK + "work(0)", RUDA_CACHE_DIR=folder)
    return folder


def run(code, folder, **variables):
    return script(WORK + CAP + textwrap.dedent(code), RUDA_CACHE_DIR=folder, RUDA_RUNTIME="opencl:cpu", **variables)


def test_work_goes_on_after_memory_has_run_out(warm):
    code = """
        kept, held = work(0), []
        before = kept.numpy()
        cap(2**29)
        for size in (2**24, 2**20):
            try:
                while True:
                    held.append(rk.empty(size))
            except MemoryError as error:
                print(type(error).__name__)
        held.clear()
        # Only by giving back what the pool has cached.
        large = rk.empty(2**26)
        work(1)
        print((kept.numpy() == before).all())
    """
    assert run(code, warm).split() == ["OutOfMemoryError", "OutOfMemoryError", "True"]


@pytest.mark.parametrize("size", [2**24, 2**18])
def test_memory_that_is_dropped_after_running_out_goes_back_to_the_host(warm, tmp_path, size):
    code = f"""
        large, held = rk.ones(2**26), []
        work(0)
        os.environ["RUDA_CACHE_DIR"] = {str(tmp_path)!r}
        cap(2**29)
        try:
            while True:
                held.append(rk.ones({size}))
        except MemoryError:
            held.clear()
        print(large.numpy().min(), prim.max(large[:9] - 3).item())
    """
    assert run(code, warm) == "1.0 -2.0"


def test_a_kernel_compiles_with_little_address_space_to_spare(tmp_path):
    code = """
        x = rk.asarray([3.0])
        cap(2**26)
        print((x * x).item())
    """
    assert run(code, tmp_path) == "9.0"


def test_a_read_takes_back_the_pools_unused_memory(warm):
    code = """
        large = rk.empty(2**26)
        work(0)
        cap(2**29)
        rk.empty(3 * 2**25)
        print(large.numpy().size)
    """
    assert run(code, warm) == str(2**26)


HUGE = """
rk.empty((2**40, 2**40))
rk.zeros(2**63)
rk.ones(2**64 + 1)
rk.full(2**40, 1.0)
rk.arange(2**62)
rk.arange(0, 1e300)
rk.zeros_like(wide(2**40))
rk.asarray(np.broadcast_to(np.float32(0), (2**20, 2**20)))
wide(2**40).copy()
wide(2**40).numpy()
wide(2**40).astype("float64")
wide(2**40, 2**40)
wide(2**20, 1) + wide(2**20)
prim.where(wide(2**20, 1), wide(2**20), 1.0)
prim.prelu(wide(2**40), wide(1))
prim.random_normal(2**62, seed=0)
prim.sum(wide(2**40, 2), 1)
prim.cumsum(wide(2**40))
prim.sort(wide(2**40))
prim.topk(wide(2**40, 2), 1)
prim.take(wide(2, 2**20), index(2**20), 0)
prim.index(wide(2, 2), (index(2**20, 1), index(2**20)))
prim.index_add(wide(2**40), index(1), 1.0, 0)
prim.searchsorted(wide(2), wide(2**40))
prim.bincount(index(1), minlength=2**40)
prim.concatenate([wide(2**39)] * 2)
prim.pad(wide(2, 2), 2**30)
prim.pad(wide(2, 2), 2**30, "reflect")
prim.flip(wide(2**40))
dnn.matmul(wide(2**20, 2), wide(2, 2**20))
dnn.linear(wide(2**20, 2), wide(2**20, 2))
dnn.linear_backward(wide(2**20, 2**20), wide(2, 2**20), wide(2**20, 2))
dnn.conv2d(wide(1, 1, 3, 3), wide(1, 1, 3, 3), padding=2**30)
dnn.conv2d_x_backward(wide(1, 1, 2**20, 2**20), wide(1, 1, 1, 1), wide(1, 1, 1, 1), stride=2**20)
dnn.conv1d_weight_backward(wide(1, 2**20, 1), wide(2**20, 2**20, 1), wide(1, 2**20, 1))
dnn.conv_transpose2d(wide(1, 1, 3, 3), wide(1, 1, 3, 3), stride=2**30)
dnn.prepare_conv(wide(2**20, 2**20, 1))
dnn.deform_conv2d(wide(1, 1, 2**20, 2**20), wide(1, 2, 2**20, 2**20), wide(1, 1, 1, 1))
dnn.max_pool2d(wide(1, 1, 2**21, 2**21), 2)
dnn.avg_pool2d_backward(wide(1, 1, 2**20, 2**20), wide(1, 1, 1, 1), kernel_size=2**20)
dnn.adaptive_avg_pool2d(wide(1, 1, 2, 2), 2**30)
dnn.interpolate(wide(1, 1, 2, 2), 2**30, mode="bicubic")
dnn.interpolate(wide(1, 1, 2), scale_factor=2.0**40)
dnn.interpolate_backward(wide(1, 1, 2**40), wide(1, 1, 2), mode="linear")
dnn.grid_sample(wide(1, 1, 2, 2), wide(1, 2**20, 2**20, 2))
dnn.softmax(wide(2**20, 2**20))
dnn.layer_norm(wide(2**20, 2**20))
dnn.group_norm(wide(2**20, 2, 2**20), groups=2)
dnn.cross_entropy(wide(2**40, 2), index(2**40))
dnn.attention(wide(1, 2**38, 8), wide(1, 2, 8), wide(1, 2, 8))
dnn.ctc_alpha_beta(wide(2**20, 1, 2), index(1, 2**20), index(1), index(1))
fft.fft(wide(4), 2**40)
fft.rfft(wide(4), 2**40 + 15)
fft.irfft(wide(4), 2**62)
fft.fftn(wide(2, 2), (2**30, 2**30))
fft.fftshift(wide(2**40))
fft.fftfreq(2**40)
"""


def test_a_result_beyond_the_device_is_refused_at_once(warm):
    code = f"""
        from ruda.core import RudaError
        one, zero = rk.asarray([1.0]), rk.asarray([0])
        wide, index = lambda *shape: one.expand(*shape), lambda *shape: zero.expand(*shape)
        work(0)
        cap(2**29)
        for line in {HUGE.split(chr(10))[1:-1]}:
            before = one.runtime.stats()
            try:
                eval(line)
                print("accepted:", line)
            except RudaError:
                pass
            except Exception as error:
                print(repr(error), "from", line)
            after = one.runtime.stats()
            if (after.launches, after.compiles) != (before.launches, before.compiles):
                print("not at once:", line)
        work(1)
    """
    complaints = run(code, warm)
    assert not complaints, complaints


def test_eight_threads_share_a_runtime_from_its_first_use(tmp_path):
    code = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)

        def repeat(thread):
            for step in range(25):
                runtime = work(100 * thread + step).runtime
                if step % 8 == thread:
                    runtime.empty_cache()
            return runtime

        with ThreadPoolExecutor(8) as threads:
            (runtime,) = set(threads.map(repeat, range(8)))
        print(runtime.stats().launches, runtime.stats().bytes_in_use)
        before = runtime.stats().launches
        work(0)
        print(200 * (runtime.stats().launches - before), 0)
    """
    found, expected = run(code, tmp_path).splitlines()
    assert found == expected


def test_two_runtimes_work_side_by_side(warm):
    code = """
        import pyopencl as cl
        from concurrent.futures import ThreadPoolExecutor
        first = rk.get_runtime()
        context = cl.Context([first.queue.device])
        second = rk.runtime_for(cl.CommandQueue(context))
        with ThreadPoolExecutor(2) as threads:
            a, b = threads.map(lambda runtime: [work(seed, runtime) for seed in range(30)][-1], (first, second))
        try:
            dnn.matmul(a, b)
        except Exception as error:
            print(type(error).__name__, (a.numpy() == b.to(first).numpy()).all())
    """
    assert run(code, warm) == "DeviceError True"


def test_a_read_does_not_wait_for_a_thread_that_keeps_queueing(warm):
    code = """
        import threading
        x, is_read, launches = rk.ones((384, 384)), threading.Event(), []

        def queue():
            while not is_read.is_set() and len(launches) < 20_000:
                launches.append(dnn.matmul(x, x).shape)

        dnn.matmul(x, x).numpy()
        (thread := threading.Thread(target=queue)).start()
        while len(launches) < 600:
            is_read.wait(0.01)
        rk.synchronize()
        total = rk.asarray(x.numpy()).numpy().sum()
        is_read.set()
        thread.join()
        print(total, len(launches) < 20_000)
    """
    assert run(code, warm) == "147456.0 True"


@pytest.mark.parametrize(
    "busy",
    [
        "work(0)",
        "x.numpy()",
        "prim.elementwise(lambda a, row=next(rows): a * row)(x)",
        "prim.take(dnn.matmul(x, x), index)",
    ],
)
def test_exit_is_clean_while_a_daemon_thread_is_inside(warm, tmp_path, busy):
    (program := tmp_path / "daemon.py").write_text(
        "import numpy as np, ruda.kernels as rk"
        + WORK
        + textwrap.dedent(f"""
            import itertools, threading
            x, index, rows, is_busy = rk.ones((384, 384)), rk.asarray([1]), itertools.count(1), threading.Event()

            def repeat():
                while True:
                    {busy}
                    is_busy.set()

            threading.Thread(target=repeat, daemon=True).start()
            is_busy.wait()
            threading.Event().wait(0.2)
        """)
    )
    done = python(
        program, timeout=120, RUDA_CACHE_DIR=shutil.copytree(warm, tmp_path / "cache"), RUDA_RUNTIME="opencl:cpu"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_function_that_runs_at_exit_may_still_use_another_thread(warm):
    code = """
        import atexit, threading
        may_start = threading.Event()
        thread = threading.Thread(target=lambda: may_start.wait() and print(work(1).shape), daemon=True)
        atexit.register(lambda: may_start.set() or thread.join())
        thread.start()
        work(0)
    """
    assert run(code, warm) == "(24, 24)"


def test_work_goes_on_after_ctrl_c_at_any_moment(warm):
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        work(0)
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 300):
            x = rk.asarray(np.ones((24, 24), np.float32))
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(200):
                    dnn.matmul(x, x * x).numpy()
            except KeyboardInterrupt:
                pass
            assert (x.numpy() == 1).all()
            work(1)
        print("right")
    """
    assert run(code, warm) == "right"


def test_memory_is_flat_over_100000_launches(warm):
    code = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        x, one = rk.asarray(np.zeros((24, 24), np.float32)), rk.asarray(np.ones((24, 24), np.float32))
        for step in range(110_000):
            if step == 10_000:
                before = resident(), x.runtime.stats().peak_bytes
            x = x + one
        print(x.numpy().min(), resident() - before[0] < 2**22, x.runtime.stats().peak_bytes - before[1])
    """
    assert run(code, warm) == "110000.0 True 0"


COMPILES = "work(0)\nprint(rk.get_runtime().stats().compiles)"


@pytest.mark.parametrize("damage", ["truncated", "swapped", "another driver's", "folders"])
def test_a_damaged_or_foreign_cache_is_compiled_again(damage, warm, tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    entries = sorted((warm / "kernels").iterdir())
    for entry, other in zip(entries, entries[1:] + entries[:1], strict=True):
        target = tmp_path / "kernels" / entry.name
        if damage == "another driver's":
            cache.store(entry.stem, b"\x7fELF\xff" + entry.read_bytes()[::-1])
        elif damage == "folders":
            target.mkdir()
        else:
            target.write_bytes(other.read_bytes() if damage == "swapped" else entry.read_bytes()[:-1])
    assert int(run(COMPILES, tmp_path)) >= 3


def test_processes_fill_one_cache_at_once(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        assert max(map(int, threads.map(lambda _: run(COMPILES, tmp_path), range(3)))) >= 1
    assert run(COMPILES, tmp_path) == "0"
    assert all("-" not in entry.name for entry in (tmp_path / "kernels").iterdir())


TUNE = """
import sys, time
import ruda.kernels as rk
from ruda.kernels.tune import LocalTuner, Tunable, TunableSet

def slow(x):
    if "stall" in sys.argv:
        print("tuning", flush=True)
        time.sleep(300)
    return x + x

tunables = TunableSet(lambda x: 0, lambda x: (x.copy(),), [Tunable("plain", lambda x: x + x), Tunable("slow", slow)])
x = rk.asarray([1.0, 2.0])
print(LocalTuner("killed").execute(tunables, x, tune=True).numpy(), x.runtime.stats().tunings)
"""


def test_a_kill_during_tuning_stores_no_winner(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    (program := tmp_path / "tune.py").write_text(TUNE)
    with subprocess.Popen([sys.executable, program, "stall"], stdout=subprocess.PIPE, text=True) as victim:
        assert victim.stdout.readline() == "tuning\n"
        victim.kill()
    assert victim.returncode == -signal.SIGKILL
    assert [python(program).stdout for _ in range(2)] == ["[2. 4.] 1\n", "[2. 4.] 0\n"]
