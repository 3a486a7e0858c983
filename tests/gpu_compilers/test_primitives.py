"""Sorts, scans and reductions, as AMD's and Intel's compilers build them. Nothing is run."""

import subprocess

import pytest

import ruda.kernels as rk
from ruda import dnn, prim
from tests.support.gpu_compilers import built, local_bytes, planned, runtime_on

pytestmark = pytest.mark.gpu_compilers


@pytest.mark.parametrize("target", ["gfx1030", "tgllp"])
def test_a_radix_sort_spills_nothing_and_takes_half_of_the_least_local_memory(target):
    for function in planned(target, lambda: prim.argsort(rk.empty(2**24))):
        code = built(target, function)
        assert not code.spills, function.name
        assert local_bytes(target, function) <= 2**14, function.name
        assert target != "gfx1030" or code.waves >= 8, function.name


@pytest.mark.parametrize(("operator", "target"), [(dnn.softmax, "gfx1030"), (prim.cumsum, "gfx1100")])
def test_a_wave_that_has_a_row_to_itself_meets_no_barrier(operator, target):
    (function,) = planned(target, lambda: operator(rk.empty((4096, 512)), 1))
    code = built(target, function)
    assert not code.spills
    assert "ds_swizzle_b32" in code.assembly
    assert "s_barrier" not in code.assembly


@pytest.mark.parametrize(("standard", "shuffles"), [("3.0", True), ("1.2", False)])
def test_mesas_front_end_takes_khronos_shuffles_or_else_local_memory(standard, shuffles):
    (function,) = planned("gfx1030", lambda: prim.cumsum(rk.empty((4096, 512), "int64"), 1))
    # As rusticl sets Clang up: no extension of a vendor's, and no generic address space.
    features = ["-Xclang", "-cl-ext=-all,+__opencl_c_int64,+__opencl_c_subgroups"]
    command = ["clang-19", "-target", "spir64", f"-cl-std=CL{standard}", *features, "-S", "-emit-llvm", "-O0", "-xcl"]
    source = runtime_on("gfx1030")._printer(function).render()
    done = subprocess.run([*command, "-", "-o", "-"], input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert ("sub_group_shuffle_xor" in done.stdout) == shuffles
