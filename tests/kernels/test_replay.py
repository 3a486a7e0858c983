"""`Replay` gives what an `Executor` does, from less work on the host and no more memory."""

import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ruda.kernels as rk
from ruda.core import KernelError
from ruda.core.dtypes import float32, uint8
from ruda.core.metadata import dense
from ruda.kernels._runtime import queue
from ruda.kernels._runtime.opencl import pocl, pocl_commands
from ruda.kernels.dsl import global_id, kernel, local_array
from ruda.kernels.dsl.arguments import pointer, scalar, size
from ruda.kernels.plan import Builder, Executor, Recording, Ref, Replay, Scalar
from ruda.kernels.plan._arena import Lifetime
from ruda.kernels.plan._stages import divide
from ruda.kernels.skeletons import report
from ruda.kernels.storage import storage_of, tensor_over
from tests.kernels.test_backlog import gate  # noqa: F401 (a fixture)
from tests.support.processes import script
from tests.support.runtimes import twin

ONE, GIVEN = Scalar.of(1.0, float32), Scalar(float32, 0)


@kernel
def axpy(a, x, y, out, x_length, y_length, length):
    i = global_id()
    if i < length:
        out[i] = a * x[i % x_length] + y[i % y_length]


@kernel
def checked_copy(x, out, record):
    i = global_id()
    if x[i] < 0:
        report(record, i, 0)
    out[i] = x[i]


@pytest.fixture(autouse=True)
def _short_lists(runtime, monkeypatch):
    """Plans as short as these would otherwise run one launch at a time."""
    monkeypatch.setattr(type(runtime), "_shortest_list", 1)


