"""The part of a runtime that keeps work in order: launches, copies, and waits for them.

A launch whose kernel is still compiling waits in a *backlog*, and so does all that follows it, while Python goes on.
The backlog is sent before anything that could tell: a read, an event, or work on memory that another library shares.
"""

from __future__ import annotations

import math
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ruda.kernels._ir import Triple
from ruda.kernels._runtime import process
from ruda.kernels._runtime.clock import Clock
from ruda.kernels._runtime.commands import Command, CommandList
from ruda.kernels._runtime.compiler import Compiler, Program
from ruda.kernels._runtime.device import Device, Limits
from ruda.kernels._runtime.pool import Storage, next_version
from ruda.kernels._runtime.process import State
from ruda.kernels._runtime.workers import Failure

# At most about twice this many launches are ever queued on the device, or two command lists if those are longer.
_LAUNCHES_PER_CHECKPOINT = 256
# The backlog's bounds: its length, and the bytes of the uploads in it.
_MOST_WAITING, _MOST_WAITING_BYTES = 512, 2**26
# A driver's own wait cannot be interrupted, and polling adds latency, so only long waits are polled.
_LONG_WORK = 1e10
# A CPU takes a few tenths of a millisecond over this, which is as much as a layer of a small model has.
_TINY_WORK = 2e7
# No core of a CPU does more work in a second.
_CORE_SPEED = 2e11


@dataclass(eq=False)
class _Waiting:
    """A launch of `program` in the backlog or, without one, an upload. It is dropped if one of `needs` has failed."""

    send: Callable[[], None] | None
    program: Program | None
    buffers: Sequence[Any]
    needs: Sequence[_Waiting] = ()
    nbytes: int = 0
    failure: Failure | None = None


