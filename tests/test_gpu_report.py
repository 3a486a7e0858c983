"""`tools/gpu_report.py` leaves one report however its run ends, and one failure costs it only one result."""

import signal
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import method
from ruda.kernels import asarray
from tests.support.processes import ROOT, python
from tools import gpu_report

TOOL = ROOT / "tools" / "gpu_report.py"


def only_report(folder):
    """The report's text, and the outcome of each step in its summary."""
    (path,) = folder.glob("*.md")
    text = path.read_text(encoding="utf-8")
    _, summary = text.split("\n## Summary\n\n")
    assert text.count("```") % 2 == 0
    return text, dict(line.removeprefix("- ").rsplit(": ", 1) for line in summary.splitlines())


@pytest.fixture
def planned(monkeypatch, tmp_path_factory):
    """The steps that a part would run on an NVIDIA card, each with its seconds if all use up theirs."""

    def steps_of(part):
        steps, clock, folder = [], [0.0], tmp_path_factory.mktemp(part)

        def instantly(report, step, seconds, scratch):
            spec = "opencl:0" if "OpenCL" in step.title else "cuda:0"
            print(f"Using {spec} gpu", file=report, flush=True)
            steps.append((step, seconds))
            clock[0] += 0 if step.title.startswith("Devices") else seconds
            return "passed"

        with monkeypatch.context() as patch:
            patch.setattr(gpu_report, "_run", instantly)
            patch.setattr(gpu_report, "_SYSTEM_DRIVERS", folder)
            patch.setattr(time, "monotonic", lambda: clock[0])
            patch.delenv("OCL_ICD_VENDORS", raising=False)
            assert gpu_report._write(folder / "report.md", part, 540, folder)
        assert clock[0] == pytest.approx(540)
        return steps

    return steps_of


@pytest.mark.host
def test_the_most_informative_steps_come_first_and_the_risky_ones_last(planned):
    parts = {part: [step for step, _ in planned(part)] for part in gpu_report.PARTS}
    assert [step.title for step in parts["first"][2:4]] == [
        "ruda check on cuda:0",
        "Benchmarks on cuda:0: headline, bfloat16",
    ]
    *safe, risky = parts.values()
    assert {step.variables["RUDA_WGMMA"] for steps in safe for step in steps} == {"0"}
    assert not any("tensor_cores" in step.arguments for steps in safe for step in steps)
    titles = [step.title.lower() for step in risky]
    assert "wgmma" in " ".join(titles[: min(i for i, title in enumerate(titles) if "tma" in title)])
    usage = " ".join(python("-m", "benchmarks", "--help").stdout.replace(",", " ").split())
    groups = {step.arguments[2] for steps in parts.values() for step in steps if step.arguments[1] == "benchmarks"}
    assert groups == set(usage.partition("any of ")[2].partition(" (")[0].split()) - {"start"}


@pytest.mark.host
@pytest.mark.skipif(sys.platform != "linux", reason="other systems list their drivers elsewhere")
def test_nvidias_opencl_is_named_to_the_loader(planned):
    (folder,) = {step.variables.get("OCL_ICD_VENDORS") for step, _ in planned("opencl")[1:]}
    assert (ROOT / folder / "nvidia.icd").read_text() == "libnvidia-opencl.so.1\n"


@pytest.mark.host
def test_the_budget_cuts_the_run_short(runtime, tmp_path):
    run = python(TOOL, "tests", "--minutes", 0.2, "--output", tmp_path / "report.md")
    text, outcomes = only_report(tmp_path)
    assert run.returncode == 1
    assert str(tmp_path / "report.md") in run.stdout
    assert runtime.device.name in text
    assert list(outcomes.values()) == ["passed", "cut short by the time budget", "not started"]


@pytest.mark.host
def test_without_a_usable_device_the_report_says_why(tmp_path):
    run = python(TOOL, "--output", tmp_path / "report.md", RUDA_RUNTIME="opencl:99")
    text, outcomes = only_report(tmp_path)
    assert run.returncode == 1
    assert outcomes == {"Devices": "failed with status 1"}
    assert "RUDA_RUNTIME='opencl:99' names no usable device" in text
    assert "Traceback" not in text + run.stderr


@pytest.mark.host
def test_a_terminated_run_finishes_its_report(tmp_path):
    command = [sys.executable, TOOL, "operators", "--output", tmp_path / "report.md"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Benchmarks") for line in process.stdout)
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=30)
    _, outcomes = only_report(tmp_path)
    assert process.returncode == 1
    assert list(outcomes.values())[:3] == ["passed", "interrupted", "not started"]


@pytest.mark.host
def test_a_wrong_result_costs_a_benchmark_only_its_own_row(monkeypatch, capsys):
    def workloads():
        yield method.Workload("wrong", lambda: asarray([2.0]), [lambda: torch.ones(1)], 0)
        yield method.Workload("right", lambda: asarray([1.0]), [lambda: torch.ones(1)], 0)
        raise ImportError("no peer")

    monkeypatch.setattr(method, "failures", [])
    monkeypatch.setattr(method, "seconds", lambda *_: 1.0)
    assert [row.name for row in method.measure_each("group", workloads(), None, 1)] == ["right"]
    assert method.failures == ["group: wrong", "the rest of group"]
    assert "differs from the reference by 1.0e+00" in capsys.readouterr().out


@pytest.mark.simulator
def test_a_fault_or_a_missing_package_costs_the_tests_only_their_own_results(tmp_path):
    files = {
        "a": "import sys\ntry:\n    import absent_one\nexcept ImportError:\n    sys.exit('install it')",
        "b": "import absent_two",
        "c": """
import ruda.kernels as rk
from ruda.kernels.dsl import kernel

@kernel
def overrun(x):
    x[100_000] = 1.0

def test_a_late_import():
    import absent_three

def test_a_fault():
    overrun.launch(rk.asarray([0.0]), grid=1, group=1)
    rk.synchronize()

def test_after_it():
    assert rk.asarray([3.0]).item() == 3
""",
    }
    for name, text in files.items():
        (tmp_path / f"test_{name}.py").write_text(text)
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n    parser.addoption('--environment')\n"
        "    parser.addoption('--whole', action='store_true')"
    )
    step = gpu_report._tests(gpu_report.Route("cuda:0", "simulated", {}), "", str(tmp_path), "-rA", workers=1)
    run = python(*step.arguments, **step.variables, PYTEST_ADDOPTS=None)
    assert "PASSED" in run.stdout.partition("::test_after_it")[0].splitlines()[-1], run.stdout + run.stderr
    assert "failed while running a kernel" in run.stdout
    assert "1 passed, 3 skipped" in run.stdout.splitlines()[-1]