def add(plan, x, y, a=ONE, *, length=None, out=None):
    """`a * x + y`, with each repeated or cut to the length of the result."""
    out = plan.empty(dense((length or x.size,), float32)) if out is None else out
    group = 1 if plan.runtime.schedule == "cpu" else 16
    views = {"x": pointer(x), "y": pointer(y), "out": pointer(out)}
    lengths = {"x_length": size(x.size), "y_length": size(y.size), "length": size(out.size)}
    plan.launch(axpy, -(-out.size // group), group, out.size, a=scalar(a), **views, **lengths)
    return out


def checked(plan, x, message="negative at {value}", spoils=()):
    out, record = plan.empty_like(x), plan.check(message, spoils=spoils)
    plan.launch(checked_copy, x.size, 1, x.size, x=pointer(x), out=pointer(out), record=pointer(record))
    return out


def planned(function, *lengths, runtime=None):
    plan, inputs = Builder(runtime or rk.get_runtime(), "test"), [Ref.new(dense((n,), float32)) for n in lengths]
    return plan.finish(inputs, function(plan, *inputs))


def call(replay, *tensors, starts=None, numbers=()):
    storages = replay.run([storage_of(x) for x in tensors], starts, replay.convert(numbers))
    return [tensor_over(replay.runtime, storages[at.slot], at.view) for at in replay.results]


def compiled(plan, **options):
    """A replay whose kernels are ready, so that it does not run as an `Executor`."""
    replay = Replay(plan, **options)
    for each in plan.calls:
        assert plan.runtime._finish(plan.runtime._program(each.kernel)) is None
    return replay


def ramp(length=8, first=0):
    return rk.asarray(np.arange(first, first + length, dtype=np.float32))


def values(x):
    return x.numpy().tolist()


def chain(plan, x, y, *, steps=5, a=ONE):
    for _ in range(steps):
        x = add(plan, y, x, a)
    return [x]


def peak_of(runtime, function):
    runtime.reset_peak()
    before = runtime.stats().bytes_in_use
    function()
    return runtime.stats().peak_bytes - before


@pytest.mark.parametrize("seed", range(6))
def test_a_random_plan_gives_what_numpy_does(seed, runtime, monkeypatch):
    monkeypatch.setattr("ruda.kernels.plan._stages._LEAST_SAVING", 1 if seed > 1 else 2**20)
    rng = np.random.default_rng(seed)
    # Every other plan needs several arenas.
    device = twin(runtime, allocation_bytes=1024) if seed % 2 else runtime
    steps = [(*rng.integers(max(n - 6, 0), n, 2), rng.integers(1, 200), rng.random() < 0.3) for n in range(3, 40)]
    kept = [*rng.choice(range(3, 39), 2 * seed, replace=False), 39]

    def function(plan, *arrays):
        arrays = list(arrays)
        for x, y, length, is_given in steps:
            arrays.append(add(plan, arrays[x], arrays[y], GIVEN if is_given else ONE, length=int(length)))
        return [arrays[position] for position in kept]

    replay, calls = compiled(planned(function, 5, 70, 33, runtime=device)), []
    hosts = [np.zeros(length, np.float32) for length in (5, 70, 33)]
    tensors = [rk.asarray(each).to(device) for each in hosts]
    for turn, number in enumerate((2.0, -1.0, -1.0, 0.5)):
        hosts[turn % 3] = rng.standard_normal(hosts[turn % 3].size, np.float32)
        tensors[turn % 3] = rk.asarray(hosts[turn % 3]).to(device)
        arrays = [each.astype(np.float64) for each in hosts]
        for x, y, length, is_given in steps:
            arrays.append((number if is_given else 1) * np.resize(arrays[x], length) + np.resize(arrays[y], length))
        calls.append((call(replay, *tensors, numbers=[number]), [arrays[position] for position in kept]))
    for got, expected in (pair for both in calls for pair in zip(*both, strict=True)):
        np.testing.assert_allclose(got.numpy(), expected, atol=1e-5 * abs(expected).max())


def test_inputs_may_move_either_way_and_be_viewed_as_another_type():
    plan, x = Builder(rk.get_runtime(), "test"), Ref.new(dense((1024,), uint8))
    floats = x.view(dense((8,), float32)._replace(offset=32))
    replay, given = compiled(plan.finish([x], chain(plan, floats, floats, steps=2))), ramp(100)
    for start in (0, 64, -128, -128, None):
        first = 32 + (start or 0) // 4
        (result,) = call(replay, given, starts=None if start is None else [start])
        assert values(result) == [3 * value for value in range(first, first + 8)]


def test_a_written_input_gets_a_new_version_and_launches_are_counted(runtime):
    replay = compiled(planned(lambda plan, x, y: [add(plan, add(plan, x, y), y, out=x)], 8, 8))
    x, y = ramp(), ramp(first=1)
    versions, launches = [storage_of(each).version for each in (x, y)], runtime.stats().launches
    call(replay, x, y)
    assert (storage_of(x).version != versions[0], storage_of(y).version) == (True, versions[1])
    assert runtime.stats().launches == launches + 2
    assert values(x) == [3 * value + 2 for value in range(8)]


def test_a_plan_may_launch_nothing():
    x = ramp()
    assert values(call(Replay(planned(lambda plan, x: [x], 8)), x)[0]) == values(x)


@pytest.mark.parametrize("steps", [20, 41])
def test_scratch_is_shared_and_goes_back_to_the_pool(steps, runtime):
    plan, x = planned(functools.partial(chain, steps=steps), 256, 256), ramp(256)
    replay, before = compiled(plan), runtime.stats().bytes_in_use
    assert replay.scratch_bytes <= 2 * 1024
    assert peak_of(runtime, lambda: call(replay, x, x)) <= peak_of(runtime, lambda: call(Executor(plan), x, x))
    assert runtime.stats().bytes_in_use == before


def test_a_late_result_does_not_add_to_early_scratch(runtime, monkeypatch):
    def hourglass(plan, x):
        for length in (1024, 128, 128, 768):
            x = add(plan, x, x, length=length)
        return [x]

    monkeypatch.setattr("ruda.kernels.plan._stages._LEAST_SAVING", 1)
    replay, x, results = compiled(planned(hourglass, 8)), ramp(), []
    assert peak_of(runtime, lambda: results.extend(call(replay, x))) == 4 * (1024 + 128)
    assert values(results[0]) == [16 * value for value in range(8)] * 96


@pytest.mark.parametrize("seed", range(20))
def test_arrays_that_live_together_never_share_a_byte(seed, monkeypatch):
    monkeypatch.setattr("ruda.kernels.plan._stages._LEAST_SAVING", 1)
    rng, count, arrays = np.random.default_rng(seed), 100, {}
    for slot in range(80):
        first = int(rng.integers(count))
        last = min(first + int(rng.geometric(0.15)), count - 1)
        ends = [(-1, last), (first, count), (first, last)][min(slot % 8, 2)]
        arrays[slot] = Lifetime(256 * int(rng.integers(1, 20)), *ends)
    sizes = {slot: x.nbytes for slot, x in arrays.items() if x.first < 0}
    for stage in divide(arrays, count, first_slot=80, most=2**13):
        sizes.update(stage.fresh)
        assert sum(sizes.values()) == stage.nbytes
        for time in stage.span:
            live = [(*stage.places.get(at, (at, 0)), x.nbytes) for at, x in arrays.items() if x.first <= time <= x.last]
            assert all(offset + nbytes <= sizes[buffer] for buffer, offset, nbytes in live)
            assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(sorted(live)))
        sizes = {slot: nbytes for slot, nbytes in sizes.items() if slot not in stage.dead}
    assert sizes.keys() == {slot for slot, x in arrays.items() if x.last == count}


def test_results_hold_scratch_until_they_are_written(runtime):
    def forward(plan, x):
        saved = chain(plan, x, x)
        for _ in range(4):
            saved.append(add(plan, saved[-1], x))
        return saved

    replay, x = compiled(planned(forward, 256)), ramp(256)
    assert replay.scratch_bytes == 0
    assert [values(each)[1] for each in call(replay, x)] == [6, 7, 8, 9, 10]


@pytest.mark.parametrize("make", [Executor, compiled])
def test_donated_inputs_make_room_for_results(make, runtime, monkeypatch):
    monkeypatch.setattr("ruda.kernels.plan._stages._LEAST_SAVING", 1)
    plan = planned(lambda plan, *saved: [add(plan, add(plan, x, x), x) for x in saved], *[256] * 16)
    replay, inputs, found = make(plan, donated=range(16)), [storage_of(ramp(256, n)) for n in range(16)], []
    assert peak_of(runtime, lambda: found.extend(replay.run(inputs, None, []))) <= 3 * 1024
    assert inputs == [None] * 16
    results = [values(tensor_over(runtime, found[at.slot], at.view)) for at in replay.results]
    assert results == [[3 * value for value in range(n, n + 256)] for n in range(16)]


def test_memory_may_be_freed_between_calls(runtime):
    replay = compiled(planned(chain, 8, 8))
    for first in range(4):
        assert values(call(replay, ramp(), ramp(first=first))[0]) == [6 * value + 5 * first for value in range(8)]
        runtime.empty_cache()


def test_a_fault_spoils_only_what_depends_on_it(runtime):
    def function(plan, x, y, cache):
        good, bad = add(plan, checked(plan, y, "never"), y), add(plan, checked(plan, x), y)
        add(plan, bad, y, out=cache)
        return [add(plan, bad, y), add(plan, good, y)]

    replay, cache = compiled(planned(function, 8, 8, 8)), ramp()
    assert [values(each)[1] for each in call(replay, ramp(), ramp(), cache)] == [3, 3]
    bad, good = call(replay, ramp(first=-1), ramp(), cache)
    with pytest.raises(IndexError, match="negative at 0"):
        runtime.synchronize()
    assert values(good)[1] == 3
    later, _ = call(replay, cache, ramp(), ramp())
    for spoiled in (bad, cache, later):
        with pytest.raises(IndexError, match="negative at 0"):
            spoiled.numpy()
    assert values(call(replay, ramp(), ramp(), ramp())[0])[1] == 3


@pytest.mark.parametrize("make", [Executor, compiled])
def test_a_check_spoils_the_arrays_that_it_names(make, runtime):
    def function(plan, x, y, unused):
        named, other = add(plan, y, y), add(plan, y, y)
        checked(plan, x, spoils=[named, unused])
        return [add(plan, named, y), add(plan, other, y)]

    bad, good = call(make(planned(function, 8, 8, 8)), ramp(first=-1), ramp(), unused := ramp())
    for spoiled in (bad, unused):
        with pytest.raises(IndexError):
            spoiled.numpy()
    assert values(good)[1] == 3


def test_a_fault_passes_between_inputs_that_are_one_storage():
    def function(plan, x, written, read):
        add(plan, checked(plan, x), x, out=written)
        return [add(plan, read, read)]

    (result,) = call(compiled(planned(function, 8, 8, 8)), ramp(first=-1), both := ramp(), both)
    for _ in range(2):
        with pytest.raises(IndexError):
            result.numpy()


def test_a_plan_may_have_more_checks_than_a_table_has_records():
    def function(plan, x):
        for _ in range(70):
            x = checked(plan, x)
        return [x]

    replay = compiled(planned(function, 2))
    assert [values(call(replay, ramp(2, first))[0]) for first in range(3)] == [[0, 1], [1, 2], [2, 3]]


def test_another_librarys_memory_is_read_and_written(runtime):
    replay = compiled(planned(lambda plan, x, y: [add(plan, add(plan, x, y), y, out=x)], 8, 8))
    for first in range(2):
        host = np.arange(first, first + 8, dtype=np.float32)
        if runtime.device.backend == "opencl":
            from pyopencl.array import to_device

            theirs = to_device(runtime.queue, host)
            call(replay, rk.asarray(theirs), ramp())
            got = theirs.get()
        else:
            from pycuda.gpuarray import to_gpu

            with runtime.context:
                theirs = to_gpu(host)
                call(replay, rk.asarray(theirs), ramp())
                got, theirs = theirs.get(), None
        assert got.tolist() == (host + 2 * np.arange(8)).tolist()


@pytest.mark.opencl
@pytest.mark.parametrize("flag", ["USE_HOST_PTR", "COPY_HOST_PTR"])
def test_part_of_another_librarys_buffer_is_read_and_written(flag, runtime):
    import pyopencl as cl
    from pyopencl.array import Array

    host = np.arange(1, 2049, dtype=np.float32)
    whole = cl.Buffer(runtime.queue.context, getattr(cl.mem_flags, flag), hostbuf=host)
    theirs = Array(runtime.queue, 8, np.float32, data=whole.get_sub_region(4096, 32))
    call(compiled(planned(lambda plan, x, y: [add(plan, add(plan, x, y), y, out=x)], 8, 8)), rk.asarray(theirs), ramp())
    assert theirs.get().tolist() == [1025 + 3 * value for value in range(8)]


def test_each_kernel_has_its_own_local_memory_and_its_own_rule_for_denormals(runtime):
    def swapped_product(x, out):
        first, second = local_array(float32, 40), local_array(float32, 8)
        for i in range(8):
            first[i], second[i] = x[i], x[i] * 0.5
        for i in range(8):
            out[i] = first[7 - i] * second[i]

    def function(plan, x):
        results = [plan.empty_like(x) for _ in range(3)]
        for out, each in zip(results, (keeping, flushing, keeping), strict=True):
            plan.launch(each, 1, 1, 8, x=pointer(x), out=pointer(out))
        return results

    keeping, flushing = kernel(swapped_product), kernel(flush_denormals=True)(swapped_product)
    host = np.array([2.0**-70, 1, 2, 3, 4, 5, 6, 2.0**-70], np.float32)
    plan, x = planned(function, 8), rk.asarray(host)
    got = [values(each) for each in call(compiled(plan), x)]
    assert got == [values(each) for each in call(Executor(plan), x)]
    assert got[2][1:7] == (host[::-1] * host * 0.5)[1:7].tolist()


def test_a_recording_may_hold_a_replay(runtime):
    inner, x = compiled(planned(functools.partial(chain, a=GIVEN), 8, 8)), ramp()
    recording = Recording(runtime, [x], [factor := 2.0])
    outer = compiled(recording.finish(recording.run(lambda: call(inner, x, x, numbers=[factor]))))
    assert values(call(outer, ramp(first=1), numbers=[3.0])[0]) == [16 * value for value in range(1, 9)]


def test_a_back_end_needs_no_command_list_of_its_own(runtime):
    other = twin(runtime)
    other._command_list = functools.partial(queue.Queue._command_list, other)
    x = ramp().to(other)
    assert values(call(compiled(planned(chain, 8, 8, runtime=other)), x, x)[0]) == [6 * value for value in range(8)]


def test_a_short_plan_needs_no_command_list(runtime, monkeypatch):
    monkeypatch.setattr(type(runtime), "_shortest_list", 3)
    monkeypatch.setattr(type(runtime), "_command_list", None)
    replay = compiled(planned(lambda plan, x: [add(plan, checked(plan, x), x)], 8))
    assert values(call(replay, ramp())[0]) == [2 * value for value in range(8)]


def driver_launches(runtime, function, monkeypatch):
    enqueue, launches = runtime._enqueue_kernel, []
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "_enqueue_kernel", lambda *args: launches.append(args) or enqueue(*args))
        function()
    return len(launches)


