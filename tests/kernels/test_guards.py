"""Faults that crash or hang a bare OpenCL driver. Each runs in a process of its own."""

import ctypes
import os
import shutil
import sys

import numpy as np
import pytest

from ruda.kernels._runtime.opencl import devices, pocl_target
from tests.support.processes import python, ruda, script

pytestmark = [pytest.mark.host, pytest.mark.opencl]

ADD = "print((rk.asarray([1.0]) + 2).item(), rk.get_runtime().stats().compiles)"
SPIN = """
import _thread, os, threading, time
import ruda.kernels as rk
from ruda.kernels.dsl import Value, kernel

@kernel
def spin(out, steps: Value):
    x = out[0]
    for _ in range(steps):
        x = x * 0.5 + 1
    out[0] = x

out = rk.zeros(1)
spin.launch(out, 2**40, grid=1, group=1)
threading.Timer(1, _thread.interrupt_main).start()
try:
    rk.synchronize()
except KeyboardInterrupt:
    print("interrupted", flush=True)
    os._exit(0)
"""


def test_a_second_process_compiles_nothing_until_the_cache_is_cleared(tmp_path):
    (tmp_path / "scratch").mkdir()
    cache = {"RUDA_CACHE_DIR": tmp_path, "TMPDIR": tmp_path / "scratch"}
    assert (script(ADD, **cache), script(ADD, **cache)) == ("3.0 1", "3.0 0")
    assert not list((tmp_path / "scratch").iterdir())
    (tmp_path / "kernels" / "notes.txt").write_text("not ours")
    assert "0 entries" not in ruda("cache", "show", **cache).stdout
    assert ruda("cache", "clear", **cache).returncode == 0
    assert [path.name for path in (tmp_path / "kernels").iterdir()] == ["notes.txt"]


def test_the_command_ends_quietly_when_its_reader_has_left(tmp_path):
    code = """
import os, sys
from ruda.kernels._cli import main
reading, writing = os.pipe()
os.dup2(writing, 1)
os.close(reading)
sys.exit(main(["cache", "show"]))
"""
    run = python("-c", code, RUDA_CACHE_DIR=tmp_path)
    assert (run.returncode, run.stderr) == (1, "")


def test_no_cache_folder_needs_to_be_writable(tmp_path):
    (tmp_path / "file").touch()
    assert script(ADD, HOME=tmp_path / "file", XDG_CACHE_HOME=None, RUDA_CACHE_DIR=None) == "3.0 1"


def test_the_log_shows_compiles():
    assert "ruda: map_" in python("-c", "import ruda.kernels as rk; rk.ones(1)", RUDA_LOG="Debug").stderr


def test_a_forked_child_is_told_to_spawn():
    code = """
        import os
        x = rk.ones(2)
        if not os.fork():
            for action in (x.numpy, lambda: x + 1, lambda: rk.zeros(1)):
                try:
                    action()
                except Exception as error:
                    print(type(error).__name__, "spawn" in str(error))
            raise SystemExit
        os.wait()
        print(x.numpy())
    """
    assert script(code).splitlines() == ["DeviceError True"] * 3 + ["[1. 1.]"]


def test_ctrl_c_ends_a_long_wait(tmp_path):
    (tmp_path / "spin.py").write_text(SPIN)
    assert python(tmp_path / "spin.py", timeout=60).stdout == "interrupted\n"


def test_exit_with_work_queued():
    assert script("x = rk.ones(2**22)\nfor _ in range(200): x = x + 1\nprint('done')") == "done"


def test_memory_that_the_host_refuses_is_an_exception(runtime):
    code = """
        import os, resource
        (rk.ones(9) + 1).numpy()
        used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, resource.RLIM_INFINITY))
        try:
            rk.ones(2**27).numpy()
        except MemoryError as error:
            print(type(error).__name__, (rk.ones(9) + 1)[0].item())
    """
    assert script(code, RUDA_RUNTIME="opencl:cpu") == "OutOfMemoryError 2.0"


def test_pocl_workers_are_pinned_only_when_every_core_is_ours():
    code = """
        import os
        {}
        rk.ones(1).numpy()
        pinned = [os.sched_getaffinity(int(t)) for t in os.listdir("/proc/self/task")]
        print(sorted({{min(cores) for cores in pinned if len(cores) == 1}}), "POCL_AFFINITY" in os.environ)
    """
    cores, cpu = sorted(os.sched_getaffinity(0)), {"RUDA_RUNTIME": "opencl:pocl", "OPENBLAS_NUM_THREADS": 1}
    everywhere = len(cores) in (1, os.cpu_count())
    assert script(code.format(""), POCL_AFFINITY=None, **cpu) == f"{cores if everywhere else []} False"
    assert (
        script(code.format(f"os.sched_setaffinity(0, [{cores[-1]}])"), POCL_AFFINITY=None, **cpu)
        == f"{cores[-1:]} False"
    )


def test_pips_pocl_without_a_linker_is_reported_instead_of_aborting(tmp_path):
    fragile = [i for i, handle in enumerate(devices.handles()) if devices.is_fragile(handle)]
    if not fragile:
        pytest.skip("pip's PoCL exists only for x86-64 Linux")
    (tmp_path / "ld").symlink_to(shutil.which("false"))
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable)])
    variables = {"RUDA_RUNTIME": f"opencl:{fragile[0]}", "RUDA_CACHE_DIR": tmp_path, "COMPILER_PATH": tmp_path}
    run = python("-c", "import ruda.kernels as rk; rk.ones(1).numpy()", PATH=path, **variables)
    assert run.returncode == 1
    assert "cannot link kernels" in run.stderr
    assert "pocl-opencl-icd" in run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="pip's PoCL exists only for Linux")
@pytest.mark.parametrize(
    ("triple", "name", "lacking", "expected"),
    [
        (b"x86_64-unknown-linux-gnu", b"generic", "", b"haswell"),
        (b"x86_64-unknown-linux-gnu", b"generic", "fma", b"generic"),
        (b"x86_64-unknown-linux-gnu", b"znver3", "", b"znver3"),
        (b"x86_64-unknown-linux-gnu", b"generic-rv64", "", b"generic-rv64"),
        (b"aarch64-unknown-linux-gnu", b"generic", "", b"generic"),
    ],
)
def test_only_a_cpu_that_pips_pocl_cannot_name_is_renamed(triple, name, lacking, expected):
    vendor, triple, name = map(ctypes.create_string_buffer, (b"generic", triple, name))
    record = np.tile(np.array([0, 1, 2**47 - 1, 2**64 - 1], np.uint64), 64)
    record[[70, 79, 80]] = [ctypes.addressof(text) for text in (vendor, triple, name)]
    features = {"sse2", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "abm"} - {lacking}
    pocl_target.name_cpu(record.ctypes.data, features)
    assert (name.value, vendor.value) == (expected, b"generic")
