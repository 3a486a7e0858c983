"""Run every tox environment that this machine has the tools for, and say which it left out.

In CI, a missing tool is an error, except for the GPU itself.
"""

import configparser
import contextlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NEWEST = "torch-newest"


def _has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and b"GPU " in subprocess.run([tool, "-L"], capture_output=True, check=False).stdout


def _has_gpu_compilers() -> bool:
    libraries = Path(os.environ.get("ROCM_DEVICE_LIB_PATH", ROOT / ".venv-rocm/lib/amdgcn/bitcode"))
    return libraries.is_dir() and all(map(shutil.which, ("clang-19", "ocloc")))


def _missing_driver(folder: str, package: str) -> str | None:
    return None if (ROOT / folder / "etc/OpenCL").is_dir() else f"conda-forge's {package} in {folder} (see .ci/run)"


def lacking() -> dict[str, str]:
    """What each environment that cannot run here needs."""
    needs = {
        "oclgrind": None if shutil.which("oclgrind") else "Oclgrind (the Debian package oclgrind)",
        "cuda-compile": "NVRTC, which NVIDIA does not build for macOS" if sys.platform == "darwin" else None,
        "gpu-compilers": None if _has_gpu_compilers() else "clang-19, ocloc and ROCm's device libraries (see .ci/run)",
        "intel-cpu": _missing_driver(".venv-intel", "intel-opencl-rt"),
        "no-float64": _missing_driver(".venv-intel", "intel-opencl-rt"),
        "pocl-7": _missing_driver(".venv-pocl7", "pocl-cpu"),
        "cuda-sim": runpy.run_path(str(ROOT / "tests/cuda_sim/run.py"))["missing"](),
        "install": None if shutil.which("git") else "git",
        "cuda": None if _has_gpu() else "an NVIDIA GPU",
    }
    return {name: need for name, need in needs.items() if need}


def _run(environments: list[str]) -> int:
    tox = [sys.executable, "-m", "tox", "run", "-e"]
    quietly: dict[str, Any] = {"cwd": ROOT, "stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    with contextlib.ExitStack() as background:
        if "cuda-sim" in environments:
            if status := subprocess.call([*tox, "cuda-sim", "--notest"], cwd=ROOT):
                return status
            # PyCUDA builds on one core, so it does that beside the others. If it fails, cuda-sim says why.
            command = [str(ROOT / ".tox/shared/bin/python"), "tests/cuda_sim/run.py", "true"]
            variables = {**os.environ, "CUDA_SIM_BUILD": str(ROOT / ".tox/cuda-sim-build")}
            background.enter_context(subprocess.Popen(command, env=variables, **quietly))
        # So does the installation of a second PyTorch, whose tests then find their kernels compiled.
        background.enter_context(subprocess.Popen([*tox, NEWEST, "--notest"], **quietly))
        status = subprocess.call([*tox, ",".join(name for name in environments if name != NEWEST)], cwd=ROOT)
    return subprocess.call([*tox, NEWEST], cwd=ROOT) or status


def main() -> int:
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(ROOT / "tox.ini")
    left_out = lacking()
    notes = "".join(f"Left out {name}: it needs {need}.\n" for name, need in left_out.items())
    print(notes, end="", flush=True)
    if os.environ.get("CI") and left_out.keys() - {"cuda"}:
        print("In CI, only cuda may be left out.", file=sys.stderr)
        return 1
    chosen = [name for name in settings["tox"]["env_list"].split() if name not in left_out]
    if "cuda-compile" in chosen:
        # It runs every test of this one, in the same way.
        chosen.remove("opencl-gpu-schedule")
    status = _run(chosen)
    print(notes, end="")
    return status


if __name__ == "__main__":
    sys.exit(main())
