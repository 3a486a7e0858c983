"""`ruda check`. This process starts no driver, so it outlives one that crashes or hangs."""

import contextlib
import itertools
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ruda.core import OptionError
from ruda.kernels._runtime import first_use
from ruda.kernels._runtime.checker import PATIENCE_SECONDS, Checker, Outcome, Stopped
from ruda.kernels._runtime.device import Device
from ruda.kernels.check import _catalogue
from ruda.kernels.check._report import Report
from ruda.kernels.check._speed import Roofline, Speed

_SPEED = "speed"
# So many cases are queued before the first is read.
_BATCH = 12


def _chosen(names: Collection[str], is_quick: bool) -> set[str]:
    """The families that have these names, or whose packages do. Without names, all."""
    entries = _catalogue.entries()
    packages = {entry.family: entry.package for entry in entries} | {_SPEED: _SPEED}
    if unknown := sorted(set(names) - {*packages, *packages.values()}):
        known = ", ".join(sorted({*packages, *packages.values()}))
        raise OptionError(f"there is no family or package {unknown[0]!r}; choose among {known}")
    chosen = {family for family, package in packages.items() if not names or family in names or package in names}
    if is_quick and not (chosen := chosen & {entry.family for entry in entries if entry.is_quick}):
        raise OptionError("none of these families has a quick case; leave out --quick")
    return chosen


def _new_file() -> IO[str] | None:
    """In the current folder, under a name that is free. None if nothing can be written there."""
    with contextlib.suppress(OSError):
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                return open(f"ruda-check{suffix}.md", "x", encoding="utf-8")
    return None


class _Run:
    def __init__(self, checker: Checker, progress: Progress, file: IO[str] | None) -> None:
        self.report, self._checker, self._progress, self._file = Report(), checker, progress, file
        self._task = progress.add_task("", total=None)

    def _announce(self, names: Sequence[str]) -> None:
        """The report is on disk before each step, in case that takes the whole machine down."""
        self.report.running = names
        if self._file is not None and Path(self._file.name).is_file():
            self.save()
            os.fsync(self._file.fileno())
        doing = ", ".join(dict.fromkeys(self.report.families.get(name, name) for name in names))
        self._progress.update(self._task, description=doing)
        if not self._progress.console.is_terminal:
            self._progress.console.print(f"{len(self.report.outcomes)} done; {doing}")

    def save(self) -> None:
        if (file := self._file) is not None:
            if file.seekable():
                file.seek(0)
            file.write(self.report.markdown())
            file.flush()
            if Path(file.name).is_file():
                file.truncate()

    def _note(self, outcome: Outcome) -> None:
        self.report.outcomes.append(outcome)
        if outcome.status not in ("ok", "not run"):
            self._progress.console.print(str(outcome), style="red")

    def _ask(self, doing: str, request: str, *arguments: Any) -> Any:
        """The worker's answer, or None once its failure is noted."""
        if self._checker.has_given_up:
            return None
        self._announce([doing])
        try:
            return self._checker.ask(request, *arguments)
        except Stopped as stopped:
            self._note(stopped.outcome(doing))
            return None

    def everything(self, families: Collection[str], is_only_quick: bool) -> None:
        report = self.report
        report.opened = self._ask("opening the device", "open")
        if (device := report.device) is not None:
            self._checker.spec = device.spec
            self._cases(self._ask("listing the cases", "cases") or [], families, is_only_quick)
            if _SPEED in families:
                self._speeds()
            # This starts every other driver too. One of those that fails is not this device's fault.
            self._announce(["listing the other devices"])
            with contextlib.suppress(Stopped):
                report.others = [Device(**x) for x in self._checker.ask("devices") if Device(**x).spec != device.spec]
        report.running = ()

    def _cases(self, listed: Sequence[Sequence[Any]], families: Collection[str], is_only_quick: bool) -> None:
        report, quick = self.report, {name for name, _, is_quick in listed if is_quick}
        wanted = quick if is_only_quick else {name for name, *_ in listed}
        report.families = {name: family for name, family, _ in listed if family in families and name in wanted}
        names = list(report.families)
        self._progress.update(self._task, total=len(names))
        for start in range(0, len(names), _BATCH):
            for outcome in self._checker.run(names[start : start + _BATCH], self._announce):
                self._note(outcome)
                self._progress.advance(self._task, outcome.case in report.families)
        # The verdict on the driver is renewed, unless it has passed only some of those cases. Haste proves no hang.
        is_hasty = self._checker.patience < PATIENCE_SECONDS
        decisive = [x for x in report.outcomes if x.case in quick and not (is_hasty and x.status == "hung")]
        if report.opened and decisive and (len(decisive) == len(quick) or any(x.status != "ok" for x in decisive)):
            first_use.judge(report.opened["identity"], decisive)

    def _speeds(self) -> None:
        if limits := self._ask("measuring the limits", "roofline"):
            self.report.roofline = Roofline(*limits)
            for name in _catalogue.timings():
                if measured := self._ask(f"timing {name}", "time", name, limits):
                    self.report.speeds[name] = Speed(*measured)
            # A GPU's clock may have risen meanwhile, or another program have left it.
            if later := self._ask("measuring the limits again", "roofline"):
                self.report.roofline = Roofline(*map(max, limits, later))


def check(spec: str | None, names: Collection[str], output: Path | None, patience: float, is_quick: bool) -> int:
    """The exit status: 0 if every case is right, 1 if not, and 130 after Ctrl-C."""
    families = _chosen(names, is_quick)
    if not 0 < patience < 1e6:
        raise OptionError(f"--timeout must be a positive number of seconds below a million, got {patience:g}")
    try:
        file = _new_file() if output is None else output.open("w", encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write the report: {error}") from error
    console, status = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True), 130
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    checker = Checker(os.environ.get("RUDA_RUNTIME", "") if spec is None else spec, patience)
    run = _Run(checker, progress, file)
    with file or contextlib.nullcontext():
        with contextlib.suppress(KeyboardInterrupt), progress, checker:
            run.everything(families, is_quick)
            status = int(bool(run.report.failures))
        run.save()
    if file is None:
        print("ruda: this folder cannot be written, so here is the report.", file=sys.stderr)
        print(run.report.markdown())
    else:
        print(*run.report.speed_lines(), run.report.verdict(), f"The report is in {file.name}", sep="\n")
    return status
