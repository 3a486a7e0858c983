"""A command list as a CUDA graph, through `cuda-bindings`, which NVRTC needs too. PyCUDA has no graphs."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ruda.core import DeviceError, OutOfMemoryError
from ruda.kernels._log import log
from ruda.kernels._render.names import entry_point
from ruda.kernels._runtime.commands import Command, CommandList, changed
from ruda.kernels._runtime.compiler import Program
from ruda.kernels._runtime.cuda.context import Buffer

if TYPE_CHECKING:
    from ruda.kernels._runtime.cuda.runtime import CudaRuntime

# The driver's numbers for the entries of a launch's `extra`.
_END, _BUFFER_POINTER, _BUFFER_SIZE = 0, 1, 2


@functools.cache
def _library() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    """The result of a function of the driver, if it has one."""
    try:
        status, *results = getattr(_library(), name)(*arguments)
    except RuntimeError as error:  # The driver is older than the function.
        raise DeviceError(f"{name} failed: {error}") from error
    if status:
        is_memory = status == _library().CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfMemoryError if is_memory else DeviceError)(f"{name} failed: {status.name}")
    return results[0] if results else None


def function_of(program: Program) -> Any:
    """The kernel in a module of its own, which stays loaded. PyCUDA does not show the handle of the one that it has."""
    compiled = program.handle
    if not compiled.for_graphs:
        module = _call("cuModuleLoadData", compiled.cubin)
        function = _call("cuModuleGetFunction", module, entry_point(program.function.name).encode())
        if compiled.shared_bytes:
            attribute = _library().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, attribute, compiled.shared_bytes)
        compiled.for_graphs.append(function)
    return compiled.for_graphs[0]


class Parameters:
    """A kernel's parameters in one `buffer`, and the `extra` of a launch that points at it."""

    def __init__(self, parameters: bytes) -> None:
        self.buffer = ctypes.create_string_buffer(parameters, len(parameters))
        self._size = ctypes.c_size_t(len(parameters))
        pointer, size = ctypes.addressof(self.buffer), ctypes.addressof(self._size)
        self.extra = (ctypes.c_size_t * 5)(_BUFFER_POINTER, pointer, _BUFFER_SIZE, size, _END)


class _Node:
    """`described` points at `parameters`, which the driver copies whenever it is given that."""

    def __init__(self, command: Command, parameters: bytes) -> None:
        self.parameters = Parameters(parameters)
        self.described = described = _library().CUDA_KERNEL_NODE_PARAMS()
        described.func, described.sharedMemBytes = function_of(command.program), command.program.handle.shared_bytes
        described.gridDimX, described.gridDimY, described.gridDimZ = command.grid
        described.blockDimX, described.blockDimY, described.blockDimZ = command.program.function.group
        described.extra = ctypes.addressof(self.parameters.extra)
        self.handle: Any = None


class CudaGraph(CommandList):
    """A chain of kernel nodes, of which only those whose parameters have changed are updated before a launch.

    The nodes are added one by one, since the default stream cannot be captured. An update does not reach the launches
    that are already queued. If the driver refuses to make or update the graph, the launches are sent one by one.
    """

    def __init__(self, runtime: CudaRuntime, commands: Sequence[Command]) -> None:
        super().__init__(runtime, commands)
        self._runtime = runtime
        self._users: dict[int, list[int]] = defaultdict(list)
        for position, command in enumerate(commands):
            for slot in command.slots:
                self._users[slot].append(position)
        self._nodes: list[_Node] = []
        self._executable: Any = None
        self._is_refused = False
        self._bound: tuple[Sequence[int] | None, Sequence[bytes] | None] = None, None

    def _parameters(self, position: int, buffers: Sequence[Buffer], arguments: Sequence[bytes]) -> bytes:
        program, _, slots, _ = self.commands[position]
        parameters: bytes = program.handle.parameters([buffers[slot] for slot in slots], arguments[position])
        return parameters

    def _instantiate(self, buffers: Sequence[Buffer], arguments: Sequence[bytes]) -> None:
        context = self._runtime.context
        while context.dropped_graphs:
            for destroy, handle in context.graphs.pop(context.dropped_graphs.pop(), ()):
                _call(destroy, handle)
        # A finaliser written in Python would swallow Ctrl-C, so a weak reference reports that the graph is dropped.
        owned = context.graphs.setdefault(weakref.ref(self, context.dropped_graphs.append), [])
        # An executable is updated through the nodes of the graph that it was made from, so that is kept too.
        owned.append(("cuGraphDestroy", graph := _call("cuGraphCreate", 0)))
        nodes: list[_Node] = []
        for position, command in enumerate(self.commands):
            node, after = _Node(command, self._parameters(position, buffers, arguments)), [x.handle for x in nodes[-1:]]
            node.handle = _call("cuGraphAddKernelNode", graph, after, len(after), node.described)
            nodes.append(node)
        owned.insert(0, ("cuGraphExecDestroy", executable := _call("cuGraphInstantiate", graph, 0)))
        self._nodes, self._executable = nodes, executable

    def _update(self, buffers: Sequence[Buffer], arguments: Sequence[bytes]) -> None:
        addresses = [buffer.address for buffer in buffers]
        # If Ctrl-C cuts this short, nothing counts as set.
        (old_addresses, old_arguments), self._bound = self._bound, (None, None)
        if self._executable is None:
            self._instantiate(buffers, arguments)
        else:
            stale = set(changed(old_arguments, arguments))
            for slot in changed(old_addresses, addresses):
                stale.update(self._users[slot])
            for position in stale:
                node = self._nodes[position]
                node.parameters.buffer.raw = self._parameters(position, buffers, arguments)
                _call("cuGraphExecKernelNodeSetParams", self._executable, node.handle, node.described)
        self._bound = addresses, arguments

    def send(self, buffers: Sequence[Buffer], arguments: Sequence[bytes]) -> None:
        if self._is_refused:
            super().send(buffers, arguments)
            return
        with self._runtime._doing("replaying launches"):
            try:
                self._update(buffers, arguments)
            except (DeviceError, OutOfMemoryError) as error:
                # If the context itself has failed, these launches raise that.
                super().send(buffers, arguments)
                self._is_refused = True
                log.warning("replaying one launch at a time, which is slower: %s", error)
            else:
                _call("cuGraphLaunch", self._executable, self._runtime._stream_number)
