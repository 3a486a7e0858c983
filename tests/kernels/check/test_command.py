"""`ruda check` on a good driver, and on one with planted faults."""

import getpass
import platform
import re
from pathlib import Path

import pytest

from ruda.kernels._cli import main
from ruda.kernels.check import _catalogue
from tests.support.processes import ruda

WRONG_SIGN = ["- mean", "+ mean"]


@pytest.fixture
def check(tmp_path):
    """Gives the finished process and its report."""

    def run(*arguments, **variables):
        done = ruda("check", "--output", tmp_path / "report.md", *arguments, **variables)
        return done, (tmp_path / "report.md").read_text("utf-8")

    return run


def line_of(report, case):
    return next(line for line in report.splitlines() if line.startswith(case))


@pytest.mark.host
def test_a_wrong_kernel_is_named_with_its_operator_and_the_driver(check, bad_driver, runtime):
    # One of Philox's multipliers, and the first part of the ln 2 that exp reduces by.
    faults = dict(centre_and_reverse=WRONG_SIGN, draw=["3528531795", "3528531797"], ctc_gradient=["0.69317", "0.69327"])
    unwritten = ["out[i] = ", "if (i != 0) out[i] = "]
    done, report = check("language", "random", "ctc", **bad_driver(**faults, collatz_steps=unwritten))
    assert done.returncode == 1
    assert f"FAILED on {runtime.device.name}, with the driver {runtime.device.driver}: 0 of 6" in done.stdout
    assert f"with the driver {runtime.device.driver}" in report
    for case, kernel in zip(["kernels.dsl.group_reduce", "prim.random_uniform", "dnn.ctc_loss"], faults, strict=True):
        assert re.search(rf": wrong: .*\(kernels: .*{kernel}", line_of(report, case))
        assert line_of(report, case) in done.stderr
    # New memory that happened to hold zeros would have been right.
    assert "1 of 1,003 elements are off, and the worst, at [0], is -1 instead of 0 (kernels: collatz_steps)" in report


@pytest.mark.host
def test_an_error_or_a_crash_ends_only_its_case_and_the_report_tells_nothing_of_the_user(check, bad_driver):
    private = [str(Path.home() / "models"), f"{getpass.getuser()}@{platform.node()}"]
    refused = ["out[i] = ", f'\n#error "{" ".join(private)}"\n']
    done, report = check("language", "jit", **bad_driver(collatz_steps=refused, assemble_cpu="crash"))
    assert done.returncode == 1
    assert "| language | 2 of 3 |" in report
    assert "error: KernelError: collatz_steps" in line_of(report, "kernels.dsl.kernel")
    assert re.search(r"crashed: Segmentation fault.* \(kernels: assemble_cpu\)", line_of(report, "kernels.jit"))
    assert "~/models <user>@<host>" in report
    assert all(each in done.stderr and each not in report for each in private)


@pytest.mark.host
def test_a_hang_is_named(check, bad_driver):
    done, report = check("jit", "--timeout", 15, **bad_driver(assemble_cpu="hang"))
    assert done.returncode == 1
    assert re.search(r"hung: no answer in 15 s \(kernels: assemble_cpu\)", line_of(report, "kernels.jit"))


@pytest.mark.host
def test_the_report_names_what_was_running_even_if_the_command_dies_too(check, bad_driver):
    _, report = check("random", **bad_driver(draw="freeze"))
    assert "UNFINISHED" in report
    assert "It stopped while running:\n\n- prim.random_uniform" in report


@pytest.mark.host
def test_a_report_replaces_no_file_unasked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ruda-check.md").write_text("mine")
    assert main(["check", "--device", "opencl:no such thing"]) == 1
    assert "The report is in ruda-check-2.md" in capsys.readouterr().out
    assert Path("ruda-check.md").read_text() == "mine"
    assert "names no usable device" in Path("ruda-check-2.md").read_text("utf-8")


@pytest.mark.host
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sorting"], "choose among attention, bags"),
        (["--quick", "ctc"], "none of these families has a quick case"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--output", "no/such/folder.md"], "cannot write the report"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.intel
def test_all_of_it_passes_on_a_good_driver(check, bad_driver, runtime):
    """Without sub-groups, as on Apple's GPUs. They would double the time that Intel's compiler takes."""
    done, report = check(timeout=1500, RUDA_COMPILE_JOBS=None, BAD_SUB_GROUPS=0, **bad_driver())
    count = sum(entry.suits(runtime.limits) for entry in _catalogue.entries())
    assert done.returncode == 0, report
    assert f"PASSED on {runtime.device.name}, with the driver {runtime.device.driver}: {count} of {count}" in report
    assert "Measured limits" in report
    assert all(f"| {name} |" in report for name in _catalogue.timings())
