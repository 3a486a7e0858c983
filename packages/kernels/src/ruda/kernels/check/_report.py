"""The report of `ruda check`, in Markdown. It says nothing of who made it, or where."""

import contextlib
import getpass
import importlib.metadata
import math
import os
import platform
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruda.core import __version__
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.checker import Outcome
from ruda.kernels._runtime.device import Device
from ruda.kernels.check._speed import Roofline, Speed

_DISTRIBUTIONS = "numpy", "pyopencl", "pycuda", "cuda-bindings"
_VARIABLES = "RUDA_SCHEDULE", "RUDA_AUTOTUNE", "RUSTICL_ENABLE", "RUSTICL_FEATURES", "POCL_EXTRA_BUILD_FLAGS"
# GitHub takes 65,536 characters, and a compiler's log can be longer.
_LONGEST_DETAIL, _MOST_FAILURES = 1000, 40


def anonymous(text: str) -> str:
    """`text`, which is a driver's or an exception's, without the user's folders and names."""
    folders = {str(cache.folder()): "<cache>", os.path.expanduser("~"): "~"}
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with contextlib.suppress(OSError):
        folders |= {str(Path.cwd()): ".", tempfile.gettempdir(): "<tmp>"}
    with contextlib.suppress(OSError, KeyError):
        names[getpass.getuser()] = "<user>"
    for private, public in sorted((folders | names).items(), key=lambda pair: -len(pair[0])):
        if len(private) > 1:
            text = re.sub(rf"(?<![a-z\d]){re.escape(private)}(?![a-z\d])", public, text, flags=re.IGNORECASE)
    return text


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    yield f"ruda {__version__}"
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = heads, ["---"] * len(heads), *rows
    return "\n".join(f"| {' | '.join(' '.join(str(x).replace('|', '/').split()) for x in line)} |" for line in lines)


def _speed_cells(speed: Speed, roofline: Roofline) -> tuple[str, ...]:
    shapes, seconds, flops, nbytes = speed
    computing, moving = flops / roofline.flops, nbytes / roofline.bandwidth
    rate = f"{flops / seconds / 1e9:,.1f} GFLOP/s" if computing > moving else f"{nbytes / seconds / 1e9:,.1f} GB/s"
    operands = ", ".join("×".join(map(str, shape)) for shape in shapes)
    return operands, f"{1e3 * seconds:,.2f} ms", rate, f"{max(computing, moving) / seconds:.0%}"


@dataclass
class Report:
    """`opened` is the worker's account of the device, and `families` has each case that is to run, with its family."""

    opened: dict[str, Any] | None = None
    others: list[Device] = field(default_factory=list)
    families: dict[str, str] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    roofline: Roofline | None = None
    speeds: dict[str, Speed] = field(default_factory=dict)
    # Until the end, what the device has been given last.
    running: Sequence[str] = ()

    @property
    def device(self) -> Device | None:
        return None if self.opened is None else Device(**self.opened["device"])

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status not in ("ok", "not run")]

    def verdict(self) -> str:
        right = sum(outcome.status == "ok" for outcome in self.outcomes)
        word = "FAILED" if self.failures else "UNFINISHED" if self.running else "PASSED"
        where = f" on {device.name}, with the driver {device.driver}" if (device := self.device) else ""
        return f"{word}{where}: {right} of {len(self.families)} cases are right."

    def _setting(self) -> Iterator[tuple[str, str]]:
        if self.opened is not None and (device := self.device):
            yield "Device", f"{device.spec}, {device.name} ({device.kind}), {self.opened['schedule']} schedule"
            yield "Driver", f"{device.driver}: {self.opened['identity']}"
            yield "Limits", ", ".join(f"{name} {limit}" for name, limit in self.opened["limits"].items())
        for other in self.others:
            yield f"Also {other.spec}", f"{other.name} {other.driver} {anonymous(other.reason or '')}"
        yield "System", anonymous(platform.platform())
        yield "Versions", ", ".join(_versions())
        if settings := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
            yield "Settings", anonymous(" ".join(settings))

    def _by_family(self) -> Iterator[tuple[str, str, str]]:
        for family in dict.fromkeys(self.families.values()):
            own = [x for x in self.outcomes if self.families.get(x.case) == family and x.status != "not run"]
            share = max((x.share if x.status in ("ok", "wrong") else math.inf for x in own), default=None)
            right, count = sum(x.status == "ok" for x in own), [*self.families.values()].count(family)
            yield family, f"{right} of {count}", "" if share is None else f"{share:.2g}"

    def speed_lines(self) -> Iterator[str]:
        if self.roofline is not None:
            flops, bandwidth = (limit / 1e9 for limit in self.roofline)
            yield f"Measured limits: {flops:,.1f} GFLOP/s in float32, and {bandwidth:,.1f} GB/s copying."
            rows = ((name, *_speed_cells(speed, self.roofline)) for name, speed in self.speeds.items())
            yield _table(("Operator", "Operands", "Time", "Rate", "Of the limit"), rows)

    def markdown(self) -> str:
        parts = ["## ruda check", f"**{self.verdict()}**"]
        if self.running:
            parts += ["It stopped while running:", "\n".join(f"- {name}" for name in self.running)]
        parts.append(_table(("", ""), self._setting()))
        if failures := self.failures:
            shown = [x._replace(detail=anonymous(x.detail)[:_LONGEST_DETAIL]) for x in failures[:_MOST_FAILURES]]
            rest = [f"{x.case}: {x.status}" for x in failures[_MOST_FAILURES:]]
            parts += ["### Failures", "\n".join(["````text", *map(str, shown), *rest, "````"])]
        if self.families:
            parts += ["### Results", _table(("Family", "Right", "Largest error / allowed"), self._by_family())]
        if self.roofline is not None:
            parts += ["### Speed", *self.speed_lines()]
        return "\n\n".join(parts) + "\n"
