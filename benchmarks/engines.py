"""ONNX Runtime and OpenVINO on the CPU, each at its best for one call at a time, and with its telemetry off.

Exported models stay in `build/exports`, or in the folder that `BENCHMARK_EXPORTS` names.
"""

import functools
import importlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from benchmarks import models
from benchmarks.method import left_out

Call = Callable[[], Any]


class _HiddenState(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> Any:
        return models.hidden_state(self.module, x)


def _exported(name: str, module: nn.Module, x: torch.Tensor) -> Path:
    """The module as an ONNX file, for this shape alone, which lets the engines fold the most."""
    path = models.export_path(re.sub(r"\W+", "-", name, flags=re.ASCII) + ".onnx")
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(_HiddenState(module).eval(), (x,), partial, input_names=["x"], dynamo=False)
        partial.replace(path)
    return path


def _onnx_runtime(path: Path, x: NDArray[Any]) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def _openvino(path: Path, x: NDArray[Any]) -> Call:
    # Importing OpenVINO sends an event, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    # Unasked, it narrows to bfloat16 on a CPU that has it.
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = importlib.import_module("openvino").Core().compile_model(path, "CPU", hints).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


_ENGINES = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}


@functools.cache
def _installed() -> list[str]:
    found = []
    for engine, (package, _) in _ENGINES.items():
        if missing := [each for each in ("onnx", package) if importlib.util.find_spec(each) is None]:
            left_out(engine, f"it needs `pip install {' '.join(missing)}`")
        else:
            found.append(engine)
    return found


def load(name: str, module: nn.Module, x: torch.Tensor) -> dict[str, Call]:
    """For each engine that is installed, a call that gives the module's last hidden state for `x`."""
    return {engine: _ENGINES[engine][1](_exported(name, module, x), x.numpy()) for engine in _installed()}
