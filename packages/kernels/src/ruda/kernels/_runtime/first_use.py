"""A driver must give the right answers to a few cases of `ruda check` before it is used. The verdict is kept."""

import functools
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from ruda.core import OptionError
from ruda.kernels._log import log
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.checker import Checker, Outcome, Stopped
from ruda.kernels._runtime.device import Device

_PASSED = b"passed"
# The failures that are held against a driver for good, and those that say nothing about it.
_LASTING, _INCONCLUSIVE = ("wrong", "crashed", "hung"), ("not run", "out of memory")


def is_wanted(is_by_default: bool) -> bool:
    setting = os.environ.get("RUDA_CHECK", "").strip()
    if setting not in ("", "0", "1"):
        raise OptionError(f"RUDA_CHECK must be 0, 1 or unset, got {setting!r}")
    return setting == "1" if setting else is_by_default


def _key(driver: str) -> str:
    return cache.key("first use", driver, os.environ.get("RUDA_SCHEDULE", "").strip().lower())


def _installation() -> bytes:
    """A failure holds only for this copy of ruda, since the next may avoid what the driver gets wrong."""
    return f"{Path(__file__).stat().st_mtime_ns} ".encode()


def judge(driver: str, outcomes: Iterable[Outcome]) -> Outcome | None:
    """The worst failure, if any. The verdict is kept unless it is an error, whose cause, like a full disk, may go."""
    failures = (outcome for outcome in outcomes if outcome.status != "ok")
    failure = min(failures, key=lambda x: (x.status not in _LASTING, x.status in _INCONCLUSIVE), default=None)
    if failure is None:
        cache.store(_key(driver), _PASSED)
    elif failure.status in _LASTING:
        cache.store(_key(driver), _installation() + str(failure).encode())
    return failure


def _check(device: Device, driver: str) -> str | None:
    message = f"checking {device.name} ({device.driver}), once for this driver"
    log.info("%s", message)
    if sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty():
        print(f"ruda: {message}", file=sys.stderr)
    with Checker(device.spec) as checker:
        try:
            if checker.ask("open")["identity"] != driver:
                raise Stopped("error", f"{device.spec} is another device in a new process")
            failure = judge(driver, checker.run([name for name, _, is_quick in checker.ask("cases") if is_quick]))
        except Stopped as stopped:
            failure = stopped.outcome("opening it")._replace(status="not run")
    if failure is not None and failure.status in _INCONCLUSIVE:
        # The device is full, or takes one process at a time. That says nothing about its driver.
        warnings.warn(f"{device.name} is used unchecked, because of {failure}", RuntimeWarning, stacklevel=1)
        return None
    return None if failure is None else str(failure)


@functools.cache
def refusal(device: Device, driver: str) -> str | None:
    """Why `device` must not be used, if it must not. `driver` tells this model and driver version from all others."""
    stored = cache.load(_key(driver)) or b""
    if stored == _PASSED:
        return None
    _, is_current, fault = stored.partition(_installation())
    if (failure := fault.decode(errors="replace") if is_current else _check(device, driver)) is None:
        return None
    return (
        f"its driver, {device.driver}, failed ruda's check in {failure}. Update the driver, or run `ruda check "
        f"--device {device.spec}` to try again and get a report to send us. RUDA_CHECK=0 uses it all the same"
    )
