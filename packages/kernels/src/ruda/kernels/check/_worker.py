"""The program of the process that runs the cases. `Checker` starts it, and says why.

Each line of standard input names a method of `Worker`, with its arguments.
"""

import contextlib
import dataclasses
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ruda.kernels import Tensor, asarray, devices, get_runtime
from ruda.kernels._ir import Function
from ruda.kernels._log import log
from ruda.kernels._runtime.checker import MARK, Outcome
from ruda.kernels._runtime.compiler import Program
from ruda.kernels._runtime.pool import Storage
from ruda.kernels.check import _catalogue, _speed
from ruda.kernels.check._case import Array, compare, widened
from ruda.kernels.plan import plans


def _say(kind: str, content: Any) -> None:
    print(f"{MARK}{json.dumps([kind, content])}\n", end="", flush=True)


class _Heartbeat(logging.Handler):
    """Each compile is logged as it ends, so a long wait for many does not look like a hang."""

    def emit(self, record: logging.LogRecord) -> None:
        _say("alive", None)


def _upload(x: Array) -> Tensor:
    """With its axes in the same order in memory."""
    order = np.argsort([-stride for stride in x.strides], kind="stable")
    return asarray(x.transpose(order).copy()).permute(np.argsort(order).tolist())


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


@contextlib.contextmanager
def _watched() -> Iterator[list[str]]:
    """Gives the names of the kernels used meanwhile. New memory is all NaN, so what nothing writes cannot be right."""
    runtime, names = get_runtime(), list[str]()
    program, new_storage = runtime._program, runtime._new_storage

    def named(function: Function) -> Program:
        if function.name not in names:
            names.append(function.name)
        _say("kernel", function.name)
        return program(function)

    def poisoned(nbytes: int) -> Storage:
        storage = new_storage(nbytes)
        runtime._upload(storage, 0, np.full(nbytes, 0xFF, np.uint8))
        return storage

    plans.clear()  # A plan that is there already asks for no kernels.
    vars(runtime).update(_program=named, _new_storage=poisoned)
    try:
        yield names
    finally:
        del vars(runtime)["_program"], vars(runtime)["_new_storage"]


class _Queued:
    """A case whose launches are queued. NumPy works out its answer while the kernels compile."""

    def __init__(self, entry: _catalogue.Entry) -> None:
        self._entry, operands = entry, entry.case.draw(entry.dtype)
        with _watched() as self._kernels:
            self._results = entry.case.run(*map(_upload, operands))
        self._expected = entry.case.expected(*map(widened, operands))

    def outcome(self) -> Outcome:
        results, tolerance = _listed(self._results), self._entry.case.tolerance(self._entry.dtype)
        labels = getattr(self._results, "_fields", range(len(results)))
        shares, faults = [], []
        for label, got, expected in zip(labels, results, _listed(self._expected), strict=True):
            if expected is not None:
                with np.errstate(all="ignore"):
                    share, fault = compare(got.numpy(), np.asarray(expected), tolerance)
                shares.append(share)
                if fault:
                    faults.append(f"{f'result {label!r}' if len(results) > 1 else 'the result'} {fault}")
        return Outcome(self._entry.name, "wrong" if faults else "ok", "; ".join(faults), self._kernels, max(shares))


class Worker:
    def __init__(self) -> None:
        self._entries = {entry.name: entry for entry in _catalogue.entries()}

    def open(self) -> dict[str, Any]:
        runtime = get_runtime()
        return {
            "device": dataclasses.asdict(runtime.device),
            "identity": runtime._identity(runtime.device),
            "schedule": runtime.schedule,
            "limits": dataclasses.asdict(runtime.limits),
        }

    def devices(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(device) for device in devices()]

    def cases(self) -> list[tuple[str, str, bool]]:
        limits = get_runtime().limits
        return [(name, x.family, x.is_quick) for name, x in self._entries.items() if x.suits(limits)]

    def run(self, names: Sequence[str]) -> list[Outcome]:
        queued = [_Queued(self._entries[name]) for name in names]
        return [each.outcome() for each in queued]

    def roofline(self) -> _speed.Roofline:
        return _speed.measure_roofline()

    def time(self, name: str, roofline: Sequence[float]) -> _speed.Speed:
        get_runtime().empty_cache()
        return _speed.time_operator(_catalogue.timings()[name], _speed.Roofline(*roofline))


def main() -> None:
    # An operator would go on with another kernel, and so hide the one that is wrong.
    warnings.filterwarnings("error", ".*failed its check", RuntimeWarning)
    log.addHandler(_Heartbeat())
    log.setLevel(logging.DEBUG)
    worker = Worker()
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        try:
            _say("answer", getattr(worker, request)(*arguments))
        except Exception as error:
            _say("out of memory" if isinstance(error, MemoryError) else "error", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
