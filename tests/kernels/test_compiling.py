"""What can go wrong around a compile costs time, or is an exception. Each runs in a process of its own."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ruda.core import OptionError
from ruda.kernels._runtime import cache
from tests.support.processes import python, script

pytestmark = [pytest.mark.host, pytest.mark.opencl]

ONE = "x = rk.asarray([3.0])\n"
INTERRUPTED = """
import sys, ruda.kernels as rk
from ruda import prim
x = rk.asarray([3.0])
(x + x).item()
try:
    print("compiling", flush=True)
    for constant in range(10**6):
        prim.elementwise(lambda x: x * constant)(x).item()
except KeyboardInterrupt:
    print("interrupted", (x * x).item(), flush=True)
sys.stdin.read()
"""
# It takes the terminal's part once, so that the signal comes at the moment that PoCL cannot bear.
LINKER = """#!/bin/sh
note="$(dirname "$0")/group"
[ -e "$note" ] && group=$(cat "$note") && rm "$note" && kill -INT "-$group" && sleep 1
exec {real} "$@"
"""


def children(pid):
    return [child for each in Path(f"/proc/{pid}/task").glob("*/children") for child in each.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_ctrl_c_from_a_terminal_ends_a_compile_and_workers_end_with_their_parent(tmp_path):
    (program := tmp_path / "program.py").write_text(INTERRUPTED)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    (tmp_path / "ld").write_text(LINKER.format(real=shutil.which("ld")))
    (tmp_path / "ld").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    variables = {**os.environ, "RUDA_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": path}
    with subprocess.Popen([sys.executable, program], env=variables, start_new_session=True, **pipes) as victim:
        assert victim.stdout.readline() == "compiling\n"
        (tmp_path / "pid").write_text(str(victim.pid))
        (tmp_path / "pid").rename(tmp_path / "group")
        assert victim.stdout.readline() == "interrupted 9.0\n"
        workers = children(victim.pid)
        victim.send_signal(signal.SIGKILL)
    assert workers
    for _ in range(300):
        if any(map(is_running, workers)):
            time.sleep(0.1)
    assert not any(map(is_running, workers))


def test_a_program_may_ignore_sigchld(tmp_path):
    code = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n" + ONE + "print((x + x).item())"
    assert script(code, RUDA_CACHE_DIR=tmp_path) == "6.0"


def test_a_linker_that_goes_missing_is_named_and_may_come_back(tmp_path):
    code = """
import os
from ruda.core import DeviceError
rk.get_runtime()
path, os.environ["PATH"] = os.environ["PATH"], ""
try:
    (x + x).item()
except DeviceError as error:
    print("binutils" in str(error))
os.environ["PATH"] = path
print((x + x).item())
"""
    assert script(ONE + code, RUDA_CACHE_DIR=tmp_path).split() == ["True", "6.0"]


def test_the_cache_folder_may_be_deleted_and_a_worker_killed_in_mid_run(tmp_path):
    code = """
import glob, os, shutil, signal
(x + x).item()
shutil.rmtree(os.environ["RUDA_CACHE_DIR"])
print((x * x).item())
workers = [pid for each in glob.glob("/proc/self/task/*/children") for pid in open(each).read().split()]
assert workers
for worker in workers:
    os.kill(int(worker), signal.SIGKILL)
