"""Builds generated CUDA C++ for the simulated driver, in place of NVRTC."""

import ctypes
import hashlib
import json
import os
import platform
import re
import subprocess
import threading
from pathlib import Path

from ruda.core import KernelError
from ruda.kernels._runtime.cuda import nvrtc

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++17",
    "-w",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    # NVIDIA's compiler fuses a product with the sum that it enters. These are the least options with which g++ does.
    "-O1",
    "-fexpensive-optimizations",
    "-ffp-contract=fast",
    "--param=avoid-fma-max-bits=0",
    *["-mfma"] * (platform.machine() == "x86_64"),
    # These passes would only lengthen the build.
    "-fno-tree-pta",
    "-fno-tree-dse",
    "-fno-dse",
    "-fno-tree-dominator-opts",
    "-fno-tree-fre",
    "-fno-tree-loop-optimize",
    "-fno-move-loop-invariants",
    # Every load and store calls the driver first, which checks it.
    "-fsanitize=kernel-address,alignment",
    "-fno-sanitize-recover=alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]


def _operands(text):
    return re.findall(r'"[=+]?\w"\(([^()]*)\)', text)


def _conversion(match):
    return f"ptx::{match[1].replace('.', '_')}({', '.join(_operands(match[2]))});"


def _instruction(match):
    """The statements around an instruction only turn its predicate into an int, or back."""
    statements = (statement.strip("{} ").partition(" ")[0] for statement in match[1].split(";"))
    (name,) = (name for name in statements if name and not name.startswith((".reg", "setp", "selp")))
    return f"sim::instruction({', '.join([json.dumps(name), *_operands(match[2])])});"


def for_the_host(source):
    threads, name = re.search(r"__launch_bounds__\((\d+)[^)]*\) (\w+)\(", source).groups()
    source = re.sub(r'asm\("([\w.]+) [^"]*"(.*?\))\);', _conversion, source)
    source = re.sub(r'asm volatile\("([^"]*)"(.*)\);', _instruction, source)
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"unsigned char *const \1 = sim_dynamic_shared;", source)
    return f'#include "device.h"\n{source}\nSIM_EXPORT({name}, {threads})\n'


def _build(target, command, name, text=""):
    """Another thread or process sees all of `target` or nothing."""
    partial = target.with_name(f"{target.name}.{threading.get_native_id()}")
    run = subprocess.run([*command, "-o", partial], input=text, capture_output=True, text=True, check=False)
    if run.returncode:
        raise KernelError(f"{name}: g++ cannot compile it:\n{run.stderr}")
    partial.replace(target)


def compile_source(source, name, architecture):
    """Has the signature of ruda's NVRTC call. The "cubin" names a shared library."""
    text, home = for_the_host(source), Path(os.environ["CUDA_SIM_HOME"])
    header = home / "device.h.gch"
    library = home / "kernels" / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.so"
    if not header.exists():
        # Parsing the header takes longer than compiling most kernels.
        _build(header, ["g++", *FLAGS, "-xc++-header", HERE / "device.h"], name)
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        code = library.with_suffix(f".{threading.get_native_id()}.o")
        _build(code, ["g++", *FLAGS, f"-I{home}", f"-I{HERE}", "-c", "-xc++", "-"], name, text)
        # Linking with g++ would read all of libstdc++'s symbols, for nothing.
        _build(library, ["gcc", "-shared", code, home / "libcuda.so.1", "-lm"], name)
        code.unlink()
    return nvrtc.Output(f"simulated cubin:{library}\0".encode(), "", "")


def last_parameter_offset(cubin):
    """The third word of the kernel's description."""
    library = ctypes.CDLL(cubin.rstrip(b"\0").decode().partition(":")[2])
    return (ctypes.c_size_t * 3).in_dll(library, "sim_kernel")[2]


def install():
    nvrtc.last_parameter_offset = last_parameter_offset
    nvrtc.compile_source = compile_source
