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

ROOT = Path(__file__).resolve().parent.parent
# These do not use the shared installation. The first two have that of the newest PyTorch.
APART = "torch-newest", "install", "cuda"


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


def _tox(environments: list[str], *options: str) -> list[str]:
    return [sys.executable, "-m", "tox", "run", "-e", ",".join(environments), *options]


def _run(environments: list[str]) -> int:
    """The shared installation is made once. tox ends its output with the time of each environment."""
    shared, apart = ([name for name in environments if (name in APART) == wanted] for wanted in (False, True))
    if status := subprocess.call(_tox(shared[:1], "--notest"), cwd=ROOT):
        return status
    # These use one core each, so they take the time that the tests leave. What fails here fails again, aloud.
    chores = [_tox(apart[:1], "--notest")]
    if "cuda-sim" in environments:
        build = f"CUDA_SIM_BUILD={ROOT / '.tox/cuda-sim-build'}"
        chores.append(["env", build, str(ROOT / ".tox/shared/bin/python"), "tests/cuda_sim/run.py", "true"])
    with contextlib.ExitStack() as background:
        for chore in chores:
            quietly = subprocess.Popen(["nice", *chore], cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
            background.enter_context(quietly)
        status = subprocess.call(_tox(shared, "--skip-pkg-install"), cwd=ROOT)
    return subprocess.call(_tox(apart), cwd=ROOT) or status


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
