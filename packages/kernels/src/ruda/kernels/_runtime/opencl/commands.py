"""A command list for any OpenCL driver."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ruda.kernels._runtime.commands import Command, CommandList, changed

if TYPE_CHECKING:
    from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime


class BoundKernels(CommandList):
    """Each command has a kernel object of its own, which keeps its arguments. Only those that change are set."""

    def __init__(self, runtime: OpenCLRuntime, commands: Sequence[Command]) -> None:
        super().__init__(runtime, commands)
        self._runtime = runtime
        self._launches: list[tuple[Any, ...]] = []
        self._struct_setters: list[tuple[Callable[[int, bytes], None], int]] = []
        self._buffer_setters: dict[int, list[tuple[Callable[[int, Any], None], int]]] = {}
        self._bound: tuple[Sequence[object] | None, Sequence[bytes] | None] = None, None

    def _bind(self) -> None:
        runtime, launches, struct_setters, buffer_setters = self._runtime, [], [], defaultdict(list)
        for program, grid, slots, _ in self.commands:
            own = runtime._with_own_kernel(program.handle)
            offset = None
            if own.draws_tickets:
                grid, offset = (runtime._drawing_groups(grid), 1, 1), grid
            launches.append((runtime._queue, own.kernel, grid, own.group, offset, None, True))
            struct_setters.append((own.set_bytes, len(slots)))
            for index, slot in enumerate(slots):
                buffer_setters[slot].append((own.set_arg, index))
        self._struct_setters, self._buffer_setters, self._launches = struct_setters, buffer_setters, launches

    def send(self, buffers: Sequence[Any], arguments: Sequence[bytes]) -> None:
        runtime = self._runtime
        if runtime._held:
            runtime._send_held()
        # A new buffer may get the handle and the id of one that was freed. Another library's is set every time.
        identities = [getattr(buffer, "ruda_identity", None) or object() for buffer in buffers]
        # If Ctrl-C cuts this short, nothing counts as set.
        (old_identities, old_arguments), self._bound = self._bound, (None, None)
        try:
            if not self._launches:
                self._bind()
            for slot in changed(old_identities, identities):
                for set_arg, index in self._buffer_setters[slot]:
                    set_arg(index, buffers[slot])
            for position in changed(old_arguments, arguments):
                set_bytes, index = self._struct_setters[position]
                set_bytes(index, arguments[position])
            self._bound = identities, arguments
            enqueue = runtime._enqueue_kernel
            for launch in self._launches:
                runtime._last = enqueue(*launch)
        except runtime._cl.Error as error:
            raise runtime._failure(error, "replaying launches") from error
        runtime._flush()
