"""Runs a command with the real PyCUDA on the simulated driver: `python tests/cuda_sim/run.py COMMAND...`.

Builds the driver and PyCUDA first, into the folder CUDA_SIM_BUILD (default: .tox/cuda-sim-build). They are
kept until their sources change. That needs g++ and CUDA's headers, but no NVIDIA driver. It also fetches
CuTe's headers, against which a test checks the simulator.

Give each checkout its own folder. CUDA_ROOT says where CUDA's headers are.

The driver has two devices of compute capability 9.0. Each thread of a block is a fiber, blocks alternate between rising
and falling order, and every load and store is checked. Queued work runs only when something waits for it, and a graph's
nodes run in the latest-first order that their dependencies allow. Each instruction of inline PTX is replaced by a C++
twin, written from the PTX manual, whose results arrive only when they are waited for. Proxy fences have no effect.
"""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYCUDA, CUTLASS = "2026.1", "4.2.0.0"
SITECUSTOMIZE = f"import runpy\nrunpy.run_path({str(HERE / 'compiler.py')!r})['install']()\n"


def cuda_root():
    nvcc = shutil.which("nvcc")
    folders = [os.environ.get("CUDA_ROOT"), os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1]]
    return next((Path(p) for p in (*folders, "/usr/local/cuda") if p and Path(p, "include/cuda.h").exists()), None)


def missing():
    """What this machine lacks, or None."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "g++ on Linux"
    root = cuda_root()
    version = root and re.search(r"#define CUDA_VERSION (\d+)", (root / "include/cuda.h").read_text())
    return None if version and int(version[1]) // 1000 == 13 else "the headers of CUDA 13 (set CUDA_ROOT)"


def link_driver(home, sources):
    """A `libcuda.so` in which every entry point that `sources` lack is there too, and answers "not supported"."""
    include = f"-I{cuda_root() / 'include'}"
    headers = ["cuda.h", *(["cudaProfiler.h"] * (cuda_root() / "include/cudaProfiler.h").exists())]
    declared = subprocess.check_output(["g++", "-E", "-xc++", include, *(f"-include{h}" for h in headers), os.devnull])
    names = sorted(set(re.findall(r"CUresult\s+(cu\w+)\s*\(", declared.decode())))
    home.mkdir(parents=True, exist_ok=True)
    stubs = home / "stubs.cpp"
    stubs.write_text("".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 801; }}\n' for name in names))
    flags = [
        "-std=c++17",
        "-O2",
        "-Wall",
        "-Wno-deprecated-declarations",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic-functions",
    ]
    output = ["-Wl,-soname,libcuda.so.1", "-o", home / "libcuda.so"]
    subprocess.check_call(["g++", *flags, include, *sources, stubs, *output])


def build_driver(home):
    link_driver(home, sorted(HERE.glob("*.cpp")))
    (home / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (home / "libcuda.so.1").symlink_to("libcuda.so")


def build_pycuda(python, command, driver_home, optimisation):
    """Runs pip's `command`, such as "install" and its options, on PyCUDA's source."""
    pip = [python, "-m", "pip", "--quiet"]
    alone = ["--no-deps", "--no-build-isolation"]
    with tempfile.TemporaryDirectory() as work:
        subprocess.check_call([*pip, "download", *alone, "--no-binary=pycuda", f"pycuda=={PYCUDA}", "-d", work])
        with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
            archive.extractall(work, filter="data")
        source = Path(work, f"pycuda-{PYCUDA}")
        settings = {
            "CUDA_ROOT": str(cuda_root()),
            "CUDADRV_LIB_DIR": [str(driver_home)],
            "CUDA_ENABLE_CURAND": False,
            "CXXFLAGS": [optimisation, "-g0"],
            "LDFLAGS": ["-s"],
        }
        (source / "siteconf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
        subprocess.check_call([*pip, *command, *alone, source])


@contextlib.contextmanager
def locked(folder):
    """Waits for a build that another process has begun."""
    import fcntl  # Windows has none, and asks only what is missing.

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def main(command):
    if lack := missing():
        sys.exit(f"the simulated CUDA driver needs {lack}")
    build = Path(os.environ.get("CUDA_SIM_BUILD") or HERE.parents[1] / ".tox/cuda-sim-build").resolve()
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")) if not path.name.startswith("test_"))
    home = build / f"driver-{hashlib.sha256(sources + bytes(HERE)).hexdigest()[:12]}"
    pycuda = build / f"pycuda-{PYCUDA}-{sys.implementation.cache_tag}"
    cutlass = build / f"cutlass-{CUTLASS}"
    with locked(build):
        if not (home / "libcuda.so.1").exists():
            for stale in build.glob("driver-*"):
                shutil.rmtree(stale)
            build_driver(home)
        if not (pycuda / "pycuda").exists():
            print("Building PyCUDA, which takes a minute or two...", flush=True)
            # Without optimisation it builds in a third of the time, and nothing here is timed.
            build_pycuda(sys.executable, ["install", "--target", pycuda], home, "-O0")
        if not (cutlass / "cutlass_library").exists():
            install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", cutlass]
            subprocess.check_call([sys.executable, "-m", "pip", *install, f"nvidia-cutlass=={CUTLASS}"])
    headers = cutlass / "cutlass_library/source/include", cuda_root() / "include", cuda_root() / "include/cccl"
    os.environ["CUTE_INCLUDES"] = os.pathsep.join(map(str, headers))
    for name, folders in {"LD_LIBRARY_PATH": [home], "PYTHONPATH": [home, pycuda]}.items():
        os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
    os.environ.update(CUDA_SIM_HOME=str(home), RUDA_CACHE_DIR=str(home / "cache"), RUDA_RUNTIME="cuda")
    # Each test with a cache of its own would check this driver again.
    os.environ.setdefault("RUDA_CHECK", "0")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
