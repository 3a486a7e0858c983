"""Run one part of ruda's checks, benchmarks and tests on this machine's GPU within a time budget, and write a report.

It works offline, without installing ruda: from a bundle that tools/gpu_bundle.py has built, or from a checkout beside
ruda's dependencies, torch, pytest, pytest-xdist and hypothesis.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parent.parent
_LIBRARIES = ("numpy", "torch", "pycuda", "cuda-bindings", "pyopencl", "transformers", "pytest")
_DEVICES = """
import sys
import ruda.kernels as rk
from ruda.core import RudaError
for d in rk.devices():
    print(d.spec, d.name, d.driver, d.reason or "usable", sep=" | ")
try:
    runtime = rk.get_runtime()
except RudaError as error:
    sys.exit(str(error))
device = runtime.device
print(runtime.limits)
print("Using", device.spec, "simulated" if "Simulated" in device.name else device.kind)
"""
_RUDA = "import sys; from ruda.kernels._cli import main; sys.exit(main())"
_GRACE_SECONDS, _MOST_GRACE_SECONDS = 3, 15
# A step spends its first seconds importing PyTorch, so a small budget goes to fewer steps.
_USEFUL_SECONDS = 15
_HUNG_TEST_SECONDS = 120
_SYSTEM_DRIVERS = Path("/etc/OpenCL/vendors")
# The report goes on whatever the check of a new driver finds, and keeps wgmma for its last part.
_CAUTIOUS = {"RUDA_CHECK": "0", "RUDA_WGMMA": "0"}
_OPERATORS = ["matmul", "conv", "attention", "layers", "prim", "wgrad", "dgrad", "conv_transpose", "sort", "deform"]


class Route(NamedTuple):
    """A device, as one back end reaches it. `variables` select it."""

    spec: str
    kind: str
    variables: Mapping[str, str]


class Step(NamedTuple):
    """`arguments` are Python's. Its share of the time that is left is its share of the `weight` that is left.

    With `writes_report`, it is given a file as `--output`, which then joins the report.
    """

    title: str
    arguments: list[str]
    variables: Mapping[str, str]
    weight: float = 1
    writes_report: bool = False


def _check(route: Route, *families: str, weight: float) -> Step:
    title = " ".join(["ruda check", *families])
    return Step(f"{title} on {route.spec}", ["-c", _RUDA, "check", *families], route.variables, weight, True)


def _timings(route: Route, group: str, dtype: str, *options: str, weight: float = 1) -> Step:
    arguments = ["-m", "benchmarks", group, "--dtype", dtype, "--rounds", "3", *options]
    return Step(
        f"Benchmarks on {route.spec}: {' '.join([group, *options])}, {dtype}", arguments, route.variables, weight
    )


def _tests(route: Route, title: str, *selection: str, weight: float = 1, workers: int = 8) -> Step:
    """A worker that loses its device, crashes or hangs is replaced, so one fault costs one test."""
    environment = "opencl-gpu-schedule"
    if route.spec.startswith("cuda"):
        environment = "cuda-sim" if route.kind == "simulated" else "cuda"
    plugins = ["-p", "xdist", "-p", "tests.support.unattended", "-p", "no:cacheprovider"]
    processes = ["-n", str(min(os.cpu_count() or 1, workers)), "--max-worker-restart=100"]
    hangs = ["-o", f"faulthandler_timeout={_HUNG_TEST_SECONDS}", "-o", "faulthandler_exit_on_timeout=true"]
    # A rehearsal has the tests that a GPU would get, and not the simulator's own.
    which = ["--environment", environment, "--whole", "-m", "not simulator and not model and not opencl"]
    output = ["-q", "--tb=short", "--continue-on-collection-errors"]
    arguments = ["-m", "pytest", *plugins, *processes, *hangs, *which, *output, *selection]
    variables = {**route.variables, "RUDA_SCHEDULE": "gpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Step(f"Tests on {route.spec}: {title}", arguments, variables, weight)


def _headlines(route: Route, weight: float = 1) -> list[Step]:
    return [_timings(route, "headline", dtype, weight=weight) for dtype in ("bfloat16", "float32")]


def _whole_suite(route: Route, weight: float) -> Step:
    # The tests of the tensor cores force every strategy.
    return _tests(route, "the suite", "-k", "not tensor_cores", weight=weight)


def first_part(route: Route, opencl: Route | None) -> list[Step]:
    """`ruda check` and the headline timings, on both back ends, and interop with PyTorch and CuPy."""
    steps = [_check(route, weight=3), *_headlines(route)]
    if route.spec.startswith("cuda"):
        steps.append(_tests(route, "interop", "tests/kernels/test_cuda_interop.py", weight=0.7, workers=1))
    return steps + ([_check(opencl, weight=3), *_headlines(opencl)] if opencl else [])


def models_part(route: Route, opencl: Route | None) -> list[Step]:
    """Whole models on the PyTorch device, eager and compiled, NumPy programs, and the cost of a call."""
    return [
        *(_timings(route, "pytorch", dtype, weight=2) for dtype in ("bfloat16", "float32")),
        _timings(route, "decoding", "bfloat16", "-k", "bfloat16", weight=3),
        *(_timings(route, group, "float32") for group in ("overhead", "dispatch")),
        *([_timings(opencl, "pytorch", "float32", weight=2)] if opencl else []),
        *(_timings(route, group, "float32", weight=3) for group in ("arrays", "eager", "training", "compiled")),
    ]


def operators_part(route: Route, opencl: Route | None) -> list[Step]:
    """Each operator's benchmarks."""
    steps = [_timings(route, group, dtype) for group in _OPERATORS for dtype in ("bfloat16", "float32")]
    return [*steps, _timings(route, "fft", "float32"), _timings(route, "sweep", "float32", weight=2)]


