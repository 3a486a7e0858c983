"""The check that a GPU's driver must pass before its first use. Here PoCL poses as that GPU, beside itself as a CPU."""

import pytest

from ruda.core import OptionError
from ruda.kernels._runtime import first_use
from ruda.kernels._runtime.checker import Outcome
from tests.support.processes import python, ruda

pytestmark = pytest.mark.host

WRONG = {"centre_and_reverse": ["- mean", "+ mean"]}
# The device is first asked for in the middle of a trace.
PROGRAM = """
import random, sys
import numpy as np, ruda.kernels as rk

x, states = rk.asarray([1.0, 2.0], runtime="opencl:1"), (random.getstate(), np.random.get_state()[1].tolist())
second = rk.jit(lambda x: (x[1], rk.get_runtime().device.name))
y, name = second(x)
assert y.item() == 2
assert states == (random.getstate(), np.random.get_state()[1].tolist())
assert "ruda.dnn" not in sys.modules
assert rk.get_runtime() is x.runtime or rk.get_runtime().stats() == rk.Stats(0, 0, 0, 0, 0, 0)
print(name)
"""


@pytest.fixture
def gpu(bad_driver, request):
    """Gives the variables for a GPU whose driver no other test has seen."""

    def variables(faults=(), **more):
        own = dict(BAD_GPU=request.node.name, BAD_FAMILY="language", RUDA_RUNTIME=None, CUDA_VISIBLE_DEVICES="")
        return {**bad_driver(**dict(faults)), **own, "RUDA_SCHEDULE": "cpu", "RUDA_LOG": "info", **more}

    return variables


def start(variables):
    """The device that a program gets, how many checks it ran, and its standard error."""
    done = python("-c", PROGRAM, **variables)
    return done.stdout.strip(), done.stderr.count("ruda: checking"), done.stderr


def test_each_version_of_a_driver_is_checked_once_and_the_program_is_not_disturbed(gpu):
    assert start(gpu())[:2] == ("Doubtful GPU", 1)
    assert start(gpu())[:2] == ("Doubtful GPU", 0)
    assert start(gpu(BAD_GPU="2.0"))[:2] == ("Doubtful GPU", 1)


def test_a_wrong_driver_is_refused_until_it_passes_or_the_user_insists(gpu, runtime, tmp_path):
    name, checks, said = start(gpu(WRONG))
    assert (name, checks) == (runtime.device.name, 1)
    assert "RuntimeWarning: using opencl:1" in said
    assert all(word in said for word in ("group_reduce", "centre_and_reverse", "driver, Doubtful", "RUDA_CHECK=0"))

    name, checks, said = start(gpu(WRONG, RUDA_RUNTIME="opencl:0"))
    assert (name, checks) == ("", 0)
    assert "DeviceError: RUDA_RUNTIME='opencl:0' names no usable device" in said
    assert "centre_and_reverse" in said

    assert start(gpu(WRONG, RUDA_CHECK=0))[:2] == ("Doubtful GPU", 0)
    assert "PASSED on Doubtful GPU" in ruda("check", "--quick", "--output", tmp_path / "report.md", **gpu()).stdout
    assert start(gpu())[:2] == ("Doubtful GPU", 0)


def test_a_driver_that_crashes_does_not_take_the_program_with_it(gpu, runtime):
    name, _, said = start(gpu({"centre_and_reverse": "crash"}))
    assert name == runtime.device.name
    assert "crashed: Segmentation fault" in said


def test_an_error_is_not_held_against_a_driver_for_good(gpu):
    assert "KernelError: centre_and_reverse" in start(gpu({"centre_and_reverse": ["- mean", "- -"]}))[2]
    assert start(gpu())[:2] == ("Doubtful GPU", 1)


def test_a_case_that_ran_out_of_memory_does_not_hide_a_wrong_one(runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("RUDA_CACHE_DIR", str(tmp_path))
    outcomes = [Outcome("large", "out of memory"), Outcome("odd", "error"), Outcome("small", "wrong")]
    assert first_use.judge("a driver", outcomes[:2]).case == "odd"
    assert first_use.judge("a driver", outcomes).case == "small"
    assert "small: wrong" in first_use.refusal(runtime.device, "a driver")


def test_a_cache_that_cannot_be_written_breaks_nothing(gpu, tmp_path):
    (tmp_path / "file").touch()
    name, checks, said = start(gpu(RUDA_CACHE_DIR=tmp_path / "file/cache"))
    assert (name, checks) == ("Doubtful GPU", 1), said


def test_a_callers_own_queue_is_checked_too(gpu):
    code = """
import pyopencl as cl, ruda.kernels as rk
from ruda.kernels._runtime.opencl import devices
context = cl.Context(devices.handles()[:1])
rk.runtime_for(cl.CommandQueue(context))
"""
    assert "(Doubtful GPU) is not usable: its driver" in python("-c", code, **gpu(WRONG)).stderr


def test_a_cpu_is_checked_only_on_request(gpu, runtime):
    assert start(gpu(RUDA_RUNTIME="opencl:1"))[:2] == (runtime.device.name, 0)
    assert start(gpu(RUDA_RUNTIME="opencl:1", RUDA_CHECK=1))[:2] == (runtime.device.name, 1)


def test_a_bad_setting_is_refused(runtime, monkeypatch):
    monkeypatch.setenv("RUDA_CHECK", "no")
    with pytest.raises(OptionError, match="RUDA_CHECK must be 0, 1 or unset"):
        runtime.verify(runtime.device)
