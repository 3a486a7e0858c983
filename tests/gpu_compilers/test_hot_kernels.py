"""The kernels that AMD's and Intel's GPUs would be given, compiled by their vendors' compilers. Nothing is run."""

import ctypes
import re

import pytest

from ruda.kernels._runtime.opencl import devices, intel
from tests.support.gpu_compilers import GPUS, built, planned, runtime_on
from tests.support.hot_kernels import WORKLOADS
from tests.support.runtimes import ITEM_REGISTERS

pytestmark = pytest.mark.gpu_compilers

# Compiling all of `WORKLOADS` takes about ten minutes. These are the tightest, and meet each way of loading.
EVERYWHERE = [
    "product NN float32",
    "product NT float16",
    "conv 3x3/2 NCHW forward float32",
    "conv 3x3 NHWC dx float16",
    "conv 3x3 NCHW dw float16",
    "attention 128 forward float16",
    "attention 64 backward float32",
    "decoding 128 by 8 float16",
]
# These have fewer registers than the others of their vendors.
ON_THE_SMALLER = [
    "product TN float16",
    "product odd float32",
    "linear odd float16",
    "product NT of 8 rows float16",
    "conv 3x3 NHWC forward float32",
    "conv 3x3/2 NHWC dx float16",
    "conv 3x3 NHWC dw float32",
    "conv 1x1 NHWC forward float16",
    "conv 7x7/2 NCHW forward float32",
    "conv depthwise NCHW forward float16",
    "masked attention 128 forward float32",
    "attention 128 backward float16",
    "decoding 64 by 4 float32",
]
CASES = [(name, target) for name in EVERYWHERE for target in GPUS]
CASES += [(name, target) for name in ON_THE_SMALLER for target in ("gfx1030", "tgllp")]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_hot_kernels_spill_nothing_and_leave_room_for_six_waves(name, target):
    for function in planned(target, WORKLOADS[name]):
        if function.name.startswith(("gemm", "direct", "attention")):
            code = built(target, function)
            assert not code.spills, function.name
            assert target != "gfx1030" or code.waves >= 6, function.name


def busiest_block(assembly):
    """The instructions between two labels that have the most multiply-adds."""
    blocks = (re.findall(r"(?m)^\t([a-z]\w+)", text) for text in re.split(r"(?m)^\.LBB", assembly))
    return max(blocks, key=lambda block: sum("fma" in name for name in block))


@pytest.mark.parametrize(
    ("name", "per_load", "share"),
    [
        ("product NN float32", 16, 0.85),
        ("product NT float16", 16, 0.85),
        ("conv 3x3/2 NCHW forward float32", 16, 0.85),
        ("attention 128 forward float16", 8, 0.7),
    ],
)
def test_inner_loops_are_mostly_multiply_adds_on_wide_loads(name, per_load, share):
    block = busiest_block(built("gfx1030", planned("gfx1030", WORKLOADS[name])[0]).assembly)
    products, loads = sum("fma" in each for each in block), [each for each in block if each.startswith("ds_read")]
    assert set(loads) == {"ds_read_b128"}
    assert products >= per_load * len(loads)
    assert products >= share * len(block)


@pytest.mark.parametrize("name", ["product NN float32", "product NT float16", "conv 3x3/2 NCHW forward float32"])
def test_a_product_waits_for_its_loads_only_after_its_arithmetic(name):
    assembly = built("gfx1030", planned("gfx1030", WORKLOADS[name])[0]).assembly
    # The loop is laid out with its arithmetic first, so the fetch runs from the barrier to the loop's end.
    fetch = assembly.partition("s_barrier")[2].partition("s_branch")[0]
    arithmetic = max(re.split(r"(?m)^\.LBB", assembly), key=lambda block: block.count("fma"))
    assert "global_load" in fetch
    assert "global_load" not in arithmetic
    assert "vmcnt" not in fetch.partition("global_load")[2] + arithmetic


def test_only_a_kernel_that_spills_takes_the_large_register_file():
    (product,), (thin,) = (planned("dg2", WORKLOADS[f"product {name} float32"]) for name in ("NN", "NT of 1 rows"))
    assert (built("dg2", product).registers, built("dg2", thin).registers) == (256, 128)


def test_the_compilers_report_spills():
    """The tiles for AMD's registers are too large for Intel's."""
    function = planned("gfx1030", WORKLOADS["attention 128 backward float16"])[1]
    assert built("tgllp", function).spills > 0


def test_limits_follow_from_what_the_drivers_report():
    assert {target: runtime_on(target).limits.item_registers for target in GPUS} == ITEM_REGISTERS
    assert [runtime_on(target).limits.compute_units for target in ("tgllp", "dg2")] == [6, 32]


def test_queries_that_pyopencl_refuses_reach_the_driver():
    handle, name = devices.handles()[0], devices.pyopencl().device_info.MAX_COMPUTE_UNITS
    assert intel._query("clGetDeviceInfo", [handle], name, ctypes.c_uint32()) == handle.max_compute_units
    assert intel._query("clGetDeviceInfo", [handle], 0x7FFF, ctypes.c_uint32(7)) == 0


def test_a_real_program_can_be_asked_whether_it_spills(runtime):
    source = "__kernel void one(__global int *x) { *x = 1; }"
    assert not intel.spills(devices.program(runtime._context, runtime._handle, source, []), runtime._handle)