def tests_part(route: Route, opencl: Route | None) -> list[Step]:
    """The test suite, and the PyTorch device's."""
    return [_whole_suite(route, 2), _tests(route, "the PyTorch device", "--environment", "opencl", "tests/torch")]


def opencl_part(route: Route, opencl: Route | None) -> list[Step]:
    """The test suite and each operator's benchmarks, through NVIDIA's OpenCL."""
    if opencl is None:
        return []
    return [_whole_suite(opencl, 8), *(_timings(opencl, group, "float32") for group in (*_OPERATORS, "fft"))]


def risky_part(route: Route, opencl: Route | None) -> list[Step]:
    """wgmma and then TMA, which may hang the card."""
    if not route.spec.startswith("cuda"):
        return []
    route, file = route._replace(variables={**route.variables, "RUDA_WGMMA": "1"}), "tests/dnn/test_tensor_cores.py"
    forced = "(test_matmul or test_every_pass)"
    return [
        _tests(route, "mma", file, "-k", f"{forced} and not wgmma and not tma"),
        _check(route, "tensor-cores", weight=0.5),
        _timings(route, "headline", "bfloat16"),
        _tests(route, "wgmma", file, "-k", f"{forced} and wgmma and not tma"),
        _timings(route, "tensor_cores", "bfloat16", "-k", "sync", weight=1.5),
        _timings(route, "pytorch", "bfloat16", weight=1.5),
        _tests(route, "TMA", file, "-k", f"{forced} and tma", workers=1),
        _timings(route, "tensor_cores", "bfloat16", "-k", "tma", weight=1.5),
        _tests(route, "any strategy", file, "-k", f"not {forced}"),
    ]


Part = Callable[[Route, Route | None], list[Step]]
PARTS: dict[str, Part] = {
    part.__name__.removesuffix("_part"): part
    for part in (first_part, models_part, operators_part, tests_part, opencl_part, risky_part)
}
_ALSO_ON_OPENCL = ("first", "models", "opencl")


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _patience(seconds: float) -> float:
    """How long a step of this length has to sum up. pytest first waits up to 10 s for its workers."""
    return min(max(seconds / 5, _GRACE_SECONDS), _MOST_GRACE_SECONDS)


def _stop(process: subprocess.Popen[bytes], step: Step, seconds: float) -> None:
    """Interrupted, pytest and `ruda check` sum up. Any other step would print a traceback that looks like a crash."""
    if sys.platform == "win32":
        process.kill()
        return
    sums_up = step.writes_report or "pytest" in step.arguments
    patience = _patience(seconds) if sums_up else _GRACE_SECONDS
    for sent, grace in ((signal.SIGINT if sums_up else signal.SIGTERM, patience), (signal.SIGKILL, _GRACE_SECONDS)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, sent)
            process.wait(grace)


