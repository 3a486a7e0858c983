"""One suite serves every tox environment. They differ in their variables and in the markers they select."""

import dataclasses
import os

import hypothesis
import numpy as np
import pytest

from ruda.kernels import Runtime, get_runtime
from ruda.kernels._runtime import pool
from tests.support import nvrtc

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("RUDA_TEST_EXAMPLES", "12")),
    suppress_health_check=list(hypothesis.HealthCheck),
    # Each step of shrinking may compile a kernel.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--nvrtc", action="store_true", help="also compile every kernel that a test uses for CUDA")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--nvrtc"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("nvrtc")])
        items[:] = [item for item in items if not item.get_closest_marker("nvrtc")]


@pytest.fixture(autouse=True, scope="session")
def poisoned_memory():
    """New memory is all ones: NaN in every float type. Buffers have no slack to hide an overrun in."""
    allocate = Runtime.allocate

    def poisoned(runtime, nbytes):
        storage = allocate(runtime, nbytes)
        runtime.write(storage, 0, np.full(nbytes, 0xFF, np.uint8))
        return storage

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "allocate", poisoned)
        patch.setattr(pool, "_SMALLEST", 1)
        patch.setattr(pool, "_PRECISION_BITS", 64)
        yield


@pytest.fixture(autouse=True, scope="session")
def compiled_for_cuda(request):
    program = Runtime.program

    def also_for_cuda(runtime, function):
        found = program(runtime, function)
        nvrtc.compile_everywhere(function)
        return found

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--nvrtc"):
            default = get_runtime()
            default.limits = dataclasses.replace(default.limits, local_bytes=min(default.limits.local_bytes, 48 * 1024))
            patch.setattr(Runtime, "program", also_for_cuda)
        yield


@pytest.fixture
def runtime():
    return get_runtime()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