@pytest.mark.opencl
def test_pocl_gets_one_launch(runtime, monkeypatch):
    replay, x = compiled(planned(chain, 8, 8)), ramp()
    expected = 1 if pocl.has_known_calls(runtime._handle.platform.version) and runtime.schedule == "cpu" else 5
    assert driver_launches(runtime, lambda: call(replay, x, x), monkeypatch) == expected


@pytest.mark.opencl
def test_kernels_that_cannot_be_loaded_for_the_dispatcher_are_launched(runtime, monkeypatch):
    def refuse(*_):
        raise OSError("no room")

    monkeypatch.setattr(pocl_commands, "_machine_code", refuse)
    replay, x, results = compiled(planned(chain, 8, 8)), ramp(), []
    assert driver_launches(runtime, lambda: results.extend(call(replay, x, x)), monkeypatch) == 5
    assert values(results[0]) == [6 * value for value in range(8)]


@pytest.mark.opencl
def test_a_replay_needs_no_dispatcher(runtime):
    def refusing(build):
        if build.printer.function.name == "dispatcher":
            raise KernelError("broken")
        return type(other)._begin(other, build)

    other = twin(runtime)
    other._begin = refusing
    x = ramp().to(other)
    assert values(call(compiled(planned(chain, 8, 8, runtime=other)), x, x)[0]) == [6 * value for value in range(8)]


