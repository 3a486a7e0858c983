"""Run ruda's tests and benchmarks on this machine's GPU within a time budget, and write one report.

It works offline, from a checkout, without installing ruda. It needs numpy, ml_dtypes, lazy-loader, platformdirs,
wrapt, pytest, hypothesis and torch, and either pyopencl, or pycuda with cuda-bindings and NVRTC.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parent.parent
_LIBRARIES = ("numpy", "torch", "pycuda", "cuda-bindings", "pyopencl", "pytest", "pytest-xdist", "hypothesis")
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
_GRACE_SECONDS = 3
# A step spends its first seconds importing PyTorch, so a small budget goes to fewer steps.
_USEFUL_SECONDS = 15
_SHARE_OF_TESTS = 0.4


class Step(NamedTuple):
    """`arguments` are Python's."""

    title: str
    arguments: list[str]

    @property
    def is_pytest(self) -> bool:
        return self.arguments[:2] == ["-m", "pytest"]


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _tests(spec: str, kind: str) -> Step:
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if kind == "simulated":
        # A rehearsal has the tests that a GPU would get, and not the simulator's own.
        tests += ["--environment", "cuda-sim", "-m", "not simulator"]
    else:
        tests += ["--environment", "cuda" if spec.startswith("cuda") else "opencl-gpu-schedule"]
    # Those files need the examples' own libraries, and the network.
    tests += [f"--ignore=tests/examples/test_{name}.py" for name in ("chat", "classify", "generate", "spectrogram")]
    tests += ["--report-failures-at-once"]
    if importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(os.cpu_count() or 1, 8))]
    return Step("Tests", tests)


def _benchmark_groups(usage: str) -> list[str]:
    """The groups that `python -m benchmarks --help` lists."""
    listed = re.findall(r"any of ([\w, -]+) \(default", " ".join(usage.split()))
    return listed[-1].split(", ") if listed else []


def _stop(process: subprocess.Popen[bytes], step: Step, grace: float) -> None:
    """Interrupted, pytest prints its summary. Any other step would print a traceback that looks like a crash."""
    if sys.platform == "win32":
        process.kill()
        return
    for sent in (signal.SIGINT if step.is_pytest else signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, sent)
            process.wait(grace)


def _run(report: TextIO, step: Step, seconds: float) -> str:
    """The output goes straight into the report, so whatever ends this process loses none of it."""
    title, variables = step.title, {**os.environ, "RUDA_SCHEDULE": "gpu"} if step.is_pytest else None
    print(f"{title} (up to {seconds:.0f} s)", flush=True)
    print(f"\n## {title}\n\n```", file=report, flush=True)
    began, outcome = time.monotonic(), "interrupted"
    process = subprocess.Popen(
        [sys.executable, "-u", *step.arguments],
        env=variables,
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
            # pytest waits up to 10 s for its workers before its summary. The steps after it pay for that.
            _stop(process, step, min(max(seconds / 5, _GRACE_SECONDS), 15) if step.is_pytest else _GRACE_SECONDS)
        print(f"\n```\n\n{title}: {outcome} after {time.monotonic() - began:.0f} s.", file=report, flush=True)
    return outcome


def _write(path: Path, minutes: float) -> bool:
    deadline, outcomes = time.monotonic() + 60 * minutes - 2 * _GRACE_SECONDS, {}
    path.write_text("# ruda on a GPU\n\n", encoding="utf-8")
    with path.open("a", encoding="utf-8") as report:
        versions = ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES)
        print(f"{time.strftime('%Y-%m-%d')}, {platform.platform()}, Python {platform.python_version()}", file=report)
        print(f"\n{versions}", file=report, flush=True)

        def attempt(step: Step, share: float = 1) -> bool:
            """Gives `step` that share of the time that is left."""
            left = deadline - time.monotonic()
            outcomes[step.title] = "interrupted" if left >= 1 else "not started"
            if left >= 1:
                outcomes[step.title] = _run(report, step, max(left * share, min(left, _USEFUL_SECONDS)))
            return outcomes[step.title] == "passed"

        try:
            if not attempt(Step("Devices", ["-c", _DEVICES])):
                return False
            spec, kind = path.read_text(encoding="utf-8").rpartition("Using ")[2].split()[:2]
            if kind == "simulated":
                print(f"\n**{spec} is simulated.** Its timings say nothing about a GPU.", file=report)
            elif kind != "gpu":
                print(f"\n**{spec} is not a GPU.** RUDA_RUNTIME chooses another device.", file=report)
            os.environ["RUDA_RUNTIME"] = spec
            outcomes |= {"Tests": "not started", "Benchmark groups": "not started"}
            attempt(_tests(spec, kind), _SHARE_OF_TESTS)
            if attempt(Step("Benchmark groups", ["-m", "benchmarks", "--help"])):
                groups = _benchmark_groups(path.read_text(encoding="utf-8", errors="replace"))
                steps = [Step(f"Benchmarks: {group}", ["-m", "benchmarks", group]) for group in groups]
                steps = steps or [Step("Benchmarks", ["-m", "benchmarks"])]
                outcomes |= {step.title: "not started" for step in steps}
                for place, step in enumerate(steps):
                    attempt(step, 1 / (len(steps) - place))
        except KeyboardInterrupt:
            return False
        finally:
            summary = "".join(f"- {title}: {outcome}\n" for title, outcome in outcomes.items())
            print(f"\n## Summary\n\n{summary}", end="", file=report)
            print(f"{summary}The report is in {path}")
    return set(outcomes.values()) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9, help="the time budget (default: 9)")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    args = parser.parse_args()
    if not 0 < args.minutes < 1e6:
        parser.error("--minutes must be a positive number")
    sources = [*map(str, sorted(ROOT.glob("packages/*/src"))), os.environ.get("PYTHONPATH", "")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, sources)), PYTHONIOENCODING="utf-8")
    # A shell's background job ignores SIGINT. The steps would inherit that, and pytest would lose its summary.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # The steps have sessions of their own, so they would outlive a closed terminal.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        return 0 if _write(args.output, args.minutes) else 1
    except OSError as error:
        parser.exit(1, f"cannot write {args.output}: {error.strerror}\n")


if __name__ == "__main__":
    sys.exit(main())
