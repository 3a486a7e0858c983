"""One suite serves every environment. A test with no marker runs in all of them."""

import gc
import os
import re
import zlib
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from hypothesis.internal.conjecture import providers

from ruda.kernels import Runtime, get_runtime
from ruda.kernels._runtime import pool, workers
from tests.support import nvrtc, single_precision
from tests.support.runtimes import Planner


class Environment(NamedTuple):
    """`runs` are the markers whose tests belong here, and `examples` is how many each property test tries."""

    backend: str
    runs: set[str]
    examples: int
    device: str = ""


ENVIRONMENTS = {
    "opencl": Environment("opencl", {"host", "large", "threads", "model", "opencl", "fuzz"}, 8),
    "opencl-gpu-schedule": Environment("opencl", {"large", "threads", "gpu_schedule"}, 6),
    "cuda-compile": Environment("opencl", {"large", "threads", "gpu_schedule", "nvrtc"}, 6),
    "gpu-compilers": Environment("opencl", {"gpu_compilers"}, 1),
    "intel-cpu": Environment(
        "opencl", {"large", "threads", "drivers", "sub_groups", "fuzz", "intel"}, 6, "Intel(R) OpenCL"
    ),
    "no-float64": Environment("opencl", {"host", "large", "threads", "fuzz"}, 6),
    "pocl-7": Environment("opencl", {"large", "threads", "drivers"}, 6, "PoCL 7"),
    "oclgrind": Environment("opencl", {"oclgrind"}, 6, "Oclgrind"),
    "cuda-sim": Environment("cuda", {"large", "threads", "gpu_schedule", "cuda", "simulator"}, 6, "Simulated"),
    "torch-newest": Environment("opencl", {"host", "large", "threads", "torchvision"}, 6),
    "install": Environment("opencl", {"install"}, 1),
    "cuda": Environment("cuda", {"large", "threads", "gpu_schedule", "cuda", "hardware"}, 12),
}
# These can run the same tests of the GPU schedule, each in its own way, and so divide them.
SHARING = ("cuda-compile", "oclgrind", "cuda-sim")
MARKERS = {
    "host": "does not depend on the back end or the schedule, so it runs once",
    "large": "too much work for Oclgrind, which interprets kernels",
    "slow": "takes many gigabytes, so it runs only with -m slow",
    "threads": "uses a queue from several threads, which crashes Oclgrind",
    "float64": "needs float64 on the device, as does a case with such a type among its parameters",
    "model": "runs a pretrained model, which it downloads",
    "fuzz": "tries random problems: a few in the opencl environment, and with --fuzz many in any",
    "gpu_schedule": "is about the GPU schedule alone",
    "opencl": "is about the OpenCL back end",
    "cuda": "is about the CUDA back end",
    "hardware": "needs a real NVIDIA GPU",
    "install": "installs ruda into a new virtual environment",
    "torchvision": "needs torchvision, which only the newest PyTorch's environment has",
    "nvrtc": "inspects what NVRTC makes",
    "gpu_compilers": "inspects what AMD's and Intel's GPU compilers make",
    "oclgrind": "is about Oclgrind",
    "sub_groups": "needs an OpenCL driver whose sub-groups can have any size",
    "drivers": "is about a fault of Intel's CPU runtime or of PoCL 7",
    "intel": "needs a compiler as quick as that of Intel's CPU runtime",
    "simulator": "is about the simulated CUDA driver",
}
# These test the Python above the kernels, whose families all have tests of their own. Most of their time would go to
# PoCL's optimiser, so they get the marker `unoptimised`, by which tox runs them without it.
UNOPTIMISED = ("tests/array/", "tests/torch/", "tests/test_manual.py")
SEED = int(os.environ.get("RUDA_TEST_SEED") or 0)


def pytest_addoption(parser):
    default = "cuda" if os.environ.get("RUDA_RUNTIME", "").lower().startswith("cuda") else "opencl"
    parser.addoption("--environment", choices=ENVIRONMENTS, default=default, help="which tests to run; see tox.ini")
    parser.addoption("--every-architecture", action="store_true", help="in cuda-compile, for each variant of a kernel")
    parser.addoption("--fuzz", type=int, metavar="N", help="run the fuzzers in any environment, N trials for each test")
    parser.addoption("--fuzz-from", type=int, default=SEED, metavar="N", help="the number of the first trial")
    parser.addoption("--whole", action="store_true", help=f"also the tests that {', '.join(SHARING)} leave to another")


