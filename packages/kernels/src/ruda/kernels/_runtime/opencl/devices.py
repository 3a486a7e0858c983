"""Finds OpenCL devices and reads their properties."""

import functools
import math
import platform
import threading
from typing import Any

from ruda.kernels._render import OpenCLPrinter
from ruda.kernels._render.barrier_guards import IntelCpuPrinter, Pocl7Printer
from ruda.kernels._runtime import scratch
from ruda.kernels._runtime.device import CORE_LAUNCH_WORK, Device, Kind, Limits
from ruda.kernels._runtime.opencl import advice, intel, pocl, pocl_target
from ruda.kernels._runtime.process import claim_driver

_INSTALL = (
    "install your GPU's OpenCL driver or, to run on the CPU, PoCL: "
    f'pip install ".[cpu]" in ruda\'s source folder, or the system package ({pocl.SYSTEM_PACKAGE})'
)
_UNLIMITED = 2**31 - 1
# Drivers that allow smaller sub-groups seldom choose them.
_USUAL_SUB_GROUP = 8
_AMD, _INTEL, _NVIDIA = 0x1002, 0x8086, 0x10DE


@functools.cache
def pyopencl() -> Any:
    claim_driver()
    import pyopencl

    # On this import pytools opens a cache, which fails every launch if it is damaged or read-only.
    folder = scratch.folder()
    with pocl.environment(**({"XDG_CACHE_HOME": folder} if folder else {})):
        import pyopencl.invoker
    return pyopencl


def program(context: Any, handle: Any, code: str | bytes, options: list[str]) -> Any:
    """Built from a source or a binary. It lets other threads run meanwhile, and an error has the log as a note.

    `Program.build` warns of the line that some drivers log when all is well, and only one thread can filter warnings.
    """
    cl = pyopencl()
    built = cl._cl._Program(context, *([code] if isinstance(code, str) else [[handle], [code]]))
    try:
        built._build(options=" ".join(options).encode(), devices=[handle])
    except cl.Error as error:
        error.add_note(built.get_build_info(handle, cl.program_build_info.LOG))
        raise
    return built


class _Invokers(dict[Any, Any]):
    """In place of pytools' cache of the Python that PyOpenCL generates for each kernel object."""

    store_if_not_present = dict.setdefault


_invokers, _invokers_lock = _Invokers(), threading.Lock()


def kernel(program: Any, entry: str) -> Any:
    """Made with a cache in memory. pytools' own raises if its folder is deleted or its disk is full."""
    cl = pyopencl()
    with _invokers_lock:
        before = cl._PYOPENCL_NO_CACHE, getattr(cl.invoker, "invoker_cache", None)
        try:
            cl.invoker.invoker_cache, cl._PYOPENCL_NO_CACHE = _invokers, False
            return cl.Kernel(program, entry)
        finally:
            cl._PYOPENCL_NO_CACHE, cl.invoker.invoker_cache = before


@functools.cache
def handles() -> list[Any]:
    """pyopencl's devices, in the order of their indices."""
    cl = pyopencl()
    found = []
    with pocl.start_up_environment():
        for driver in cl.get_platforms():
            try:
                found += driver.get_devices()
            except cl.Error:
                continue
    for handle in found:
        if is_pocl_cpu(handle) and pocl.is_pips(handle.platform.version) and handle.version.endswith("-generic"):
            pocl_target.name_cpu(handle.int_ptr, pocl_target.cpu_features())
    return found


def discover() -> list[Device]:
    try:
        cl = pyopencl()
    except ImportError as error:
        return [Device("opencl", reason=f"pyopencl does not import ({error}); pip install pyopencl")]
    try:
        found = [describe(handle, index) for index, handle in enumerate(handles())]
    except cl.Error:
        return [Device("opencl", reason=f"no OpenCL driver is installed; {_INSTALL}")]
    return found or [Device("opencl", reason=f"the installed OpenCL drivers offer no device; {_INSTALL}")]


def is_pocl_cpu(handle: Any) -> bool:
    return bool(handle.platform.name == pocl.PLATFORM and handle.type & pyopencl().device_type.CPU)


def is_fragile(handle: Any) -> bool:
    return is_pocl_cpu(handle) and pocl.is_fragile(handle.platform.version)


def dialect(handle: Any) -> type[OpenCLPrinter]:
    """The printer that avoids what this driver's compiler gets wrong."""
    if is_pocl_cpu(handle) and pocl.repeats_loads(handle.platform.version):
        return Pocl7Printer
    is_intel_cpu = handle.platform.name.startswith("Intel") and handle.type & pyopencl().device_type.CPU
    return IntelCpuPrinter if is_intel_cpu else OpenCLPrinter


def identity(handle: Any) -> str:
    return " | ".join((handle.platform.version, handle.name, handle.version, handle.driver_version))


def describe(handle: Any, index: int) -> Device:
    types = pyopencl().device_type
    kind: Kind = "gpu" if handle.type & types.GPU else "cpu" if handle.type & types.CPU else "other"
    reason = None
    if not handle.available or not handle.compiler_available:
        reason = "the driver reports the device or its compiler as unavailable; reinstall the driver"
    elif handle.version.split()[1] in ("1.0", "1.1"):
        reason = advice.for_old_driver(handle.platform.name, " ".join(handle.version.split()[:2]))
    elif not handle.endian_little:
        reason = "it is big-endian, which ruda does not support"
    # An integrated GPU gives way to a discrete one, and pip's PoCL to the system's.
    rank: int | None = 1 + int(is_fragile(handle) or (kind == "gpu" and shares_host_memory(handle)))
    if "llvmpipe" in handle.name.lower():
        rank = None  # It silently ends loops after 65,535 trips.
    vendor = "PoCL" if handle.platform.name == pocl.PLATFORM else handle.platform.name.strip()
    return Device("opencl", index, handle.name.strip(), kind, f"{vendor} {handle.driver_version}", reason, rank)