def _run(report: TextIO, step: Step, seconds: float, scratch: Path) -> str:
    """The output goes straight into the report, so whatever ends this process loses none of it."""
    print(f"{step.title} (up to {seconds:.0f} s)", flush=True)
    print(f"\n## {step.title}\n\n```", file=report, flush=True)
    began, outcome, own_report = time.monotonic(), "interrupted", scratch / "step.md"
    process = subprocess.Popen(
        [sys.executable, "-u", *step.arguments, *(["--output", str(own_report)] if step.writes_report else [])],
        env={**os.environ, **step.variables},
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=report,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        status = process.wait(seconds)
        outcome = "passed" if status == 0 else f"failed with status {status}"
    except subprocess.TimeoutExpired:
        outcome = "cut short by the time budget"
    finally:
        if process.poll() is None:
            _stop(process, step, seconds)
        print(f"\n```\n\n{step.title}: {outcome} after {time.monotonic() - began:.0f} s.", file=report, flush=True)
        if own_report.exists():
            print(f"\n{own_report.read_text(encoding='utf-8')}", file=report, flush=True)
            own_report.unlink()
    return outcome


class _Session:
    """Runs steps until a deadline, and keeps each one's outcome by its title."""

    def __init__(self, report: TextIO, deadline: float, scratch: Path) -> None:
        self._report, self._deadline, self._scratch = report, deadline, scratch
        self.outcomes: dict[str, str] = {}

    def attempt(self, step: Step, share: float) -> bool:
        """Gives `step` that share of the time that is left."""
        left = self._deadline - time.monotonic()
        self.outcomes[step.title] = "interrupted" if left >= 1 else "not started"
        if left >= 1:
            seconds = max(left * share, min(left, _USEFUL_SECONDS))
            self.outcomes[step.title] = _run(self._report, step, seconds, self._scratch)
        return self.outcomes[step.title] == "passed"

    def open(self, title: str, variables: Mapping[str, str], share: float) -> Route | None:
        """The device that these variables select, if it is usable."""
        if not self.attempt(Step(title, ["-c", _DEVICES], variables), share):
            return None
        text = Path(self._report.name).read_text(encoding="utf-8", errors="replace")
        spec, kind = text.rpartition("Using ")[2].split()[:2]
        if kind == "simulated":
            print(f"\n**{spec} is simulated.** Its timings say nothing about a GPU.", file=self._report, flush=True)
        elif kind != "gpu":
            print(f"\n**{spec} is not a GPU.** RUDA_RUNTIME chooses another device.", file=self._report, flush=True)
        return Route(spec, kind, {**variables, "RUDA_RUNTIME": spec})

    def open_nvidias_opencl(self, beside: Route) -> Route | None:
        """A container often has that driver's library, but not the file that names it to OpenCL's loader."""
        # A rehearsal takes any device.
        variables = {**_CAUTIOUS, "RUDA_RUNTIME": "opencl" if beside.kind == "simulated" else "opencl:gpu"}
        if sys.platform == "linux" and "OCL_ICD_VENDORS" not in os.environ:
            listed = [path.read_text().strip() for path in _SYSTEM_DRIVERS.glob("*nvidia*.icd")]
            (folder := self._scratch / "vendors").mkdir()
            (folder / "nvidia.icd").write_text(f"{(*listed, 'libnvidia-opencl.so.1')[0]}\n")
            variables["OCL_ICD_VENDORS"] = str(folder)
        return self.open("Devices, for OpenCL", variables, 0.1)

    def run(self, part: str) -> None:
        if (route := self.open("Devices", _CAUTIOUS, 1)) is None:
            return
        is_second_route = part in _ALSO_ON_OPENCL and route.spec.startswith("cuda")
        steps = PARTS[part](route, self.open_nvidias_opencl(route) if is_second_route else None)
        if not steps:
            print(f"\nThis part has nothing to run on {route.spec}.", file=self._report, flush=True)
        self.outcomes |= {step.title: "not started" for step in steps}
        for position, step in enumerate(steps):
            self.attempt(step, step.weight / sum(later.weight for later in steps[position:]))


def _write(path: Path, part: str, deadline: float, scratch: Path) -> bool:
    path.write_text(f"# ruda on a GPU: {part}\n\n", encoding="utf-8")
    with path.open("a", encoding="utf-8") as report:
        versions = ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES)
        print(f"{time.strftime('%Y-%m-%d')}, {platform.platform()}, Python {platform.python_version()}", file=report)
        print(f"\n{versions}", file=report, flush=True)
        session = _Session(report, deadline, scratch)
        with contextlib.suppress(KeyboardInterrupt):
            session.run(part)
        summary = "".join(f"- {title}: {outcome}\n" for title, outcome in session.outcomes.items())
        print(f"\n## Summary\n\n{summary}", end="", file=report)
        print(f"{summary}The report is in {path}")
    return set(session.outcomes.values()) == {"passed"}


def _find_packages(scratch: Path) -> None:
    """The steps import ruda from this folder, and a bundle's wheels before what the machine has."""
    unpacked = scratch / "packages"
    for wheel in ROOT.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(unpacked)
    sys.path.insert(0, str(unpacked))
    folders = [*map(str, sorted(ROOT.glob("packages/*/src"))), str(unpacked), os.environ.get("PYTHONPATH", "")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, folders)), PYTHONIOENCODING="utf-8", HF_HUB_OFFLINE="1")


def main() -> int:
    listing = "\n".join(f"  {name:<10} {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"the parts, in the order in which to run them:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("part", nargs="?", choices=PARTS, default="first", help="default: first")
    parser.add_argument("--minutes", type=float, default=9, help="the time budget (default: 9)")
    parser.add_argument("--output", type=Path, help="default: gpu-report-PART.md")
    args = parser.parse_args()
    if not 0 < args.minutes < 1e6:
        parser.error("--minutes must be a positive number")
    deadline = time.monotonic() + 60 * args.minutes - _patience(60 * args.minutes) - _GRACE_SECONDS
    output = args.output or Path(f"gpu-report-{args.part}.md")
    # A shell's background job ignores SIGINT. The steps would inherit that, and pytest would lose its summary.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # The steps have sessions of their own, so they would outlive a closed terminal.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _find_packages(Path(scratch))
        try:
            return 0 if _write(output, args.part, deadline, Path(scratch)) else 1
        except OSError as error:
            parser.exit(1, f"cannot write {output}: {error.strerror}\n")


if __name__ == "__main__":
    sys.exit(main())
