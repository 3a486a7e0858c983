"""`tools/gpu_bundle.py` builds a folder that needs no network and no installation."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from tests.cuda_sim.run import PYCUDA
from tests.support.processes import ROOT, python


@pytest.mark.install
def test_a_bundle_has_all_that_a_machine_with_only_numpy_lacks(tmp_path):
    """PyCUDA takes minutes to build, so the cache has an empty wheel in its place."""
    cache, bundle, bare = tmp_path / "cache", tmp_path / "bundle", tmp_path / "bare"
    tag, record = f"cp3{sys.version_info.minor}", tmp_path / "pycuda" / f"pycuda-{PYCUDA}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: pycuda\nVersion: {PYCUDA}\nRequires-Dist: mako\n")
    (record / "WHEEL").write_text("Wheel-Version: 1.0\n")
    archive = shutil.make_archive(cache / "pycuda", "zip", record.parent)
    shutil.move(archive, cache / f"pycuda-{PYCUDA}-{tag}-none-any.whl")
    command = ROOT / "tools/gpu_bundle.py", bundle, "--python", sys.executable, "--cache", cache
    run = python(*command)
    assert run.returncode == 0, run.stderr
    assert "exists already" in python(*command).stderr
    wheels = {wheel.name.partition("-")[0].lower() for wheel in bundle.glob("wheels/*.whl")}
    assert {"pycuda", "mako", "pyopencl", "pytest_xdist", "hypothesis"} <= wheels
    assert "numpy" not in wheels

    venv.create(bare, symlinks=True)
    (site,) = bare.glob("lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (site / folder.name).symlink_to(folder)
    variables = {**os.environ, "PYTHONPATH": "", "RUDA_RUNTIME": "opencl:99"}
    subprocess.run([bare / "bin/python", bundle / "tools/gpu_report.py"], cwd=tmp_path, env=variables, check=False)
    text = (tmp_path / "gpu-report-first.md").read_text(encoding="utf-8")
    assert f"pycuda {PYCUDA}" in text
    assert "names no usable device" in text
    assert "No module" not in text