def shares_host_memory(handle: Any) -> bool:
    try:
        return bool(handle.host_unified_memory)
    except pyopencl().Error:
        return False


def native_vector_bytes(handle: Any) -> int:
    is_cpu = handle.type & pyopencl().device_type.CPU
    return min(max(4 * int(handle.native_vector_width_float), 16), 64) if is_cpu else 16


def _item_registers(handle: Any) -> int:
    """OpenCL has no query for it, but a driver's extensions tell whose design the GPU is."""
    extensions = handle.extensions.split()
    if "cl_nv_device_attribute_query" in extensions or handle.type == pyopencl().device_type.CPU:
        return 255
    if "cl_amd_device_attribute_query" in extensions:
        # These leave room for six waves of 32 items on a SIMD unit, or for two of 64.
        return 160 if handle.wavefront_width_amd == 32 else 128
    # Intel's and Apple's have 128. Intel's also keeps in them what is the same for all items.
    return 112


def sub_group_items(handle: Any) -> int:
    """The size of the device's smallest sub-groups, if their items can shuffle. PoCL's would do it with barriers."""
    cl, extensions = pyopencl(), handle.extensions.split()
    if is_pocl_cpu(handle):
        return 0
    if "cl_amd_device_attribute_query" in extensions and handle.type & cl.device_type.GPU:
        return int(handle.wavefront_width_amd)
    if "cl_intel_subgroups" not in extensions and "cl_khr_subgroup_shuffle" not in extensions:
        return 0
    try:
        return max(int(handle.max_work_group_size // handle.max_num_sub_groups), _USUAL_SUB_GROUP)
    except (cl.Error, ZeroDivisionError):
        return _USUAL_SUB_GROUP


def shuffle_standard(handle: Any) -> str:
    """The version of OpenCL C in which the device's shuffles are declared. Khronos's are not in 1.2."""
    extensions, major = handle.extensions.split(), handle.version.split()[1][0]
    is_khronos = "cl_khr_subgroup_shuffle" in extensions and "cl_intel_subgroups" not in extensions
    return "1.2" if not is_khronos or major == "1" else "2.0" if major == "2" else "3.0"


def _cache_bytes(handle: Any) -> int:
    """AMD's drivers leave out the Infinity Cache, of which cards with waves of 32 have about 2 MiB for each unit."""
    is_rdna = handle.vendor_id == _AMD and sub_group_items(handle) == 32 and not shares_host_memory(handle)
    return int(handle.max_compute_units * 2**21 if is_rdna else handle.global_mem_cache_size)


def sure_group_items(handle: Any) -> int:
    """These vendors' compilers spill registers to fit a kernel to its work-group. Others may lower its limit."""
    return 256 if handle.type & pyopencl().device_type.GPU and handle.vendor_id in (_AMD, _INTEL, _NVIDIA) else 1


def kernel_limits(kernel: Any, handle: Any) -> tuple[int, int]:
    """A built kernel's largest work-group, and the bytes of local memory that it takes."""
    names = pyopencl().kernel_work_group_info
    items, local_bytes = (kernel.get_work_group_info(x, handle) for x in (names.WORK_GROUP_SIZE, names.LOCAL_MEM_SIZE))
    # NVIDIA's driver says 256 of kernels that it runs in larger groups.
    return handle.max_work_group_size if handle.vendor_id == _NVIDIA and items == 256 else items, local_bytes


def _argument_bytes(handle: Any) -> int:
    """PoCL reports the least that OpenCL allows for a CPU, where it passes arguments in memory and has no limit."""
    return 2048 if is_pocl_cpu(handle) else int(min(handle.max_parameter_size, 4096))


def has_bfloat16_pairs(handle: Any, vector_bytes: int) -> bool:
    """AMD's AVX512_BF16, which SSE4a marks. On recent Xeons, widening and multiplying floats is twice as fast."""
    return is_pocl_cpu(handle) and vector_bytes == 64 and pocl_target.cpu_features() >= {"avx512_bf16", "sse4a"}


def limits(handle: Any, vector_bytes: int) -> Limits:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64", "i686")
    x, y, z = (*handle.max_work_item_sizes, 1, 1)[:3]
    cores = max(handle.max_compute_units // intel.units_per_core(handle), 1)
    is_cpu = handle.type & pyopencl().device_type.CPU
    return Limits(
        compute_units=cores,
        vector_bytes=vector_bytes,
        vector_registers=16 if is_x86 and vector_bytes < 64 else 32,
        group_items=handle.max_work_group_size,
        group_shape=(x, y, z),
        grid_shape=(_UNLIMITED, _UNLIMITED, _UNLIMITED),
        local_bytes=handle.local_mem_size,
        allocation_bytes=handle.max_mem_alloc_size,
        memory_bytes=handle.global_mem_size,
        float64="cl_khr_fp64" in handle.extensions.split(),
        atomics64="cl_khr_int64_base_atomics" in handle.extensions.split(),
        argument_bytes=_argument_bytes(handle),
        item_registers=_item_registers(handle),
        sub_group_items=sub_group_items(handle),
        launch_work=math.inf if is_cpu else cores * CORE_LAUNCH_WORK,
        cache_bytes=0 if is_cpu else _cache_bytes(handle),
        bfloat16_pairs=has_bfloat16_pairs(handle, vector_bytes),
    )
