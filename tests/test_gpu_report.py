"""`tools/gpu_report.py` leaves one report, however its run ends."""

import signal
import subprocess
import sys
import time

import pytest

from tests.support.processes import ROOT, python
from tools import gpu_report

pytestmark = pytest.mark.host
TOOL = ROOT / "tools" / "gpu_report.py"


def only_report(folder):
    """The report's text, and the outcome of each step in its summary."""
    (path,) = folder.iterdir()
    text = path.read_text(encoding="utf-8")
    _, summary = text.split("\n## Summary\n\n")
    assert text.count("```") % 2 == 0
    return text, dict(line.removeprefix("- ").rsplit(": ", 1) for line in summary.splitlines())


def test_the_budget_cuts_the_run_short(runtime, tmp_path):
    began = time.monotonic()
    run = python(TOOL, "--minutes", 0.2, "--output", tmp_path / "report.md")
    assert time.monotonic() - began < 0.2 * 60 + 2
    text, outcomes = only_report(tmp_path)
    assert run.returncode == 1
    assert str(tmp_path / "report.md") in run.stdout
    assert runtime.device.name in text
    assert (outcomes.pop("Devices"), outcomes.pop("Tests")) == ("passed", "cut short by the time budget")
    assert outcomes == {"Benchmark groups": "not started"}


def test_every_group_of_the_benchmarks_gets_a_share(monkeypatch, tmp_path):
    usage, given = python("-m", "benchmarks", "--help", COLUMNS=50).stdout, {}

    def instantly(report, step, seconds):
        print(usage if "--help" in step.arguments else "Using cuda:0 gpu", file=report, flush=True)
        given[step.arguments[-1]] = seconds
        return "passed"

    monkeypatch.setattr(gpu_report, "_run", instantly)
    monkeypatch.setenv("RUDA_RUNTIME", "")
    assert gpu_report._write(tmp_path / "report.md", minutes=60)
    groups = [title.removeprefix("Benchmarks: ") for title in only_report(tmp_path)[1] if "Benchmarks: " in title]
    assert {"matmul", "conv", "compiled", "start", "overhead"} <= set(groups)
    assert [given[group] for group in groups] == pytest.approx([3600 / n for n in range(len(groups), 0, -1)], rel=0.02)


def test_without_a_usable_device_the_report_says_why(tmp_path):
    run = python(TOOL, "--output", tmp_path / "report.md", RUDA_RUNTIME="opencl:99")
    text, outcomes = only_report(tmp_path)
    assert run.returncode == 1
    assert outcomes == {"Devices": "failed with status 1"}
    assert "RUDA_RUNTIME='opencl:99' names no usable device" in text
    assert "Traceback" not in text + run.stderr


def test_a_terminated_run_finishes_its_report(tmp_path):
    command = [sys.executable, TOOL, "--output", tmp_path / "report.md"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Tests (up to") for line in process.stdout)
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=30)
    _, outcomes = only_report(tmp_path)
    assert process.returncode == 1
    assert (outcomes["Tests"], outcomes["Benchmark groups"]) == ("interrupted", "not started")
