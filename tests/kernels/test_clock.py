"""A queue's timestamps are used only while they agree with the wall clock, which these tests simulate."""

import math
import time
from types import SimpleNamespace

import pytest

import ruda.kernels as rk
from ruda.kernels._runtime import clock, commands, interface, marks
from tests.support.runtimes import Planner

pytestmark = pytest.mark.host

LAUNCH, LATENCY = 4e-4, 1e-5
FAULTS = {"none": None, "zeros": 0, "too short": 1 / 42, "too long": 42, "backward": -1}


@pytest.fixture
def device(monkeypatch):
    """Each launch takes `LAUNCH` seconds, and each wait `LATENCY`. It stamps `factor` times the true time."""
    runtime, state = Planner("gpu"), SimpleNamespace(now=0.0, factor=1)

    def spend(seconds):
        state.now += seconds

    for module in (clock, commands, interface, marks):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"perf_counter": lambda: state.now}))
    clock.time.sleep = spend
    runtime._enqueue, runtime._wait = lambda *_: spend(LAUNCH), lambda _: spend(LATENCY)
    runtime._event = lambda: state.now
    runtime._seconds_between = lambda start, end: state.factor and state.factor * (end - start)
    x = rk.empty(4, runtime=runtime)
    state.time = lambda: runtime.time(lambda: x + x)
    state.profile = lambda: [seconds for _, seconds in runtime.profile(lambda: x + x + x)]

    def between_marks():
        start, _, end = marks.Mark(runtime, is_timed=True), x + x, marks.Mark(runtime, is_timed=True)
        assert end.seconds_until(start) == -start.seconds_until(end)
        return start.seconds_until(end)

    state.between_marks = between_marks
    return state


def test_right_timestamps_are_used(device):
    assert [device.time(), device.between_marks(), *device.profile()] == pytest.approx([LAUNCH] * 4)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_wall_clock_replaces_wrong_timestamps(device, fault):
    device.factor = FAULTS[fault]
    assert [device.time(), device.between_marks(), *device.profile()] == pytest.approx([LAUNCH + LATENCY] * 4)


@pytest.mark.parametrize("fault", ["zeros", "too long", "backward"])
def test_timestamps_may_go_wrong_later(device, fault):
    for factor, expected in zip((1, FAULTS[fault]), (LAUNCH, LAUNCH + LATENCY), strict=True):
        device.factor = factor
        assert device.time() == pytest.approx(expected)


def test_marks_that_were_stamped_out_of_order_give_the_time_that_they_may_have_taken(device):
    device.time()
    device.factor = -1
    assert device.between_marks() == pytest.approx(LAUNCH + 2 * LATENCY)


def test_a_profile_that_was_stamped_out_of_order_has_no_times_and_the_next_has(device):
    device.time()
    device.factor = -1
    assert list(map(math.isnan, device.profile())) == [True, True]
    assert device.profile() == pytest.approx([LAUNCH + LATENCY] * 2)
