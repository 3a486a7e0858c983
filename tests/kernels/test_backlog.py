"""Launches wait in order for kernels that are still compiling, and a compile that fails gives no number."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import KernelError, OptionError
from ruda.kernels._render import OpenCLPrinter
from ruda.kernels._runtime import cache, queue
from ruda.kernels.dsl import kernel
from ruda.kernels.plan import plans
from ruda.kernels.tune import LocalTuner, Tunable, TunableSet
from tests.support.runtimes import twin

pytestmark = pytest.mark.threads

VALUES = np.array([1, 2, 3], np.float32)
BINARIES = {}


class Gate:
    """Holds up a runtime's compiles until it is `open`, and fails those that begin while it `is_broken`."""

    def __init__(self, runtime):
        self.runtime, self.open, self.is_broken, self.inside = runtime, threading.Event(), False, threading.Semaphore(0)
        self._job_for, runtime._compile_job = runtime._compile_job, self._job
        runtime._sure_group_items = runtime.limits.group_items

    def _job(self, printer, source):
        job, is_broken = self._job_for(printer, source), self.is_broken
        key = cache.key("gate", self.runtime._toolchain(printer.function), source)

        def held():
            self.inside.release()
            assert self.open.wait(60)
            if is_broken:
                raise KernelError(f"{printer.function.name}: broken")
            return BINARIES.get(key) or BINARIES.setdefault(key, job())

        return held


@pytest.fixture
def gate(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RUDA_COMPILE_JOBS", "2")
    with rk.use(twin(runtime)) as other:
        yield (gate := Gate(other))
        gate.open.set()


def test_python_goes_on_while_kernels_compile_side_by_side(gate):
    x = rk.asarray(VALUES)
    y = (x + x) * x
    assert all(gate.inside.acquire(timeout=60) for _ in range(2))
    assert (x.runtime.stats().compiles, x.runtime.stats().launches) == (2, 2)
    gate.open.set()
    assert y.numpy().tolist() == [2, 8, 18]


def test_memory_that_a_waiting_launch_reads_may_be_dropped_and_reused(gate):
    host, results = VALUES.copy(), []
    for _ in range(4):
        x = rk.asarray(host)
        results.append(x + x)
        del x
        host += 1
    gate.open.set()
    np.testing.assert_array_equal([each.numpy() for each in results], [2 * (VALUES + step) for step in range(4)])


def test_the_backlog_is_bounded(gate, monkeypatch):
    monkeypatch.setattr(queue, "_MOST_WAITING", 8)
    total = x = rk.asarray(VALUES)
    threading.Timer(0.3, gate.open.set).start()
    for _ in range(40):
        total = total + x
    assert gate.open.is_set()
    assert total.numpy().tolist() == [41, 82, 123]


def test_another_library_finds_the_work_done(gate):
    x = rk.asarray(VALUES)
    y = x + x
    threading.Timer(0.1, gate.open.set).start()
    if x.runtime.device.backend == "opencl":
        assert y.to_pyopencl().get().tolist() == [2, 4, 6]
    else:
        with x.runtime.context:
            assert y.to_pycuda().get().tolist() == [2, 4, 6]


def is_interrupted(call, moment):
    """Runs `call` with Ctrl-C at the runtime's `moment`th entry to a function, or return from one of C's."""
    moments = itertools.count()

    def interrupt(frame, event, _):
        code = frame.f_code
        is_ours = Path(code.co_filename).stem in ("queue", "compiler", "runtime") and code.co_name != "<genexpr>"
        if is_ours and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_moment_of_sending_neither_loses_nor_repeats_work(gate, monkeypatch):
    monkeypatch.setattr(cache, "load", lambda key: None)
    for moment in itertools.count():
        gate.open.clear()
        for compiled in (plans, gate.runtime._programs, gate.runtime._handles):
            compiled.clear()
        total = rk.asarray(VALUES)
        for factor in (10, 100):
            total += rk.asarray(factor * VALUES)
        gate.open.set()
        was_interrupted = is_interrupted(gate.runtime._send_backlog, moment)
        assert total.numpy().tolist() == [111, 222, 333], moment
        if not was_interrupted:
            break
    assert moment > 20


def test_a_failure_spoils_what_depends_on_it_and_nothing_else(gate):
    x = rk.asarray(VALUES)
    gate.is_broken = True
    spoiled = x * x
    gate.is_broken = False
    derived, sound = spoiled + x, x + x
    gate.open.set()
    with pytest.raises(KernelError, match=r"map_\w+: broken"):
        sound.numpy()
    assert sound.numpy().tolist() == [2, 4, 6]
    for action in (spoiled.numpy, derived.numpy, derived.numpy, partial(derived.__add__, x)):
        with pytest.raises(KernelError, match="broken"):
            action()
    with ThreadPoolExecutor(1) as threads, pytest.raises(KernelError, match="broken"):
        threads.submit(derived.numpy).result()
    del spoiled, derived, action
    assert [(x + x).numpy().tolist() for _ in range(3)] == [[2, 4, 6]] * 3


def test_a_kernel_that_failed_is_tried_again_by_each_call(gate):
    x, gate.is_broken = rk.asarray(VALUES), True
    x * x
    gate.open.set()
    with pytest.raises(KernelError, match="broken"):
        rk.synchronize()
    with pytest.raises(KernelError, match="broken"):
        x * x
    gate.is_broken = False
    assert (x * x).numpy().tolist() == [1, 4, 9]


def test_a_users_launch_raises_from_the_call(gate):
    @kernel
    def mine(x):
        x[0] = 7

    x, gate.is_broken = rk.asarray(VALUES), True
    gate.open.set()
    with pytest.raises(KernelError, match="mine: broken"):
        mine.launch(x, grid=1, group=1)
    assert x.numpy().tolist() == [1, 2, 3]


def test_the_tuner_passes_over_a_candidate_that_does_not_compile(gate):
    def broken(x):
        gate.is_broken = True
        try:
            return x * x
        finally:
            gate.is_broken = False

    gate.open.set()
    candidates = [Tunable("broken", broken), Tunable("plain", lambda x: x + x)]
    tunables = TunableSet(lambda x: 0, lambda x: (rk.asarray(VALUES),), candidates)
    assert LocalTuner("backlog").execute(tunables, rk.asarray(VALUES), tune=True).numpy().tolist() == [2, 4, 6]


def test_the_number_of_jobs_must_be_a_number(gate, monkeypatch):
    monkeypatch.setenv("RUDA_COMPILE_JOBS", "many")
    with pytest.raises(OptionError, match="RUDA_COMPILE_JOBS"):
        rk.ones(3)


@pytest.mark.opencl
def test_other_opencl_drivers_compile_on_a_thread_and_are_flushed(runtime, tmp_path, monkeypatch):
    class Printer(OpenCLPrinter):
        def render(self):
            return super().render() + damage

    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    other, flushes, damage = twin(runtime), [], ""
    other._is_pocl_cpu, other._flush = False, lambda: flushes.append(type(other)._flush(other))
    other._printer = lambda function: Printer(function, 32, False, other._skips_header)
    x = rk.asarray(VALUES, runtime=other)
    assert (x + x).numpy().tolist() == [2, 4, 6]
    assert len(cache.entries()) == 1
    flushes.clear()
    for _ in range(64):
        x + x
    assert 1 <= len(flushes) <= 3
    damage = "nonsense;"
    with pytest.raises(KernelError, match=r"(?s)map_\w+: .* cannot compile it.*error: .*:\d+:1: "):
        (x * x).numpy()
