"""The kernels that AMD's and Intel's GPUs would be given, compiled by their vendors' compilers. Nothing is run."""

import pytest

from tests.support.gpu_compilers import GPUS, built, planned
from tests.support.hot_kernels import WORKLOADS

pytestmark = pytest.mark.gpu_compilers


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", ["product NN float32"])
def test_hot_kernels_spill_nothing_and_leave_room_for_six_waves(name, target):
    for function in planned(target, WORKLOADS[name]):
        code = built(target, function)
        assert not code.spills, function.name
        assert target != "gfx1030" or code.waves >= 6, function.name
