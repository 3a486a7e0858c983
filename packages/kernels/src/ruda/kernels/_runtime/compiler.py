"""The part of a runtime that turns traced kernels into programs: from memory, from disk, or by compiling them."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ruda.core import DTypeError, KernelError
from ruda.core.dtypes import DType, complex128, float64
from ruda.kernels._ir import Function, Triple
from ruda.kernels._log import log
from ruda.kernels._render.printer import Printer
from ruda.kernels._runtime import cache, process, workers
from ruda.kernels._runtime.device import Device, Limits
from ruda.kernels._runtime.workers import Compile, Failure

T = TypeVar("T")


class KernelLimits(NamedTuple):
    """What a driver says of a kernel that it has built: its largest work-group, and the local memory that it takes."""

    group_items: int
    local_bytes: int


class Misfit(NamedTuple):
    """Why a kernel that was built cannot be launched, and the limits to which another should keep."""

    message: str
    group_items: int
    local_bytes: int


class MisfitError(KernelError):
    misfit: Misfit


@dataclass(eq=False)
class Build:
    """One source on its way to a `handle`. It has arrived once there is no `printer`, unless it is a `misfit`."""

    key: str
    printer: Printer | None
    source: str
    handle: Any = None
    compiling: Compile | None = None
    failure: Failure | None = None
    misfit: Misfit | None = None
    began: float = field(default_factory=time.perf_counter)

    def is_compiling(self) -> bool:
        return (compiling := self.compiling) is not None and not compiling.is_done


@dataclass(eq=False)
class Program:
    """A kernel that can be launched. `handle` is the back end's, and is there once there is no `build`."""

    function: Function
    handle: Any
    limits: Limits
    build: Build | None = None

    def grid(self, groups: Triple) -> Triple:
        if any(count > most for count, most in zip(groups, self.limits.grid_shape, strict=True)):
            raise KernelError(f"{self.function.name}: grid {groups} exceeds the device's {self.limits.grid_shape}")
        return groups


