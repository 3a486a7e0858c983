"""Stand-ins for PyTorch's and CuPy's CUDA arrays on the simulated driver, whose memory the host can address.

Each has a current stream, which may be a non-blocking one. Their `__dlpack__` makes the consumer's stream wait for
that, and their `from_dlpack` passes it, with 1 for the default stream. CuPy destroys a stream that is dropped.
"""

import contextlib
import ctypes
import types

import numpy as np

CPU, CUDA = 1, 2
_NON_BLOCKING = 1


def field(capsule, offset, kind=ctypes.c_int32):
    """A field of a capsule's DLTensor, by its offset in dlpack.h. A versioned one's flags are just before it."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return kind.from_address(start + 32 * (name == b"dltensor_versioned") + offset)


def relabelled(capsule, old, new):
    device_type = field(capsule, 8)
    assert device_type.value == old
    device_type.value = new
    return capsule


def numpy_view(capsule):
    """NumPy's array on the memory of a CUDA capsule."""
    relabelled(capsule, CUDA, CPU)
    return np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))


class Producer:
    """A library that ruda does not know, which offers what a host array's `__dlpack__` gives as CUDA's memory."""

    def __init__(self, array, **options):
        self.array, self.options, self.streams = array, options, []

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *, stream, max_version=None):
        self.streams.append(stream)
        return relabelled(self.array.__dlpack__(**{"max_version": max_version} | self.options), CPU, CUDA)


def device_memory(host):
    """A NumPy array with the values of `host`, in memory of the current context."""
    from pycuda import driver

    allocation = driver.to_device(host.tobytes())
    driver.Context.synchronize()
    memory = (ctypes.c_char * host.nbytes).from_address(int(allocation))
    memory.allocation = allocation
    return np.frombuffer(memory, host.dtype).reshape(host.shape)


class Library:
    """`name` is "torch", "cupy", or any other for a library that ruda does not know."""

    def __init__(self, name):
        from pycuda import driver

        library, self.name, self.driver = self, name, driver

        class Stream:
            def __init__(self, is_default=False):
                self.real = None if is_default else driver.Stream(_NON_BLOCKING)
                self.number = 0 if is_default else self.real.handle
                setattr(self, "cuda_stream" if name == "torch" else "ptr", self.number)

            def wait_event(self, event):
                self.real.wait_for_event(event)

        class Array(Producer):
            def __dlpack__(self, *, stream, max_version=None):
                library.make_wait(stream)
                return super().__dlpack__(stream=stream, max_version=max_version)

            def set(self, host):
                driver.memcpy_htod_async(self.array.ctypes.data, host, library.current.real)

            def get(self):
                host = np.empty_like(self.array)
                driver.memcpy_dtoh_async(host, self.array.ctypes.data, library.current.real)
                return host

        self.Stream, self.Array, self.current = Stream, Array, Stream(is_default=True)

    def modules(self):
        def current(index):
            return self.current

        cuda = types.SimpleNamespace(is_initialized=lambda: True, current_stream=current, get_current_stream=current)
        return {self.name: types.SimpleNamespace(Tensor=self.Array, ndarray=self.Array), f"{self.name}.cuda": cuda}

    def make_wait(self, stream):
        cuda, event = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert not cuda.cuEventCreate(ctypes.byref(event), 0)
        assert not cuda.cuEventRecord(event, ctypes.c_void_p(self.current.number))
        assert not cuda.cuStreamWaitEvent(ctypes.c_void_p(stream), event, 0)

    @contextlib.contextmanager
    def on(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def asarray(self, host):
        return self.Array(device_memory(host))

    def from_dlpack(self, x):
        return self.Array(numpy_view(x.__dlpack__(stream=self.current.number or 1, max_version=(1, 0))))
