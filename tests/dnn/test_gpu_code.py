"""The layers that an H100 would be given, compiled with NVRTC and inspected. Nothing is run."""

import itertools

import pytest

import ruda.kernels as rk
from ruda import dnn
from ruda.core import bfloat16, float32
from tests.support import nvrtc
from tests.support.runtimes import Planner

pytestmark = pytest.mark.nvrtc

WORKLOADS = {
    "max pool": lambda x: dnn.max_pool2d_with_indices(x, 3, stride=2, padding=1),
    "avg pool backward": lambda x: dnn.avg_pool2d_backward(x, x, kernel_size=3, stride=1, padding=1),
    "bicubic": lambda x: dnn.interpolate(x, 100, mode="bicubic"),
    "grid_sample": lambda x: dnn.grid_sample(x, rk.empty((64, 56, 56, 2), x.dtype)),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(WORKLOADS, itertools.cycle([bfloat16, float32]))), ids=str)
def test_kernels_do_not_spill(name, dtype):
    with rk.use(Planner("gpu")) as planner:
        WORKLOADS[name](rk.empty((64, 56, 56, 256), dtype).permute(0, 3, 1, 2))
    assert planner.functions
    for function in planner.functions:
        assert " 0 bytes stack frame, 0 bytes spill stores" in nvrtc.compile_for(function, "sm_90a").log
