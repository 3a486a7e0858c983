"""Finds CUDA devices, and names whatever is missing before they can be used."""

import functools
import importlib.util
from typing import Any

from ruda.kernels._runtime.cuda import nvrtc
from ruda.kernels._runtime.device import CORE_LAUNCH_WORK, Device, Limits
from ruda.kernels._runtime.process import claim_driver

# The oldest architecture for which each NVRTC that has an extra compiles.
_OLDEST_FOR_13, _OLDEST_FOR_12 = 75, 50


def _install(extra: str) -> str:
    # Whatever its own version, cuda-bindings loads the newest NVRTC that is installed.
    first = "pip uninstall nvidia-cuda-nvrtc, and then " * (extra == "cuda12")
    return f'run {first}pip install ".[{extra}]" in ruda\'s source folder'


@functools.cache
def driver() -> Any:
    """`pycuda.driver`, initialised."""
    claim_driver()
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver


@functools.cache
def missing() -> str | None:
    """Why no CUDA device can even be listed."""
    if importlib.util.find_spec("pycuda") is None:
        return f"PyCUDA is not installed; for an NVIDIA GPU, {_install('cuda')}"
    try:
        if driver().Device.count():
            return None
    except ImportError as error:
        return f"PyCUDA finds no NVIDIA driver ({error}); install one"
    except Exception as error:  # PyCUDA's own errors, whose classes exist only if it imports.
        return f"the NVIDIA driver does not start ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return "the NVIDIA driver offers no device; check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _cannot_compile(capability: tuple[int, int], driver_major: int) -> str | None:
    number = 10 * capability[0] + capability[1]
    if number < _OLDEST_FOR_12:
        return f"sm_{number} is too old for CUDA 12; use this card through OpenCL"
    if driver_major < 12:
        return f"the driver supports only CUDA {driver_major}; update it, or use this card through OpenCL"
    fix = _install("cuda12" if number < _OLDEST_FOR_13 or driver_major < 13 else "cuda")
    try:
        (major, minor), supported = nvrtc.version(), nvrtc.architectures()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC is missing ({str(error).splitlines()[0]}); {fix}"
    if driver_major < major:
        return f"the driver supports CUDA {driver_major} but NVRTC is {major}; {fix}"
    if number not in supported:
        fix = fix if number < min(supported) else "install a newer one, or use this card through OpenCL"
        return f"NVRTC {major}.{minor} cannot compile for sm_{number}; {fix}"
    return None


def describe(index: int) -> Device:
    handle, version = driver().Device(index), driver().get_driver_version()
    name = f"CUDA {version // 1000}.{version % 1000 // 10}"
    reason = _cannot_compile(handle.compute_capability(), version // 1000)
    return Device("cuda", index, handle.name(), "gpu", name, reason)


def discover() -> list[Device]:
    reason = missing()
    return [Device("cuda", reason=reason)] if reason else [describe(i) for i in range(driver().Device.count())]


def architecture(index: int) -> str:
    """Hopper's own instructions need the target that ends in "a"."""
    major, minor = driver().Device(index).compute_capability()
    return f"sm_{major}{minor}{'a' * (major == 9)}"


def limits(index: int) -> Limits:
    handle = driver().Device(index)

    def attribute(name: str) -> int:
        return int(handle.get_attribute(getattr(driver().device_attribute, name)))

    def triple(name: str) -> tuple[int, int, int]:
        return attribute(f"{name}_X"), attribute(f"{name}_Y"), attribute(f"{name}_Z")

    return Limits(
        compute_units=attribute("MULTIPROCESSOR_COUNT"),
        vector_bytes=16,
        vector_registers=32,
        group_items=attribute("MAX_THREADS_PER_BLOCK"),
        group_shape=triple("MAX_BLOCK_DIM"),
        grid_shape=triple("MAX_GRID_DIM"),
        local_bytes=max(attribute("MAX_SHARED_MEMORY_PER_BLOCK"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")),
        allocation_bytes=handle.total_memory(),
        memory_bytes=handle.total_memory(),
        float64=True,
        argument_bytes=4096,
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        launch_work=attribute("MULTIPROCESSOR_COUNT") * CORE_LAUNCH_WORK,
        cache_bytes=attribute("L2_CACHE_SIZE"),
    )
