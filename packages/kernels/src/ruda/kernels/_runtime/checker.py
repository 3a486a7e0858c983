"""Runs the cases of `ruda.kernels.check` in another process, which a driver may crash or hang without harm to this one.

That process also keeps the check out of this one's counters, memory, plans and traces.
"""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Literal, NamedTuple, Self, TypeAlias

from ruda.kernels._runtime import process

# It starts each line that the worker says to this process. A driver may print others.
MARK = "ruda-check:"
PATIENCE_SECONDS = 120.0
_EXIT_SECONDS = 10
# A device that has hung this often will not recover, and every further case would cost the whole patience.
_MOST_HANGS = 3

Status: TypeAlias = Literal["ok", "wrong", "error", "out of memory", "crashed", "hung", "not run"]


class Outcome(NamedTuple):
    """`share` is the part of its allowed error that the result has, and `kernels` are those that the case uses."""

    case: str
    status: Status
    detail: str = ""
    kernels: Sequence[str] = ()
    share: float = 0

    def __str__(self) -> str:
        kernels = f" (kernels: {', '.join(self.kernels)})" if self.kernels else ""
        return f"{self.case}: {self.status}{': ' * bool(self.detail)}{self.detail}{kernels}"


class Stopped(Exception):
    """The worker has not answered, and is gone."""

    def __init__(self, status: Status, detail: str, kernels: Sequence[str] = ()) -> None:
        super().__init__(detail)
        self.status, self.kernels = status, kernels

    def outcome(self, case: str) -> Outcome:
        return Outcome(case, self.status, str(self), self.kernels)


class _Worker:
    def __init__(self, spec: str) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("it is built into this program")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ruda.kernels.check._worker"],
            env={**process.child_environment(), "RUDA_RUNTIME": spec, "RUDA_CHECK": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Otherwise a terminal's Ctrl-C would look like a crash.
            start_new_session=True,
        )
        self.said: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.printed: deque[str] = deque(maxlen=3)
        threading.Thread(target=self._listen, args=[self.process.stdout], name="ruda-check", daemon=True).start()

    def _listen(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                printed, _, said = line.partition(MARK)
                if printed.strip():
                    self.printed.append(printed.strip())
                if said.endswith("\n"):
                    self.said.put(said)
        self.said.put(None)

    def stop(self, seconds: float = _EXIT_SECONDS) -> str:
        """Give the worker so long to leave by itself, and say how it ended."""
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            # Not even that ends a process which is stuck inside a GPU's driver.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
            return "killed"
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return "; ".join([str(how), *self.printed])


class Checker:
    """A worker on the device `spec`, which is started again whenever it fails. It may be silent for `patience` s."""

    def __init__(self, spec: str, patience: float = PATIENCE_SECONDS) -> None:
        self.spec, self.patience = spec, patience
        self._worker: _Worker | None = None
        self.hangs = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._worker is not None:
            self._worker.stop(0 if error else _EXIT_SECONDS)

    def ask(self, request: str, *arguments: Any) -> Any:
        """What the worker's method `request` returns. After any failure the device is in doubt, so the worker goes."""
        try:
            worker = self._worker = self._worker or _Worker(self.spec)
        except OSError as error:
            raise Stopped("error", f"Python does not start: {error}") from error
        with contextlib.suppress(OSError):
            print(json.dumps([request, *arguments]), file=worker.process.stdin, flush=True)
        kernels: dict[str, None] = {}
        try:
            while (line := worker.said.get(timeout=self.patience)) is not None:
                kind, content = json.loads(line)
                if kind == "answer":
                    return content
                if kind == "kernel":
                    kernels[content] = None
                elif kind != "alive":
                    worker.stop()
                    stopped = Stopped(kind, content, [*kernels])
                    break
            else:
                stopped = Stopped("crashed", worker.stop(), [*kernels])
        except queue.Empty:
            worker.stop(0)
            self.hangs += 1
            stopped = Stopped("hung", f"no answer in {self.patience:g} s", [*kernels])
        self._worker = None
        raise stopped

    @property
    def has_given_up(self) -> bool:
        return self.hangs >= _MOST_HANGS

    def run(self, cases: Sequence[str], announce: Callable[[Sequence[str]], object] = len) -> Iterator[Outcome]:
        """Cases run together, so that their kernels compile side by side. If that stops the worker, they run apart."""
        if self.has_given_up:
            yield from (Outcome(case, "not run", "the device keeps hanging") for case in cases)
            return
        announce(cases)
        try:
            yield from [Outcome(*each) for each in self.ask("run", cases)]
            return
        except Stopped as stopped:
            together = stopped.outcome(" + ".join(cases))
        if len(cases) == 1:
            yield together
            return
        is_explained = together.status == "out of memory"
        for case in cases:
            for outcome in self.run([case], announce):
                is_explained |= outcome.status != "ok"
                yield outcome
        if not is_explained:
            yield together._replace(status="error", detail=f"{together.status} together, not apart: {together.detail}")
