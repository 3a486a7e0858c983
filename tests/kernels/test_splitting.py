"""A launch that would hold a GPU for long is cut into ranges of its grid."""

import dataclasses
import functools

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import dnn
from ruda.core import bfloat16, float32, float64, int32
from ruda.core.metadata import dense
from ruda.kernels._runtime.device import CORE_LAUNCH_WORK
from ruda.kernels.dsl import group_count, group_id, kernel, local_id
from ruda.kernels.dsl.arguments import pointer
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_map
from tests.support import hot_kernels
from tests.support.arrays import assert_close, assert_same, normal
from tests.support.runtimes import H100, Planner, twin


@kernel
def count_visits(visits):
    if local_id() == 0:
        visits[(group_id(2) * group_count(1) + group_id(1)) * group_count(0) + group_id(0)] += 1


@rk.operator
def visited(plan: Builder, x: Ref, *, grid: tuple[int, int, int], group: int, work: float) -> Ref:
    out = plan.empty(dense(x.shape, int32))
    emit_map(plan, lambda value: value, [out], [x])
    plan.launch(count_visits, grid, group, work, visits=pointer(out))
    return out


@pytest.fixture
def slow(runtime):
    with rk.use(twin(runtime, compute_units=1, launch_work=1e6)) as other:
        yield other


@pytest.mark.parametrize(
    ("grid", "group", "work", "launches"),
    [
        ((50, 1, 1), 4, 3e6, 3),
        ((2, 21, 1), 4, 1e9, 5),
        ((2, 3, 9), 1, 1e9, 4),
        ((50, 1, 1), 4, 1e6, 1),
        ((15, 1, 1), 4, 1e9, 1),
    ],
)
def test_ranges_cover_the_grid_once_and_each_fills_the_device(slow, grid, group, work, launches):
    x = rk.asarray(np.zeros(np.prod(grid), int32))
    assert_same(visited(x, grid=grid, group=group, work=work), np.ones(x.shape, int32))
    assert slow.stats().launches == 1 + launches


def test_a_replay_is_split_and_sent_in_several_lists(slow, rng):
    lists, command_list = [], slow._command_list
    slow._command_list = lambda commands: lists.append(sum(x.work for x in commands)) or command_list(commands)

    @rk.jit
    def thrice(x):
        return functools.reduce(lambda y, _: visited(y, grid=(64, 1, 1), group=4, work=1.9e6), range(3), x)

    for _ in range(3):
        host = rng.integers(0, 99, 64, int32)
        assert_same(thrice(rk.asarray(host)), host + 3)
    assert len(lists) == 6
    assert max(lists) <= 1e6


@pytest.mark.large
def test_a_split_product_is_right(slow, rng):
    a, b = normal(rng, 40, 70, 24), normal(rng, 40, 24, 70)
    slow.schedule = "gpu"
    assert_close(dnn.matmul(a, b), a.astype(float64) @ b)
    assert slow.stats().launches > 2


def launches_on(cores, workload, capability=0):
    """The work-groups and the work of each long launch, on a GPU with so many cores."""
    limits = dataclasses.replace(H100, compute_units=cores, launch_work=cores * CORE_LAUNCH_WORK)
    planner, found = Planner("gpu", capability, limits), []
    planner._launch = lambda program, grid, buffers, scalars, work, shared: found.append((np.prod(grid), work))
    with rk.use(planner):
        workload()
    return [(groups, work) for groups, work in found if work > 1e8]


@pytest.mark.host
@pytest.mark.parametrize(
    ("workload", "multiply_adds"),
    [
        (functools.partial(hot_kernels.product, "NN", float32, 8192, 8192, 8192), 8192**3),
        (functools.partial(hot_kernels.attention, "forward", float32, 64, 16384), 32 * 16384 * 2048 * 128),
        (functools.partial(hot_kernels.convolution, "dw", "NHWC", float32, 512, 512, 56, 5), 32 * (512 * 56 * 5) ** 2),
    ],
    ids=["product", "attention", "convolution"],
)
def test_an_integrated_gpu_gets_launches_of_under_a_second(workload, multiply_adds):
    works = [work for _, work in launches_on(3, workload)]
    assert multiply_adds <= sum(works) <= 4 * multiply_adds
    # Intel's UHD 630 has three such cores, and does about 75 billion multiply-adds a second.
    assert max(works) < 75e9


@pytest.mark.host
def test_a_fast_card_is_not_cut_into_launches_that_leave_it_idle():
    assert len(launches_on(132, functools.partial(hot_kernels.product, "NN", float32, 8192, 8192, 8192))) == 1
    assert len(launches_on(132, functools.partial(hot_kernels.attention, "forward", bfloat16, 128, 65536), 90)) == 1
    huge = launches_on(132, functools.partial(hot_kernels.product, "NN", float32, 32768, 32768, 8192))
    assert len(huge) > 1
    assert min(groups for groups, _ in huge) >= 8 * 132
