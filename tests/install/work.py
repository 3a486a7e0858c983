"""Real work for an installed ruda: `python work.py PART... [--check] [--compile] [--nvrtc] [--scipy]`.

No other part may be importable, and every module of these must be.
"""

import importlib.metadata
import importlib.util
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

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
    # The other kernels may come from the suite's cache. This installation must compile one itself.
    with mock.patch.dict(os.environ, RUDA_CACHE_DIR="cache"):
        double.launch(x, grid=HOST.size, group=1)
        assert (x.numpy() == 2 * HOST).all()
    assert x.runtime.stats().compiles == 1
    command = Path(sys.executable).with_name("ruda")
    assert subprocess.check_output([command, "--version"], text=True) == f"ruda {rk.__version__}\n"
    assert "default" in subprocess.check_output([command, "devices"], text=True)
    if "--check" in sys.argv:
        # It must find the cases of the other parts that are installed.
        families = ["tensors", *["random"] * ("prim" in sys.argv), *["bags"] * ("dnn" in sys.argv)]
        assert "PASSED" in subprocess.check_output([command, "check", *families], text=True)
        assert f"ruda {rk.__version__}" in Path("ruda-check.md").read_text("utf-8")
    if "--nvrtc" in sys.argv:
        from ruda.kernels._runtime.cuda import nvrtc

        source = double.source(x, group=1, target="cuda")
        assert nvrtc.compile_source(source, "double", "sm_80").cubin.startswith(b"\x7fELF")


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


def array():
    import ruda.array as xp
    from ruda.kernels import jit

    def work(xp, x):
        centred = x - x.mean(axis=0)
        return xp.fft.rfft(xp.where(centred > 0, centred, 0.5) @ x.T)

    host = HOST[0].astype(np.float64)
    x, expected = xp.asarray(host), work(np, host)
    for result in (work(xp, x), jit(lambda x: work(xp, x))(x), work(np, x)):
        assert isinstance(result, xp.Array)
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-12, strict=True)
    gram = host @ host.T
    np.testing.assert_allclose(xp.linalg.solve(xp.asarray(gram), x).numpy(), np.linalg.solve(gram, host), atol=1e-12)
    if "--scipy" in sys.argv:
        import scipy.special

        result = scipy.special.softmax(x, axis=1)
        assert isinstance(result, xp.Array)
        np.testing.assert_allclose(result.numpy(), scipy.special.softmax(host, axis=1), atol=1e-12)


def torch():
    import torch

    import ruda.torch  # noqa: F401

    x = torch.from_numpy(HOST).to("ruda").requires_grad_()
    (x * x).sum().backward()
    np.testing.assert_allclose(x.grad.cpu().numpy(), 2 * HOST)
    if "--compile" in sys.argv:
        model = torch.nn.Sequential(torch.nn.Linear(9, 5), torch.nn.GELU(), torch.nn.Linear(5, 2))
        with torch.no_grad():
            expected = model(torch.from_numpy(HOST))
            result = torch.compile(model.to("ruda"), fullgraph=True)(x.detach())
        torch.testing.assert_close(result.cpu(), expected)


PARTS = {part.__name__: part for part in (core, kernels, prim, dnn, fft, array, torch)}
# Only a program that has imported the other library loads one of these.
PLUG_INS = {"ruda.array._einops"}
SUBPACKAGES = {"kernels": ["kernels.dsl", "kernels.tune"], "dnn": ["dnn.convolution"]}

if __name__ == "__main__":
    os.environ.update(SCIPY_ARRAY_API="1", RUDA_TORCH_FALLBACK="0")
    has_torch = importlib.util.find_spec("torch") is not None
    assert has_torch or "--compile" not in sys.argv
    providers = importlib.metadata.distributions()
    (version,) = {each.version for each in providers if each.name.partition("-")[0] == "ruda"}
    for name, work in PARTS.items():
        assert (importlib.util.find_spec(f"ruda.{name}") is not None) == (name in sys.argv), name
        if name in sys.argv and (name != "torch" or has_torch):
            for each in (name, *SUBPACKAGES.get(name, ())):
                check_import(each)
            work()
            assert sys.modules[f"ruda.{name}"].__version__ == version
            for module in pkgutil.walk_packages(sys.modules[f"ruda.{name}"].__path__, f"ruda.{name}."):
                if module.name not in PLUG_INS:
                    importlib.import_module(module.name)
    print(*importlib.util.find_spec("ruda.core").submodule_search_locations)
