"""Build a folder from which tools/gpu_report.py runs on an offline machine with a GPU.

That machine needs x86-64 Linux, with a C library no older than this one's, and a Python that has PyTorch, NumPy,
cuda-bindings and NVRTC. The folder gets this checkout, and wheels of all else. PyCUDA has none, so it is built, which
needs g++, CUDA 13's headers and a few minutes.
"""

import argparse
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_MOST_BYTES = 50 * 2**20
_FOR_TESTS = ["pytest", "pytest-xdist", "hypothesis"]


def _pycuda_wheel(python: str, cache: Path) -> Path:
    """It is linked with a driver that has only the names of its functions, as the simulated driver's PyCUDA is."""
    simulator = runpy.run_path(str(ROOT / "tests/cuda_sim/run.py"))
    tag = subprocess.check_output([python, "-c", "import sys; print('cp%d%d' % sys.version_info[:2])"], text=True)
    pattern = f"pycuda-{simulator['PYCUDA']}-{tag.strip()}-*.whl"
    if not any(cache.glob(pattern)):
        if lack := simulator["missing"]():
            sys.exit(f"building PyCUDA needs {lack}")
        print("Building PyCUDA, which takes a few minutes...", flush=True)
        with tempfile.TemporaryDirectory() as work:
            builder, driver = Path(work, "venv/bin/python"), Path(work, "driver")
            subprocess.check_call([python, "-m", "venv", builder.parents[1]])
            subprocess.check_call([builder, "-m", "pip", "--quiet", "install", "setuptools", "wheel", "numpy"])
            simulator["link_driver"](driver, [])
            simulator["build_pycuda"](builder, ["wheel", "--wheel-dir", cache], driver, "-O2")
    return next(cache.glob(pattern))


def _copy_checkout(folder: Path) -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in map(os.fsdecode, filter(None, listing.split(b"\0"))):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)


def _download_wheels(python: str, pycuda: Path, folder: Path) -> None:
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    download = ["download", "--quiet", "--only-binary=:all:", "--dest", str(folder)]
    subprocess.check_call([python, "-m", "pip", *download, str(pycuda), *needs, *_FOR_TESTS])
    for wheel in folder.glob("numpy-*"):
        wheel.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the bundle")
    parser.add_argument("--python", default="python3.12", help="of that machine's version (default: python3.12)")
    parser.add_argument(
        "--cache", type=Path, default=ROOT / "build/wheels", help="keeps PyCUDA (default: build/wheels)"
    )
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already, and may hold reports; name a new folder")
    if not shutil.which(args.python):
        parser.error(f"there is no {args.python}; give the path of one with --python")
    try:
        with tempfile.TemporaryDirectory() as work:
            bundle = Path(work, "bundle")
            _copy_checkout(bundle)
            _download_wheels(args.python, _pycuda_wheel(args.python, args.cache.resolve()), bundle / "wheels")
            size = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file())
            if size > _MOST_BYTES:
                sys.exit(f"the bundle would have {size / 2**20:.0f} MiB; remove large files that git does not ignore")
            shutil.move(bundle, args.folder)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot build the bundle: {error}")
    print(f"{args.folder} has {size / 2**20:.1f} MiB. Copy it to that machine, and run its tools/gpu_report.py.")


if __name__ == "__main__":
    main()