class Compiler(ABC):
    # The driver fits a kernel's registers to any work-group up to this size, so nothing need wait to see that it has.
    _sure_group_items = math.inf

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device, self._limits = device, limits
        # By the thread that is planning again.
        self._lowered_limits: dict[int, Limits] = {}
        self._launch_lock, self._compile_lock = threading.RLock(), threading.RLock()
        self._programs: dict[Function, Program] = {}
        self._handles: dict[str, Build] = {}
        self._compiles = 0

    @property
    def limits(self) -> Limits:
        """The properties of the device that plans keep to."""
        return self._lowered_limits.get(threading.get_ident(), self._limits) if self._lowered_limits else self._limits

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self._limits = limits

    @abstractmethod
    def _printer(self, function: Function) -> Printer:
        """The dialect that this device compiles `function` in."""

    @abstractmethod
    def _toolchain(self, function: Function) -> str:
        """Everything besides the source that a compiled binary depends on."""

    @abstractmethod
    def _build(self, printer: Printer, source: str, binary: bytes | None) -> Any:
        """A handle to launch, from `binary` if it is given. Raises KernelError."""

    @abstractmethod
    def _binary(self, handle: Any) -> bytes:
        """What to keep on disk, if anything."""

    def _compile_job(self, printer: Printer, source: str) -> Callable[[], Any] | None:
        """The slow part of `_build`, if it can run on any thread, beside others. `_build` gets its result as `binary`.

        With None, `_build` compiles the source in the call that needs it.
        """
        return None

    def _kernel_limits(self, handle: Any) -> KernelLimits | None:
        """None if every kernel that is within the device's limits can be launched."""
        return None

    @abstractmethod
    def _make_room(self, name: str) -> None:
        """Raise OutOfMemoryError if the host has no memory to compile or load the kernel `name` in."""

    def _require(self, dtype: DType, operator: str) -> None:
        if not self._limits.float64 and dtype in (float64, complex128):
            raise DTypeError(f"{operator}: {self.device.name} has no {dtype}; cast to single precision first")

    def _load_all(self, functions: Sequence[Function]) -> list[Program]:
        """The kernels of a plan. They can be launched at once, although some may still be compiling.

        It waits for those that may turn out not to fit, since it is too late to plan again once one is queued.
        """
        programs = [self._program(function) for function in functions]
        for program in programs:
            if (build := program.build) is not None:
                if math.prod(program.function.group) > self._sure_group_items:
                    self._finish(program)
                if build.misfit is not None:
                    error = MisfitError(build.misfit.message)
                    error.misfit = build.misfit
                    raise error
        return programs

    def _fitted(self, plan: Callable[[], T]) -> T:
        """Call `plan`, and again with lower `limits` for as long as `_load_all` finds that a kernel does not fit."""
        try:
            return plan()
        except MisfitError as error:
            limits, (message, items, local_bytes) = self.limits, error.misfit
            if items >= limits.group_items and local_bytes >= limits.local_bytes:
                raise
        log.debug("%s; planning again", message)
        thread = threading.get_ident()
        outer = self._lowered_limits.get(thread)
        try:
            self._lowered_limits[thread] = dataclasses.replace(
                limits, group_items=min(items, limits.group_items), local_bytes=min(local_bytes, limits.local_bytes)
            )
            return self._fitted(plan)
        finally:
            if outer is None:
                del self._lowered_limits[thread]
            else:
                self._lowered_limits[thread] = outer

    def _program(self, function: Function) -> Program:
        """`function` found in memory or on disk, or else with its compile begun. Its limits are checked here."""
        if process.State.is_over:
            process.leave()
        if function not in self._programs:
            with self._compile_lock:
                printer = self._printer(function)
                self._check_limits(function, printer)
                source = printer.render()
                key = cache.key(self._toolchain(function), source)
                if key not in self._handles:
                    self._handles[key] = self._begin(Build(key, printer, source))
                build = self._handles[key]
                is_ready = build.printer is None and build.misfit is None
                self._programs[function] = Program(function, build.handle, self._limits, None if is_ready else build)
        return self._programs[function]

    def _check_limits(self, function: Function, printer: Printer) -> None:
        limits, name, group = self.limits, function.name, function.group
        if math.prod(group) > limits.group_items or any(map(int.__gt__, group, limits.group_shape)):
            raise KernelError(
                f"{name}: a work-group of {group} exceeds the device's {limits.group_items} items, "
                f"or its {limits.group_shape} along each axis"
            )
        needed = sum(printer.local_sizes())
        if needed > limits.local_bytes:
            raise KernelError(f"{name}: needs {needed} bytes of local memory; the device has {limits.local_bytes}")
        if printer.uses(float64):
            self._require(float64, name)
        if not limits.atomics64 and printer.has_wide_atomics():
            raise DTypeError(f"{name}: {self.device.name} has no 64-bit atomics; use an int32, uint32 or float32 array")

    def _misfit(self, printer: Printer, handle: Any) -> Misfit | None:
        if (own := self._kernel_limits(handle)) is None:
            return None
        limits, name, items = self._limits, printer.function.name, math.prod(printer.function.group)
        if items > own.group_items:
            message = f"{name}: as it was built, {self.device.name} runs it in groups of {own.group_items}, not {items}"
            return Misfit(message, own.group_items, limits.local_bytes)
        if (excess := own.local_bytes - limits.local_bytes) > 0:
            message = f"{name}: takes {own.local_bytes} bytes of local memory; the device has {limits.local_bytes}"
            return Misfit(message, limits.group_items, sum(printer.local_sizes()) - excess)
        return None

    def _begin(self, build: Build) -> Build:
        """Load `build` from the disk cache, or start to compile it."""
        if (printer := build.printer) is None:
            return build
        self._make_room(printer.function.name)
        if (binary := cache.load(build.key)) is not None:
            try:
                self._load(build, binary, is_new=False)
                return build
            except KernelError:
                pass
        if (job := self._compile_job(printer, build.source)) is None:
            self._load(build, None)
        elif (compiling := workers.start(printer.function.name, job)) is None:
            self._load(build, job())
        else:
            build.compiling, build.failure = compiling, None
        self._compiles += 1
        return build

    def _load(self, build: Build, binary: Any, is_new: bool = True) -> None:
        if process.State.is_over:
            process.leave()
        # The launch lock keeps the interpreter from exiting under the driver. A compile is too long to hold it for.
        with self._compile_lock if binary is None else self._launch_lock:
            if (printer := build.printer) is None:
                return
            build.handle = self._build(printer, build.source, binary)
            build.misfit = self._misfit(printer, build.handle)
            build.printer, build.source, build.compiling, build.failure = None, "", None, None
            compiled = self._binary(build.handle) if is_new else None
        if compiled:
            cache.store(build.key, compiled)
        how = "compiled" if is_new else "loaded from the cache"
        log.debug("%s %s in %.0f ms", printer.function.name, how, 1e3 * (time.perf_counter() - build.began))

    def _finish(self, program: Program) -> Failure | None:
        """Wait for the compile of `program`, and give it its handle, or else say why it has none."""
        if (build := program.build) is None:
            return None
        if (compiling := build.compiling) is not None:
            compiling.wait()
            try:
                self._load(build, compiling.result())
            except Exception as error:
                if build.printer is None:
                    raise  # The kernel is loaded, and the fault is in the cache's settings.
                build.failure, build.compiling = Failure.of(error, program.function.name), None
        if build.printer is not None:
            return build.failure or self._finish(program)
        if build.misfit is not None:
            return Failure(KernelError, build.misfit.message)
        program.handle, program.build = build.handle, None
        return None

    def _retry(self, program: Program) -> Failure | None:
        """`_finish`, but a compile that has failed before is tried again, since its cause may have gone."""
        if (build := program.build) is not None and build.failure is not None:
            with self._compile_lock:
                if build.failure is not None:
                    self._begin(build)
        return self._finish(program)
