"""What a replay asks of the CUDA driver."""

import functools
import gc

import pytest

import ruda.kernels as rk
from ruda import dnn
from ruda.core import float16, float64
from ruda.dnn import Strategy
from ruda.kernels.plan import Recording
from tests.dnn.test_tensor_cores import TMA, WGMMA
from tests.kernels.test_replay import GIVEN, add, call, chain, compiled, planned, ramp, values
from tests.support.arrays import assert_close, normal
from tests.support.simulator import counted

pytestmark = pytest.mark.simulator


def test_a_replay_is_one_launch_that_updates_only_what_has_changed():
    def function(plan, x, y, out):
        (total,) = chain(plan, add(plan, x, y), y)
        return [add(plan, add(plan, total, y, GIVEN), y, out=out)]

    replay, x, y, out = compiled(planned(function, 8, 8, 8)), ramp(), ramp(), ramp()
    assert counted(lambda: call(replay, x, y, out, numbers=[1.0]))[:3] == (0, 1, 0)
    assert counted(lambda: call(replay, x, y, out, numbers=[1.0])) == (0, 1, 0, 0, 0)
    assert counted(lambda: call(replay, x, y, out, numbers=[2.0])) == (0, 1, 1, 0, 0)
    other = ramp(first=1)
    assert counted(lambda: call(replay, other, y, out, numbers=[3.0])) == (0, 1, 2, 0, 0)
    assert values(out) == [3 * (7 * value + 1) + 2 * value for value in range(8)]


def test_tensor_maps_follow_their_arrays(rng):
    """This kernel also has dynamic shared memory."""
    strategy = Strategy(TMA, WGMMA)
    hosts = [[normal(rng, *shape, dtype=float16) for shape in ((64, 128), (128, 128))] for _ in range(2)]
    operands = [[rk.asarray(each) for each in pair] for pair in hosts]

    def twice(a, b):
        return dnn.matmul(dnn.matmul(a, b, strategy=strategy), b, strategy=strategy)

    twice(*operands[0])  # A strategy is checked at its first use, which a recording cannot hold.
    recording = Recording(rk.get_runtime(), operands[0])
    plan = recording.finish([recording.run(lambda: twice(*operands[0]))])
    assert sum(bool(each.tensor_maps) for each in plan.calls) == 2
    replay, results = compiled(plan), []
    rk.synchronize()
    assert counted(lambda: results.extend(call(replay, *pair)[0] for pair in operands))[:2] == (0, 2)
    for result, (a, b) in zip(results, hosts, strict=True):
        first = (a.astype(float64) @ b.astype(float64)).astype(float16)
        assert_close(result, first.astype(float64) @ b.astype(float64), float16)


def test_a_replay_runs_on_its_runtimes_stream(runtime):
    from pycuda import driver

    with runtime.context:
        other = rk.runtime_for(driver.Stream(flags=1))  # The default stream does not wait for this one.
    x = ramp().to(other)
    assert values(call(compiled(planned(chain, 8, 8, runtime=other)), x, x)[0]) == [6 * value for value in range(8)]


@pytest.mark.parametrize("name", ["cuGraphAddKernelNode", "cuGraphInstantiate", "cuGraphExecKernelNodeSetParams"])
def test_launches_go_one_by_one_if_the_driver_refuses_a_graph(name, monkeypatch):
    from cuda.bindings import driver

    monkeypatch.setattr(driver, name, lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,))
    replay, x = compiled(planned(functools.partial(chain, a=GIVEN), 8, 8)), ramp()
    for number in range(3):
        assert values(call(replay, x, x, numbers=[number])[0]) == [(1 + 5 * number) * value for value in range(8)]
    assert counted(lambda: call(replay, x, x, numbers=[1.0]))[:2] == (5, 0)


def test_graphs_do_not_pile_up():
    x = ramp()

    def replay_once():
        assert values(call(compiled(planned(chain, 8, 8)), x, x)[0])[1] == 6
        gc.collect()

    replay_once()
    replay_once()
    assert counted(lambda: [replay_once() for _ in range(3)]).live_graphs == 0
