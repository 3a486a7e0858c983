"""Finding devices, and choosing the runtime that new tensors live on."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ruda.core import DeviceError
from ruda.kernels._log import log
from ruda.kernels._runtime.device import Device
from ruda.kernels._runtime.interface import API_VERSION, Runtime

_BUILT_IN = {"cuda": "CudaRuntime", "opencl": "OpenCLRuntime"}
_KINDS = ("gpu", "other", "cpu", "none")

_lock = threading.RLock()
_by_device: dict[str, Runtime] = {}
_by_spec: dict[str, Runtime] = {}


class _Default(threading.local):
    runtime: Runtime | None = None


_default = _Default()


def _built_in(name: str) -> Any:
    return getattr(importlib.import_module(f"ruda.kernels._runtime.{name}.runtime"), _BUILT_IN[name])


@functools.cache
def _plug_ins() -> dict[str, Callable[[], Any]]:
    from importlib.metadata import entry_points  # slow to import

    points = entry_points(group="ruda.runtimes")
    return {point.name.lower(): point.load for point in points if point.name.lower() not in _BUILT_IN}


def _backends() -> list[str]:
    return [*_BUILT_IN, *_plug_ins()]


@functools.cache
def _backend(name: str) -> type[Runtime] | str:
    """A back end's class, or why it cannot be used."""
    try:
        found: type[Runtime] = _built_in(name) if name in _BUILT_IN else _plug_ins()[name]()
    except Exception as error:
        return f"the back end does not load ({type(error).__name__}: {error}); reinstall or remove it"
    version = getattr(found, "api_version", None)
    if version != API_VERSION:
        return f"the back end has api_version {version}, and this ruda needs {API_VERSION}; upgrade the older one"
    return found


@functools.cache
def _discover(name: str) -> list[Device]:
    backend = _backend(name)
    return [Device(name, reason=backend)] if isinstance(backend, str) else backend.discover()


@functools.cache
def _verified(device: Device) -> Device:
    backend = _backend(device.backend)
    return backend.verify(device) if device.usable and not isinstance(backend, str) else device


def devices() -> list[Device]:
    """Every device found, usable or not. A back end that finds none has an entry with the reason."""
    with _lock:
        return [_verified(device) for name in _backends() for device in _discover(name)]


def _candidates(spec: str) -> list[Device]:
    name, colon, which = (part.strip() for part in spec.partition(":"))
    if name and name not in _BUILT_IN and name not in _plug_ins():
        return []
    if not spec and any(_verified(device).usable for device in _discover("cuda")):
        return _discover("cuda")  # Nothing could rank higher, so no other driver needs to start.
    found = [device for backend in ([name] if name else _backends()) for device in _discover(backend)]
    if colon and not (name and which):
        return []
    if which.isdecimal():
        return [device for device in found if device.index == int(which)]
    if which:
        found = [d for d in found if which == d.kind or which in f"{d.name} {d.driver}".lower()]
    else:
        found = [device for device in found if device.rank is not None]
    return sorted(found, key=lambda d: (d.rank is None, _KINDS.index(d.kind), d.rank or 0))


def _normalised(spec: object) -> str:
    if spec is None:
        spec = os.environ.get("RUDA_RUNTIME", "")
    if not isinstance(spec, str):
        raise DeviceError(f'get_runtime: spec must be a string such as "opencl:0", or None; got {spec!r}')
    return spec.strip().lower()


def choose_device(spec: str | None) -> Device:
    wanted = _normalised(spec)
    with _lock:
        refused: list[Device] = []
        for found in _candidates(wanted):
            if (device := _verified(found)).usable:
                for other in refused:
                    message = (
                        f"using {device.spec} ({device.name}), and not {other.spec} ({other.name}): {other.reason}"
                    )
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
                return device
            if found.usable:
                refused.append(device)
    source = f"RUDA_RUNTIME={os.environ.get('RUDA_RUNTIME')!r}" if spec is None else f"the runtime {spec!r}"
    headline = f"{source} names no usable device." if wanted else "No usable device was found."
    if wanted and wanted.partition(":")[0].strip() not in _backends():
        headline += f" Use {' or '.join(_backends())}, optionally followed by :INDEX or :NAME."
    rows = [
        f"  {d.spec}: {d.name if d.usable else d.reason if d.index is None else f'{d.name}: {d.reason}'}"
        for d in devices()
    ]
    raise DeviceError("\n".join([headline, *rows]))


def get_runtime(spec: str | Runtime | None = None) -> Runtime:
    """The runtime for "cuda", "opencl", "opencl:1" or "opencl:radeon" (part of a device's name).

    None gives the runtime of the innermost `use` in this thread, else that of `RUDA_RUNTIME`, else the
    first of a CUDA GPU, an OpenCL GPU and an OpenCL CPU.
    """
    if spec is None and _default.runtime is not None:
        return _default.runtime
    if isinstance(spec, Runtime):
        return spec
    wanted = _normalised(spec)
    if wanted not in _by_spec:
        with _lock:
            device = choose_device(spec)
            if device.spec not in _by_device:
                backend = _backend(device.backend)
                assert not isinstance(backend, str)
                _by_device[device.spec] = backend.open(device)
                log.info("opened %s, %s (%s)", device.spec, device.name, device.driver)
            _by_spec[wanted] = _by_device[device.spec]
    return _by_spec[wanted]


def runtime_in_use() -> Runtime | None:
    """The runtime of the innermost `use` in this thread."""
    return _default.runtime


@contextmanager
def use(runtime: Runtime | str) -> Iterator[Runtime]:
    """Make `runtime` the default for new tensors in this thread."""
    outer, _default.runtime = _default.runtime, get_runtime(runtime)
    try:
        yield _default.runtime
    finally:
        _default.runtime = outer


def synchronize(runtime: Runtime | str | None = None) -> None:
    """Wait for the work queued on `runtime`, or on the default one."""
    get_runtime(runtime).synchronize()