print((x - x).item(), (x + x).item())
"""
    assert script(ONE + code, RUDA_CACHE_DIR=tmp_path / "cache").split() == ["9.0", "0.0", "6.0"]


@pytest.mark.parametrize("kilobytes", [0, 24, 60])
def test_a_full_disk_under_the_cache_and_the_temporary_folder_costs_only_time(tmp_path, kilobytes):
    mount = f"mount -t tmpfs -o size={kilobytes + 4}k none {tmp_path} && echo > {tmp_path}/filler"
    code = "import ruda.kernels as rk\n" + ONE + "print((x + x).item(), (x * x).item())"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh", sys.executable]
    variables = {**os.environ, "RUDA_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    run = subprocess.run([*command, "-c", code], env=variables, capture_output=True, text=True, timeout=300)
    assert (run.stdout, run.stderr) == ("6.0 9.0\n", "")


COUNTED = """
import glob, sys
import ruda.kernels as rk
from ruda import prim
open(sys.argv[1], "x")
x = rk.asarray([3.0])
results = [prim.elementwise(lambda x: x * constant)(x) for constant in range(2, 7)]
total = sum(result.item() for result in results)
print(total, sum(len(open(each).read().split()) for each in glob.glob("/proc/self/task/*/children")))
"""


@pytest.mark.parametrize(("jobs", "workers"), [(0, 1), (1, 1), (2, 2)])
def test_workers_are_bounded_and_do_not_import_the_main_module(tmp_path, jobs, workers):
    (program := tmp_path / "program.py").write_text(COUNTED)
    run = python(program, tmp_path / "imported", RUDA_CACHE_DIR=tmp_path, RUDA_COMPILE_JOBS=jobs)
    assert (run.stdout, run.stderr) == (f"60.0 {workers}\n", "")


def test_a_limit_on_address_space_leaves_compiling_to_the_calling_thread():
    code = """
        import resource
        from ruda.kernels._runtime import workers
        before = workers.jobs()
        resource.setrlimit(resource.RLIMIT_AS, (2**36, resource.RLIM_INFINITY))
        print(before > 0, workers.jobs())
    """
    assert script(code, RUDA_COMPILE_JOBS=None) == "True 0"


SLOW = """
import time, ruda.kernels as rk
runtime = rk.get_runtime()
job_for = runtime._compile_job
runtime._compile_job = lambda *args: lambda job=job_for(*args): time.sleep({seconds}) or job()
x = rk.asarray([3.0])
"""


def on_a_terminal(code, folder):
    """What `code` prints, and what it shows on a terminal that is its standard error."""
    ours, theirs = pty.openpty()
    variables = {**os.environ, "RUDA_CACHE_DIR": str(folder), "TERM": "xterm", "RUDA_COMPILE_JOBS": "1"}
    with subprocess.Popen([sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE, stderr=theirs) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        return run.stdout.read().decode(), shown.decode()


def test_a_long_compile_shows_progress_on_a_terminal_and_a_cached_kernel_does_not(tmp_path):
    code = SLOW.format(seconds=2) + "print((x + x).item())"
    printed, shown = on_a_terminal(code, tmp_path)
    assert printed == "6.0\n"
    assert "compiling kernels for the cache, 0 of 1" in shown
    assert "map_" in shown
    assert shown.count("\n") <= 1
    assert shown.endswith("\x1b[2K"), "the line is erased"
    assert on_a_terminal(code, tmp_path) == ("6.0\n", "")


def test_a_long_compile_is_silent_in_a_pipe(tmp_path):
    run = python("-c", SLOW.format(seconds=2) + "print((x + x).item())", RUDA_CACHE_DIR=tmp_path, FORCE_COLOR=1)
    assert (run.stdout, run.stderr) == ("6.0\n", "")


def test_a_program_that_ends_on_ctrl_c_starts_no_more_compiles(tmp_path):
    code = SLOW.format(seconds="print('compiling', flush=True) or 3") + "x + x, x * x, x - x\nraise KeyboardInterrupt"
    run = python("-c", code, RUDA_CACHE_DIR=tmp_path, RUDA_COMPILE_JOBS=1)
    assert run.stdout.count("compiling") < 3
    assert run.stderr.endswith("\nKeyboardInterrupt\n")


def test_a_function_that_runs_at_exit_after_ctrl_c_gets_its_results(tmp_path):
    code = "import atexit\nys = x + x, x * x\natexit.register(lambda: print(*map(float, ys)))\nraise KeyboardInterrupt"
    run = python("-c", SLOW.format(seconds=1) + code, RUDA_CACHE_DIR=tmp_path, RUDA_COMPILE_JOBS=1)
    assert run.stdout == "6.0 9.0\n"


def test_a_failure_that_nothing_read_is_logged_at_exit(tmp_path):
    run = python("-c", SLOW.format(seconds="1 / 0") + "x + x", RUDA_CACHE_DIR=tmp_path, RUDA_COMPILE_JOBS=1)
    assert run.stderr.startswith("at exit: map_")


def test_the_cache_drops_the_entries_that_were_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RUDA_CACHE_MIB", "1")
    for number in range(60):
        cache.store(f"entry{number}", bytes(40_000))
        os.utime(tmp_path / f"kernels/entry{number}.ruda", (number, number))
        assert cache.load("entry0")
        assert sum(cache.entries().values()) <= 2**20
    kept = [number for number in range(60) if cache.load(f"entry{number}")]
    assert kept == [0, *range(61 - len(kept), 60)]
    assert len(kept) > 20


def test_a_cache_limit_must_be_a_number(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RUDA_CACHE_MIB", "1 GB")
    with pytest.raises(OptionError, match="RUDA_CACHE_MIB"):
        cache.store("entry", b"")
