"""The maps and folds that an H100 would be given, compiled with NVRTC and inspected. Nothing is run."""

import itertools
import re

import pytest

import ruda.kernels as rk
from ruda import prim
from ruda.core import bfloat16, float32
from tests.support import nvrtc
from tests.support.runtimes import Planner

pytestmark = pytest.mark.nvrtc

WORKLOADS = {
    "gelu": prim.gelu,
    "sum of odd rows": lambda x: prim.sum(x.reshape(-1)[: 4001 * 4096].reshape(-1, 4001), 1),
    "argmax of columns": lambda x: prim.argmax(x, 0),
    "var": prim.var,
    "prelu_backward": lambda x: prim.prelu_backward(x, x[0], x),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(WORKLOADS, itertools.cycle([bfloat16, float32]))), ids=str)
def test_kernels_load_16_bytes_at_a_time_and_do_not_spill(name, dtype):
    with rk.use(Planner("gpu")) as planner:
        WORKLOADS[name](rk.empty((65536, 4096), dtype))
    output = nvrtc.compile_for(planner.functions[0], "sm_90a")
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in output.log
    assert re.search(r"ld\.global[\w.]*\.v4\.[a-z]32", output.ptx)
