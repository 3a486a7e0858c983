"""The twins of the tensor-core instructions agree with NVIDIA's CuTe, and find a missing wait."""

import os
import subprocess
from pathlib import Path

import pytest

import ruda.kernels as rk
from ruda import dnn
from ruda.core import float16
from ruda.dnn import ConvAlgorithm, Strategy, TileKind
from ruda.kernels.dsl import constant
from ruda.kernels.plan import plans
from ruda.kernels.skeletons.gemm.tensor import kernel, tiles
from ruda.kernels.skeletons.gemm.tensor.k_tile import KTile
from tests.support.simulator import fault_of

pytestmark = pytest.mark.simulator
HERE = Path(__file__).parent


def test_fragments_and_swizzles_are_cutes(tmp_path):
    """A twin and a kernel could share one misreading of the manual."""
    includes = [f"-I{folder}" for folder in (HERE, *os.environ["CUTE_INCLUDES"].split(os.pathsep))]
    subprocess.run(["g++", "-std=c++17", "-w", *includes, HERE / "cute/layouts.cpp", "-o", tmp_path / "a"], check=True)
    lines = [line.split(":") for line in subprocess.check_output([tmp_path / "a"], text=True).splitlines()]
    assert len(lines) == 13
    for name, text in lines:
        numbers = list(map(int, text.split()))
        if name.startswith("along"):
            k_tile = KTile(128, 2, along_lines=name == "along the lines", swizzled=True)
            assert numbers == [k_tile.at(line, k) for line in range(128) for k in range(64)]
        else:
            same, different = numbers
            assert (same >= 64, different) == (True, 0), name


@pytest.mark.parametrize(
    ("algorithm", "kind", "dropped", "report"),
    [
        (ConvAlgorithm.SIMPLE_ASYNC_STRIDED, TileKind.MMA, "cp.async.wait_group", "missing wait"),
        (ConvAlgorithm.SIMPLE_ASYNC_TMA, TileKind.WGMMA, "wgmma.wait_group", "missing wait"),
        (ConvAlgorithm.SIMPLE_ASYNC_TMA, TileKind.WGMMA, "mbarrier.try_wait", "missing"),
        (ConvAlgorithm.SIMPLE_ASYNC_TMA, TileKind.WGMMA, "mbarrier.arrive", "hangs"),
    ],
)
def test_a_kernel_without_one_of_its_waits_faults(algorithm, kind, dropped, report, monkeypatch, request):
    def without(name, *operands, real=kernel.instruction, **options):
        if not name.startswith(dropped):
            real(name, *operands, **options)

    for module in (kernel, tiles):
        monkeypatch.setattr(module, "instruction", without)
    if dropped == "mbarrier.try_wait":
        monkeypatch.setattr(kernel, "_has_filled", lambda *_: constant(True, bool))
    monkeypatch.setattr(kernel.gemm_tensor, "_traces", {})
    plans.clear(), request.addfinalizer(plans.clear)
    a = rk.ones((64, 64), float16)
    assert report in fault_of(lambda: dnn.matmul(a, a, strategy=Strategy(algorithm, kind)))