def pytest_configure(config):
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")
    config.addinivalue_line("markers", "unoptimised: is about the Python above the kernels")
    environment = ENVIRONMENTS[config.getoption("--environment")]
    os.environ.setdefault("RUDA_RUNTIME", environment.backend)
    if config.getoption("--environment") == "no-float64":
        single_precision.take_float64_away(pytest.MonkeyPatch())
    if hasattr(config, "workerinput"):
        # pytest-xdist's workers already fill the cores.
        share = max(workers.jobs() // config.workerinput["workercount"], 1)
        os.environ.setdefault("RUDA_COMPILE_JOBS", str(share))
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=not SEED,
        deadline=None,
        database=None,
        max_examples=int(os.environ.get("RUDA_TEST_EXAMPLES", environment.examples)),
        suppress_health_check=list(hypothesis.HealthCheck),
        # There is no shrinking, each step of which may compile a kernel.
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    )
    hypothesis.settings.load_profile("seeded")
    hypothesis.core.global_force_seed = SEED or None
    # It would also draw the literals of the modules loaded so far, which depend on the tests that a worker has had.
    providers._get_local_constants = lambda: providers._local_constants


def pytest_report_header(config):
    return f"seed: {SEED} (set RUDA_TEST_SEED for other examples); first fuzz trial: {config.getoption('--fuzz-from')}"


def sharer(item):
    """The cases of a test stay together, since they have kernels in common."""
    markers = {marker.name for marker in item.iter_markers()} & MARKERS.keys() - {"float64"}
    able = [name for name in SHARING if markers <= ENVIRONMENTS[name].runs]
    return able[zlib.crc32(item.nodeid.partition("[")[0].encode()) % len(able)] if able else None


def pytest_itemcollected(item):
    if item.nodeid.startswith(UNOPTIMISED) and not item.get_closest_marker("model"):
        item.add_marker("unoptimised")


def pytest_collection_modifyitems(config, items):
    elsewhere = MARKERS.keys() - ENVIRONMENTS[config.getoption("--environment")].runs - {"float64"}
    if "slow" in config.getoption("markexpr"):
        elsewhere -= {"slow"}
    if config.getoption("--fuzz"):
        elsewhere -= {"fuzz"}
    left_out = {item for item in items if any(marker.name in elsewhere for marker in item.iter_markers())}
    if not config.getoption("--whole") and (name := config.getoption("--environment")) in SHARING:
        left_out |= {item for item in items if sharer(item) not in (name, None)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    needs_float64 = item.get_closest_marker("float64") or single_precision.names_doubles(parameters)
    if needs_float64 and not get_runtime().limits.float64:
        pytest.skip("the device has no float64")


def pytest_collection_finish():
    """PyTorch and the traced kernels are millions of objects, which the collector would walk again and again."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


@pytest.fixture(autouse=True, scope="session")
def environment(request):
    """An environment fails, rather than skips, without its back end."""
    name = request.config.getoption("--environment")
    device = get_runtime().device
    assert ENVIRONMENTS[name].device in f"{device.name} {device.driver}", f"{name} is running on {device}"
    assert name != "cuda" or "Simulated" not in device.name
    return name


@pytest.fixture(autouse=True, scope="session")
def poisoned_memory():
    """New memory is all ones: NaN in every float type. Buffers have no slack to hide an overrun in."""
    allocate = Runtime._new_storage

    def poisoned(runtime, nbytes):
        storage = allocate(runtime, nbytes)
        runtime._upload(storage, 0, np.full(nbytes, 0xFF, np.uint8))
        return storage

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "_new_storage", poisoned)
        patch.setattr(pool, "_size_class", lambda nbytes: max(nbytes, 1))
        yield


@pytest.fixture(autouse=True, scope="session")
def compiled_for_cuda(environment, request):
    program = Runtime._program

    def also_for_cuda(runtime, function):
        found = program(runtime, function)
        if not isinstance(runtime, Planner):
            nvrtc.compile_everywhere(function, request.config.getoption("--every-architecture"))
        return found

    with pytest.MonkeyPatch.context() as patch:
        if environment == "cuda-compile":
            patch.setattr(Runtime, "_program", also_for_cuda)
        yield


@pytest.fixture(autouse=True)
def silent_oclgrind(environment, request):
    """Oclgrind reports on standard error, and leaves the exit status alone."""
    capture = request.getfixturevalue("capfd") if environment == "oclgrind" else None
    yield
    if capture is not None:
        get_runtime().synchronize()
        # Its compiler counts warnings despite -w, as for a random program that compares a variable with itself.
        report = re.sub(r"(?m)^\d+ warnings? generated\.$", "", capture.readouterr().err)
        assert not report.strip(), report[:3000]


@pytest.fixture
def runtime():
    return get_runtime()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
