"""Device time in `torch.profiler`'s tables and Chrome traces.

Its hooks for a device are C++ classes, so this wraps the methods of its Python class. Each launch leaves a numbered
mark among the profiler's own events, which tells the operator that made it and when. The times come from ruda.
"""

import contextlib
import functools
import gzip
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler_util import FunctionEvent

from ruda.kernels.storage import timed_launches
from ruda.torch._requirement import IS_KNOWN
from ruda.torch._tensors import DEVICE, is_initialized, runtime

_MARK = "rudaLaunchKernel"
_Profile: Any = torch.autograd.profiler.profile
_ACTIVITY, _TYPE = torch.profiler.ProfilerActivity.PrivateUse1, torch._C._autograd.DeviceType.PrivateUse1
_numbers = itertools.count()


class _Launches:
    """Those of one cycle of a profiler, by the names of their marks."""

    def __init__(self) -> None:
        self.timings: dict[str, Any] = {}
        self.listening = contextlib.ExitStack()
        self.listening.callback(self._read)
        self.listening.enter_context(timed_launches(runtime(), self._mark))

    def _mark(self, timings: Callable[[], Any]) -> None:
        self.timings[name := f"{_MARK} {next(_numbers)}"] = timings
        with torch._C._profiler._RecordFunctionFast(name):
            pass

    def _read(self) -> None:
        self.timings = {name: timings() for name, timings in self.timings.items()}

    def kernels(self, marks: Iterable[tuple[str, float, Any]]) -> Iterator[tuple[Any, str, float, float]]:
        """For marks with their names, times and operators: each kernel's operator, name, start and microseconds.

        Only durations are measured. A kernel is taken to start once it is queued and the one before has ended.
        """
        end = 0.0
        for mark, queued, operator in marks:
            for name, seconds in self.timings[mark]:
                start = max(queued, end)
                end = start + 1e6 * seconds
                yield operator, name, start, 1e6 * seconds


def _innermost(spans: Iterable[tuple[float, float, str, Any]], marks: Any) -> list[tuple[str, float, Any]]:
    """Of one thread's events, as (start, end, name, event): each mark's name, its time, and the event around it."""
    found, around = [], []  # type: ignore[var-annotated]
    for start, end, name, event in sorted(spans, key=lambda span: (span[0], -span[1])):
        while around and around[-1][0] < end:
            around.pop()
        if name in marks:
            found.append((name, start, around[-1][1] if around else None))
        else:
            around.append((end, event))
    return found


def _wraps(owner: Any, name: str) -> Callable[[Any], None]:
    """The decorated function takes the place of an attribute, and is given the original first."""

    def replace(function: Any) -> None:
        if IS_KNOWN:
            original = getattr(owner, name)
            setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return replace


@_wraps(torch.profiler.profiler, "supported_activities")
def _supported(original: Any) -> Any:
    """These are the default ones, so a program that stays on the CPU does not get ours."""
    return original() | {_ACTIVITY} if is_initialized() else original() - {_ACTIVITY}


@_wraps(_Profile, "__init__")
def _configure(original: Any, self: Any, *args: Any, **options: Any) -> None:
    """Without CUDA, a program that uses our device and asks for CUDA's times gets ours."""
    device = options.get("use_device")
    if is_ours := device == DEVICE.type or (device == "cuda" and is_initialized() and not torch.cuda.is_available()):
        options |= {"use_device": None, "use_cpu": True}
    original(self, *args, **options)
    self._ruda_launches = None
    if is_ours:
        self.use_device = DEVICE.type


@_wraps(_Profile, "_start_trace")
def _start(original: Any, self: Any) -> None:
    original(self)
    if self.use_device == DEVICE.type:
        self._ruda_launches = _Launches()


@_wraps(_Profile, "__exit__")
def _stop(original: Any, self: Any, *exception: Any) -> Any:
    try:
        if self._ruda_launches:
            self._ruda_launches.listening.close()
    finally:
        result = original(self, *exception)
    return result


@_wraps(_Profile, "_parse_kineto_results")
def _with_kernels(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    events, launches = original(self, *args, **kwargs), self._ruda_launches
    marks = [event for event in events if event.name in launches.timings] if launches else []
    if not marks:
        return events
    own = (x for x in events if x.thread == marks[0].thread and not getattr(x, "is_python_function", False))
    found = _innermost(((x.time_range.start, x.time_range.end, x.name, x) for x in own), launches.timings)
    for number, (operator, name, start, duration) in enumerate(launches.kernels(found), max(x.id for x in events) + 1):
        if operator is not None:
            operator.append_kernel(name, 0, duration)
        where = {"use_device": DEVICE.type, "device_type": _TYPE, "trace_name": name, "input_shapes": [], "stack": []}
        events.append(FunctionEvent(number, name, 0, start, start + duration, **where))
    for mark in marks:
        mark.name = mark.trace_name = _MARK
    return events


@_wraps(_Profile, "export_chrome_trace")
def _export(original: Any, self: Any, path: str, *args: Any, **kwargs: Any) -> None:
    original(self, path, *args, **kwargs)
    if not ((launches := self._ruda_launches) and launches.timings) or not Path(path).is_file():
        return
    written = Path(path).read_bytes()
    is_zipped = written.startswith(b"\x1f\x8b")
    trace = json.loads((gzip.decompress(written) if is_zipped else written).decode(errors="replace"), strict=False)
    events = trace["traceEvents"]
    marks = [event for event in events if event.get("name") in launches.timings]
    own = (x for x in events if marks and x.get("cat") in ("cpu_op", "user_annotation") and x["tid"] == marks[0]["tid"])
    found = _innermost(((x["ts"], x["ts"] + x["dur"], x["name"], x["name"]) for x in own), launches.timings)
    for operator, name, start, duration in launches.kernels(found):
        span = {"ph": "X", "pid": 0, "ts": start, "dur": duration}
        events.append({**span, "cat": "kernel", "tid": 0, "name": name, "args": {"operator": operator}})
        events.append({**span, "cat": "gpu_user_annotation", "tid": 1, "name": operator or name})
    for kind, track, name in (("process", 0, str(DEVICE)), ("thread", 0, "kernels"), ("thread", 1, "operators")):
        events.append({"ph": "M", "name": f"{kind}_name", "pid": 0, "tid": track, "args": {"name": name}})
    for mark in marks:
        mark["name"] = _MARK
    written = json.dumps(trace).encode()
    Path(path).write_bytes(gzip.compress(written) if is_zipped else written)
