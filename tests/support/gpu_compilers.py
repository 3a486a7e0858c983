"""AMD's and Intel's GPUs without a card: what their drivers report, and what their compilers make of a kernel."""

import functools
import inspect
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import ruda.kernels as rk
from ruda.kernels import Device
from ruda.kernels._runtime import cache
from ruda.kernels._runtime.opencl import devices, intel
from ruda.kernels._runtime.opencl.runtime import OpenCLRuntime
from tests.support.runtimes import Planner


class Gpu(NamedTuple):
    """The values of `clinfo` that ruda reads."""

    name: str
    compute_units: int
    group_items: int
    memory_gib: int
    allocation_gib: int
    extensions: str
    units_per_core: int = 1


_AMD = "cl_khr_fp64 cl_khr_fp16 cl_khr_subgroups cl_amd_device_attribute_query cl_amd_media_ops"
_INTEL = (
    "cl_khr_fp16 cl_khr_subgroups cl_intel_subgroups cl_intel_required_subgroup_size cl_khr_subgroup_shuffle "
    "cl_khr_subgroup_shuffle_relative cl_khr_subgroup_non_uniform_arithmetic cl_intel_device_attribute_query"
)
GPUS = {
    "gfx1030": Gpu("Radeon RX 6800", 30, 256, 16, 13, _AMD),
    "gfx1100": Gpu("Radeon RX 7900 XTX", 48, 256, 24, 20, _AMD),
    "tgllp": Gpu("Iris Xe", 96, 512, 12, 4, _INTEL, 16),
    "dg2": Gpu("Arc A770", 512, 1024, 15, 4, f"{_INTEL} cl_intel_subgroup_matrix_multiply_accumulate", 16),
}


class Code(NamedTuple):
    """What a compiler made. `spills` counts registers, and `waves` is how many one SIMD unit holds at once.

    Intel's compiler gives every thread a whole file of `registers`, for `lanes` items.
    """

    registers: int
    spills: int
    waves: int
    lanes: int
    assembly: str = ""


def _run(command, source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def _with_clang(target, source, options):
    libraries = f"--rocm-device-lib-path={os.environ['ROCM_DEVICE_LIB_PATH']}"
    command = ["clang-19", "-target", "amdgcn-amd-amdhsa", f"-mcpu={target}", "-O3", "-S", libraries, *options]
    assembly = _run([*command, "kernel.cl", "-o", "-"], source)

    def field(name):
        return int(re.search(rf"{name}: +(\d+)", assembly)[1])

    spills = field(".vgpr_spill_count") or field(".private_segment_fixed_size") // 4
    return Code(field(".vgpr_count"), spills, field("; Occupancy"), field(".wavefront_size"), assembly)


def _with_ocloc(target, source, options):
    # It tells of spills in a warning.
    shown = " ".join(option for option in options if option != "-w")
    log = _run(["ocloc", "compile", "-file", "kernel.cl", "-device", target, "-options", shown], source)
    assert "Build succeeded" in log, log
    spilled, is_large = re.search(r"spilled around (\d+)", log), intel.LARGE_REGISTER_FILE in options
    threads = 7 if target == "tgllp" else 4 if is_large else 8
    return Code(256 if is_large else 128, max(int(spilled[1]), 1) if spilled else 0, threads, 0, log)


@functools.cache
def _tools():
    versions = [_run(command, "") for command in (["clang-19", "--version"], ["ocloc", "query", "OCL_DRIVER_VERSION"])]
    return versions, inspect.getsource(sys.modules[__name__]).partition("class Code")[2].partition("def _tools")[0]


def compile_source(target, source, options):
    """The workers of a run share their results through the disk."""
    key = cache.key(_tools(), target, source, options)
    if stored := cache.load(key, "gpu-compilers"):
        return Code(*pickle.loads(stored))
    code = (_with_clang if target.startswith("gfx") else _with_ocloc)(target, source, options)
    cache.store(key, pickle.dumps(tuple(code)), "gpu-compilers")
    return code


@functools.cache
def runtime_on(target):
    """The real OpenCL runtime, on a queue that can only describe its device."""
    gpu, cl = GPUS[target], devices.pyopencl()
    handle = SimpleNamespace(
        name=gpu.name,
        type=cl.device_type.GPU,
        vendor_id=0x1002 if target.startswith("gfx") else 0x8086,
        version="OpenCL 2.0",
        driver_version="0",
        platform=SimpleNamespace(name=target, version="OpenCL 2.1"),
        extensions=gpu.extensions,
        max_compute_units=gpu.compute_units,
        max_work_group_size=gpu.group_items,
        max_work_item_sizes=[1024 if target.startswith("gfx") else gpu.group_items] * 3,
        wavefront_width_amd=32,
        max_num_sub_groups=gpu.group_items // 8,
        local_mem_size=2**16,
        max_parameter_size=1024,
        global_mem_cache_size={"tgllp": 2**22, "dg2": 2**24}.get(target, 2**15),
        host_unified_memory=target == "tgllp",
        global_mem_size=gpu.memory_gib << 30,
        max_mem_alloc_size=gpu.allocation_gib << 30,
        single_fp_config=cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT,
    )
    queue = SimpleNamespace(context=None, device=handle, int_ptr=None)
    with (
        mock.patch.object(intel, "_query", return_value=gpu.units_per_core),
        mock.patch("ruda.kernels._runtime.process.at_exit"),
        mock.patch.dict(OpenCLRuntime._by_queue),
    ):
        return OpenCLRuntime(queue, Device("opencl", 0, gpu.name, "gpu"), 16)


def planned(target, workload):
    """The kernels that `workload()` launches on this GPU."""
    with rk.use(Planner("gpu", 0, runtime_on(target).limits)) as planner:
        workload()
    assert planner.functions
    return planner.functions


def built(target, function):
    """The `Code` of a kernel, from the source and the options that the runtime gives the driver."""
    runtime = runtime_on(target)
    with (
        mock.patch.object(devices, "program", lambda _, __, source, options: compile_source(target, source, options)),
        mock.patch.object(intel, "spills", lambda code, _: code.spills > 0),
    ):
        return runtime._built(function, runtime._printer(function).render())


def local_bytes(target, function):
    return sum(runtime_on(target)._printer(function).local_sizes())