@pytest.mark.opencl
def test_memory_that_is_dropped_lasts_as_long_as_the_replay_that_reads_it(runtime):
    import pyopencl as cl

    # So much memory goes back to the system when it is freed.
    replay, x, y = compiled(planned(chain, 8, 8)), rk.zeros(2**24, np.float32), ramp()
    call(replay, x, y)
    runtime.synchronize()
    storage_of(x).retire()
    held, results = cl.UserEvent(runtime.queue.context), []
    cl.enqueue_barrier(runtime.queue, wait_for=[held])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "_upload", lambda *_: None)  # The poison for new memory would wait for the queue.
        results += call(replay, x, y)
    del x
    runtime.stats()
    held.set_status(cl.command_execution_status.COMPLETE)
    assert values(results[0]) == [5 * value for value in range(8)]
    assert not runtime._pins.launches


def test_a_profile_has_every_launch_in_order(runtime):
    plan, x, results = planned(lambda plan, x: [checked(plan, add(plan, x, x))], 8), ramp(), []
    executors = compiled(plan), Executor(plan)
    profile = runtime.profile(lambda: results.extend(call(each, x)[0] for each in executors))
    assert [name for name, _ in profile] == ["axpy", "checked_copy"] * 2
    assert all(0 <= seconds < 60 for _, seconds in profile)
    assert [values(each)[3] for each in results] == [6, 6]
    assert runtime.time(lambda: call(executors[0], x)) > 0


