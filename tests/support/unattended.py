"""A pytest plug-in for a run on a borrowed machine, which may lack packages, lose its device or be cut short."""

import os

import pytest

from ruda.core import DeviceError
from ruda.kernels import get_runtime


def missing_package(error):
    """The library whose absence caused `error`, if that is what did. The examples exit with a message for one."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith(("ruda", "tests")):
            return error.name
        error = error.__cause__ or error.__context__
    return None


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except (self.CollectError, SystemExit) as error:
            if package := missing_package(error):
                pytest.skip(f"{package} is not installed", allow_module_level=True)
            raise self.CollectError(str(error)) from error


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and (package := missing_package(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"{package} is not installed")
    return report


class FailurePrinter:
    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.config.get_terminal_writer().write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


class DeviceWatcher:
    """After a kernel's fault, CUDA fails every call of the process. pytest-xdist replaces a worker that exits."""

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            try:
                get_runtime()._wait(None)
            except DeviceError:
                os._exit(1)


def pytest_configure(config):
    config.pluginmanager.register(DeviceWatcher() if hasattr(config, "workerinput") else FailurePrinter(config))
