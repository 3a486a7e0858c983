"""ResNet-50's first compiled call in a new process, beside Inductor's on the CPU with empty caches.

Run as a module with a device's name, it makes that call and prints its seconds.
"""

import copy
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.method import Row, Setting, check, row_of


def _first_call(device: str) -> float:
    """The seconds from `torch.compile` to the result on the host. The model is on the device before that."""
    if device == "ruda":
        importlib.import_module("ruda.torch")
    module, x = models.build(models.RESNET50), models.example(models.RESNET50.inputs[0])
    moved, moved_x = copy.deepcopy(module).to(device), x.to(device)
    with torch.inference_mode():
        moved_x.cpu()  # Waits for the copies.
        began = time.perf_counter()
        result = models.hidden_state(torch.compile(moved), moved_x).cpu()
        elapsed = time.perf_counter() - began
        check(f"The first call on {device}", result, models.hidden_state(module, x))
    return elapsed


def in_new_process(device: str, caches: str) -> float:
    """The seconds of the first call, with every cache in the folder `caches`."""
    # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
    folders = {name: Path(caches, name) for name in ("RUDA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")}
    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    inherited = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.start", device],
        env={**inherited, **{name: str(folder) for name, folder in folders.items()}},
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if run.returncode:
        raise SystemExit(f"The first call on {device} failed, with status {run.returncode}")
    return float(run.stdout.split()[-1])


def _round() -> tuple[float, float, float]:
    """Our first call with empty caches and with those that it left, and Inductor's."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        return in_new_process("ruda", ours), in_new_process("ruda", ours), in_new_process("cpu", theirs)


def rows(setting: Setting) -> Iterator[Row]:
    names = [f"{models.RESNET50.name}'s first call, {state} caches" for state in ("empty", "warm")]
    if any(setting.pattern in name for name in names):
        *ours, inductor = zip(*(_round() for _ in range(setting.rounds)), strict=True)
        for name, times in zip(names, ours, strict=True):
            if setting.pattern in name:
                yield row_of("start", name, times, {"Inductor, empty caches": inductor})


if __name__ == "__main__":
    print(_first_call(sys.argv[1]))