def test_the_queue_is_bounded(runtime, monkeypatch):
    replay, x, passed = compiled(planned(functools.partial(chain, steps=100), 2, 2)), ramp(2), []
    monkeypatch.setattr(type(runtime), "_pass_checkpoint", lambda _: passed.append(True))
    for _ in range(8):
        call(replay, x, x)
    assert len(passed) in (800 // 256, 800 // 256 + 1)


@pytest.mark.threads
def test_threads_share_a_replay():
    replay = compiled(planned(functools.partial(chain, a=GIVEN), 8, 8))

    def work(number):
        x = ramp(8 + 16 * number)
        results = [call(replay, x, x, starts=[16 * number] * 2, numbers=[float(number)])[0] for _ in range(20)]
        return {values(each)[0] for each in results}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{16 * number * (1 + 5 * number)} for number in range(4)]


@pytest.mark.threads
def test_a_replay_does_not_wait_for_its_kernels(gate):  # noqa: F811
    replay, x = Replay(planned(chain, 8, 8)), ramp()
    early = call(replay, x, x)
    gate.open.set()
    assert values(early[0]) == values(call(replay, x, x)[0]) == [6 * value for value in range(8)]


@pytest.mark.threads
def test_a_failed_compile_gives_no_number_until_it_is_mended(gate):  # noqa: F811
    gate.is_broken = True
    replay, x = Replay(planned(chain, 8, 8)), ramp()
    (lost,) = call(replay, x, x)
    gate.open.set()
    with pytest.raises(KernelError, match="broken"):
        lost.numpy()
    gate.is_broken = False
    for _ in range(2):
        assert values(call(replay, x, x)[0]) == [6 * value for value in range(8)]
    with pytest.raises(KernelError, match="broken"):
        call(replay, lost, x)[0].numpy()