class Queue(Compiler):
    # Whether `_enqueue` sets `_is_taken` just before the one call that hands its launch over. Python raises
    # KeyboardInterrupt only around calls, so the backlog can then tell whether an interrupted launch is yet to be sent.
    _tells_when_taken = _is_taken = False
    # Fewer launches than this are queued sooner one by one than as a command list.
    _shortest_list = 1

    def __init__(self, device: Device, limits: Limits) -> None:
        super().__init__(device, limits)
        self._checkpoint: Any = None
        self._clock = Clock(self)
        self._queued_work = 0.0
        self._launches = 0
        self._backlog: deque[_Waiting] = deque()
        # By a buffer's id: the buffer, and its last writer if that is still waiting or has failed.
        self._writers: dict[int, tuple[Any, _Waiting]] = {}
        # The launches that each thread has put in the backlog, until it has heard how they went.
        self._unheard: dict[threading.Thread, list[_Waiting]] = {}
        # The ids of the buffers that hold the records of checked calls, none of which depends on another's.
        self._fault_tables: set[int] = set()

    @abstractmethod
    def _write(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Copy to the device, and return once `data` may be changed."""

    def _write_soon(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """`_write` of data that will never change, under the launch lock. It need not wait for the copy."""
        self._write(buffer, offset, data)

    @abstractmethod
    def _read(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """Copy from the device, and return once `data` is filled."""

    @abstractmethod
    def _enqueue(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes) -> None:
        """Queue a launch. Calls are serialised."""

    def _enqueue_soon(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes) -> None:
        """A back end may hold this launch back, until it is next asked for anything else."""
        self._enqueue(program, grid, buffers, scalars)

    def _command_list(self, commands: Sequence[Command]) -> CommandList:
        """What `_launch_list` queues. Their kernels may still be compiling."""
        return CommandList(self, commands)

    @abstractmethod
    def _event(self) -> Any:
        """An event that follows all the work queued so far."""

    @abstractmethod
    def _is_done(self, event: Any) -> bool: ...

    @abstractmethod
    def _wait(self, event: Any | None) -> None:
        """Block until `event` or, if it is None, all work is done. Raises DeviceError if any has failed."""

    @abstractmethod
    def _seconds_between(self, start: Any, end: Any) -> float | None:
        """The time between two finished events, if the queue records it."""

    def _launch(
        self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes, work: float, shared: bool = True
    ) -> None:
        """Queue a kernel. `work`, a rough count of its operations, only decides how it is sent and waited for.

        Unless the buffers are `shared` with another library, only this runtime can see their contents. A launch of
        unknown, that is infinite, work is a user's own, and raises the compiler's error itself.
        """
        if State.is_over:
            process.leave()
        is_behind = program.build is not None or self._backlog or self._writers
        if is_behind and self._defer(program, grid, buffers, scalars, work, shared):
            return
        # This is `_send`, without the cost of a call.
        with self._launch_lock:
            if shared or work > _TINY_WORK:
                self._enqueue(program, grid, buffers, scalars)
            else:
                self._enqueue_soon(program, grid, buffers, scalars)
            self._queued_work += work
            self._launches = count = self._launches + 1
        if not count % _LAUNCHES_PER_CHECKPOINT:
            self._pass_checkpoint()

    def _is_behind(self, storages: Sequence[Storage | None]) -> bool:
        """Whether a launch on `storages` would have to join the backlog, or be refused."""
        if State.is_over:
            process.leave()
        self._send_backlog(_MOST_WAITING)
        return bool(self._backlog) or self._has_lost(storages)

    def _has_lost(self, storages: Sequence[Storage | None]) -> bool:
        """Whether a launch that was to write any of `storages` has failed."""
        if not self._writers:
            return False
        with self._launch_lock:
            return any(each.failure for each in self._last_writers([x.buffer for x in storages if x is not None]))

    def _launch_list(self, commands: CommandList, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        """Queue a list that `is_ready`. Unless the queue has just been asked whether it `_is_behind`, this may wait."""
        if State.is_over:
            process.leave()
        self._send_backlog()
        with self._launch_lock:
            self._queued_work += commands.work
            commands.send(buffers, arguments)
            self._launches = count = self._launches + len(arguments)
        if count % _LAUNCHES_PER_CHECKPOINT < len(arguments):
            self._pass_checkpoint()

    def _defer(
        self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes, work: float, shared: bool
    ) -> bool:
        """Put a launch in the backlog, or else see to it that it can be sent now."""
        has_failed = program.build is not None and program.build.failure is not None
        if (shared or work == math.inf or has_failed) and (failure := self._retry(program)):
            self._raise(failure)
        if shared:
            self._send_backlog()
        with self._launch_lock:
            needs = self._last_writers(buffers)
            failure = next((each.failure for each in needs if each.failure), None)
            is_deferred = not (failure or shared) and bool(program.build or self._backlog)
            if is_deferred:
                launch = _Waiting(partial(self._send, program, grid, buffers, scalars, work), program, buffers, needs)
                self._add_to_backlog(launch, [buffers[position] for position in program.function.written])
        if failure:
            self._raise(failure)
        if is_deferred:
            self._send_backlog(_MOST_WAITING)
        return is_deferred

    def _raise(self, failure: Failure) -> NoReturn:
        """Raise `failure` from a call, and so not again at this thread's next read."""
        self._send_backlog()
        thread = threading.current_thread()
        self._unheard[thread] = [each for each in self._unheard.get(thread, ()) if each.failure not in (None, failure)]
        raise failure.error()

    def _send(self, program: Program, grid: Triple, buffers: Sequence[Any], scalars: bytes, work: float) -> None:
        self._enqueue(program, grid, buffers, scalars)
        self._queued_work += work
        self._launches += 1

    def _pass_checkpoint(self) -> None:
        """Mark this point of the queue, and wait for the last such mark."""
        if State.is_over:
            process.leave()
        with self._launch_lock:
            earlier, self._checkpoint = self._checkpoint, self._event()
        if earlier is not None:
            self._wait_behind(earlier, self._queued_work)

    def _last_writers(self, buffers: Sequence[Any]) -> list[_Waiting]:
        return [self._writers[key][1] for key in map(id, buffers) if key in self._writers]

    def _add_to_backlog(self, entry: _Waiting, written: Sequence[Any]) -> None:
        thread = threading.current_thread()
        self._unheard[thread] = [*(each for each in self._unheard.get(thread, ()) if each.send or each.failure), entry]
        self._backlog.append(entry)
        self._writers.update({id(each): (each, entry) for each in written if id(each) not in self._fault_tables})

    def _send_backlog(self, spare: int = 0) -> None:
        """Send what is ready, and wait for compiles until all but the last `spare` entries so far are sent."""
        if not self._backlog:
            return
        if State.is_over:
            process.leave()
        with self._launch_lock:
            due = self._backlog[-1 - spare] if len(self._backlog) > spare else None
        while True:
            with self._launch_lock:
                if not self._backlog:
                    return
                first = self._backlog[0]
            program = first.program
            build = None if program is None else program.build
            if build is not None and build.is_compiling() and (due is None or due.send is None):
                return
            failure = None if program is None else self._finish(program)
            if State.is_over:
                process.leave()
            with self._launch_lock:
                before = self._launches
                if self._backlog and self._backlog[0] is first:
                    self._send_first(failure)
                is_checkpoint = self._launches > before and not self._launches % _LAUNCHES_PER_CHECKPOINT
            if is_checkpoint:
                self._pass_checkpoint()

    def _send_first(self, failure: Failure | None) -> None:
        """A launch is dropped if its input is missing: a kernel may crash on indices that nothing has written."""
        first = self._backlog[0]
        first.failure = first.failure or failure or next((x.failure for x in first.needs if x.failure), None)
        if first.send is not None and first.failure is None:
            self._is_taken = False
            try:
                first.send()
                first.send = None
            except Exception as error:
                first.failure = Failure.of(error, first.program.function.name if first.program else "an upload")
            except BaseException as interrupt:
                # An upload may be sent twice, but a launch may not.
                if first.program is not None and self._is_taken:
                    first.send = None
                elif first.program is not None and not self._tells_when_taken:
                    first.failure = Failure.of(interrupt, first.program.function.name)
                raise
        if first.failure is None:
            for key in map(id, first.buffers):
                if self._writers.get(key, (None, None))[1] is first:
                    self._writers.pop(key, None)
        first.send, first.buffers, first.needs = None, (), ()
        del self._backlog[0]

    def _check_launches(self, storage: Storage | None = None) -> None:
        """Send the backlog, and raise the failure of a launch that was to write `storage`.

        Any other failure is raised once, in the thread that made the launch.
        """
        if self._backlog or self._writers or self._unheard:
            self._send_backlog()
            launches = self._unheard.pop(threading.current_thread(), [])
            if storage is not None and (written := self._writers.get(id(storage.buffer))):
                launches.insert(0, written[1])
            for launch in launches:
                if launch.failure is not None:
                    raise launch.failure.error()

    def _upload(self, storage: Storage, offset: int, data: NDArray[np.uint8]) -> None:
        if State.is_over:
            process.leave()
        if not data.size:
            return
        buffer, storage.version = storage.buffer, next_version()
        if self._writers and data.size == storage.nbytes:
            self._forget_writer(buffer)
        if self._backlog:
            with self._launch_lock:
                # Borrowed memory may overlap any other. A buffer that the backlog does not use can be written now.
                is_in_use = storage.loan is not None or any(x is buffer for y in self._backlog for x in y.buffers)
                room = _MOST_WAITING_BYTES - sum(each.nbytes for each in self._backlog)
                if is_in_use and storage.loan is None and data.size <= room and len(self._backlog) <= _MOST_WAITING:
                    send = partial(self._write_soon, buffer, offset, data.copy())
                    upload = _Waiting(send, None, [buffer], self._last_writers([buffer]), data.size)
                    self._add_to_backlog(upload, [buffer])
                    return
            if is_in_use:
                self._send_backlog()
        self._write_in_turn(buffer, offset, data)

    def _forget_writer(self, buffer: Any) -> None:
        """What `buffer` has held so far no longer matters."""
        with self._launch_lock:
            self._writers.pop(id(buffer), None)

    def _write_in_turn(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """`_write`, in which Ctrl-C can end the wait for earlier work."""
        if self._queued_work > _LONG_WORK:
            self._drain()
        self._write(buffer, offset, data)

    def _read_in_turn(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        """`_read`, in which Ctrl-C can end the wait for earlier work."""
        if self._queued_work > _LONG_WORK:
            self._drain()
        self._read(buffer, offset, data)

    def _drain(self) -> None:
        if State.is_over:
            process.leave()
        self._send_backlog()
        self._await(self._event())

    def _await(self, event: Any) -> None:
        """Wait for an event that has just been queued, in a way that Ctrl-C can end if that may take long."""
        work, self._queued_work = self._queued_work, 0.0
        try:
            self._wait_behind(event, work)
        except KeyboardInterrupt:
            self._queued_work += work
            raise
        if State.is_over:
            process.leave()

    def _wait_behind(self, event: Any, work: float) -> None:
        """Wait for an event that follows at most so much work, by polling if that is long."""
        if work > _LONG_WORK:
            began, least = time.perf_counter(), 1e-4
            if self.device.kind == "cpu" and work < math.inf:
                # Each look takes a core from the device, so they begin as far apart as a hundredth of the wait.
                least = min(max(work / (_CORE_SPEED * self.limits.compute_units) / 100, least), 1e-3)
            while not self._is_done(event):
                time.sleep(min(max((time.perf_counter() - began) / 200, least), 0.02))
        self._wait(event)
