"""Real work for an installed ruda: `python work.py PART... [--check]`. No other part may be importable."""

import importlib.util
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

HOST = np.random.default_rng(0).standard_normal((1, 4, 9), np.float32)

IMPORT = """
import sys, time
{before}
began = time.process_time()
import ruda.{name}
print(time.process_time() - began, *sorted({{"pyopencl", "pycuda"}} & sys.modules.keys()))
"""


def check_import(name):
    """The best try counts: the first writes bytecode, as pip would have, and other tests share the cores.

    PyTorch's own import is not ours to shorten.
    """
    code = IMPORT.format(name=name, before="import torch" * (name == "torch"))
    for _ in range(10):
        seconds, *drivers = subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split()
        assert not drivers, f"import ruda.{name} loads {drivers}"
        if float(seconds) < 0.5:
            return
        time.sleep(1)
    raise AssertionError(f"import ruda.{name} takes {seconds} s")


def core():
    from ruda import core

    assert core.conv_output_size(3, 2, 1, 1, 8) == 4
    assert core.result_type(core.float16, core.bfloat16) == core.float32


def kernels():
    import ruda.kernels as rk
    from ruda.kernels.dsl import global_id, kernel

    @kernel
    def double(x):
        x[global_id()] *= 2

    x = rk.asarray(HOST)
    double.launch(x, grid=HOST.size, group=1)
    assert (x.numpy() == 2 * HOST).all()
    command = Path(sys.executable).with_name("ruda")
    assert "default" in subprocess.check_output([command, "devices"], text=True)
    if "--check" in sys.argv:
        # It must find the cases of the other parts that are installed.
        families = ["tensors", *["random"] * ("prim" in sys.argv), *["bags"] * ("dnn" in sys.argv)]
        assert "PASSED" in subprocess.check_output([command, "check", *families], text=True)


def prim():
    from ruda import prim

    np.testing.assert_allclose(prim.cumsum(HOST, 2).numpy(), HOST.cumsum(2), atol=1e-5)


def dnn():
    from ruda import dnn

    expected = np.einsum("ncxk,ock->nox", np.lib.stride_tricks.sliding_window_view(HOST, 3, 2), HOST[..., :3])
    np.testing.assert_allclose(dnn.conv1d(HOST, HOST[..., :3]).numpy(), expected, atol=1e-5)


def fft():
    from ruda import fft

    np.testing.assert_allclose(fft.rfft(HOST).numpy(), np.fft.rfft(HOST), atol=1e-5)


def torch():
    import torch

    import ruda.torch  # noqa: F401

    x = torch.from_numpy(HOST).to("ruda").requires_grad_()
    (x * x).sum().backward()
    np.testing.assert_allclose(x.grad.cpu().numpy(), 2 * HOST)


PARTS = {part.__name__: part for part in (core, kernels, prim, dnn, fft, torch)}
SUBPACKAGES = {"kernels": ["kernels.dsl", "kernels.tune"], "dnn": ["dnn.convolution"]}

if __name__ == "__main__":
    has_torch = importlib.util.find_spec("torch") is not None
    for name, work in PARTS.items():
        assert (importlib.util.find_spec(f"ruda.{name}") is not None) == (name in sys.argv), name
        if name in sys.argv and (name != "torch" or has_torch):
            for each in (name, *SUBPACKAGES.get(name, ())):
                check_import(each)
            work()
            for module in pkgutil.walk_packages(sys.modules[f"ruda.{name}"].__path__, f"ruda.{name}."):
                importlib.import_module(module.name)
    print(*importlib.util.find_spec("ruda.core").submodule_search_locations)