@pytest.mark.opencl
def test_a_process_may_exit_while_replays_run():
    code = """
        from tests.kernels.test_replay import call, chain, compiled, planned, ramp
        replay, x = compiled(planned(chain, 2**20, 2**20)), ramp(2**20)
        print(call(replay, x, x)[0][1].item())
        for _ in range(4):
            call(replay, x, x)
    """
    assert script(code) == "6.0"


@pytest.mark.large
def test_ctrl_c_at_any_moment_leaves_no_stale_argument(runtime):
    replay = compiled(planned(functools.partial(chain, steps=2, a=GIVEN), 8, 8))
    x, other = ramp(24), ramp(24, first=100)
    for moment in itertools.count():
        moments = itertools.count()

        def interrupt(frame, event, _, moment=moment, moments=moments):
            name = frame.f_globals["__name__"]
            is_ours = name.endswith(("commands", "_replay", "cuda.graph")) and frame.f_code.co_name != "<genexpr>"
            if is_ours and event in ("call", "c_return") and next(moments) == moment:
                raise KeyboardInterrupt

        assert values(call(replay, x, x, numbers=[1.0])[0])[1] == 3
        try:
            sys.setprofile(interrupt)
            call(replay, other, other, starts=[16, 16], numbers=[2.0])
            break
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
    assert moment > 10
