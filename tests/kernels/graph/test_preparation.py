"""What graphs prepare is shared only where it can be used, and is made again if its launches were lost."""

import numpy as np
import pytest

import ruda.kernels as rk
from ruda import prim
from ruda.core import KernelError
from ruda.kernels.graph import Compiled, Trace
from ruda.kernels.storage import storage_of
from tests.kernels.test_backlog import gate  # noqa: F401 (a fixture)
from tests.support.runtimes import twin

HOST = np.arange(8, dtype=np.float32)


def compiled(function, x):
    """A graph of `function` that prepares something, as a function of one tensor."""
    trace = Trace()
    stand_in = trace.argument(x)
    graph = Compiled(trace, [trace.run(lambda: function(stand_in))])
    assert "prepared" in graph.explain()
    return lambda x: graph([storage_of(x)], [0])[0]


def test_each_runtime_prepares_its_own_constants(runtime):
    runtimes, graphs = [twin(runtime), twin(runtime)], []
    for each in runtimes:
        with rk.use(each):
            x = rk.asarray(HOST)
            graphs.append(compiled(lambda x: x + prim.cumsum(rk.ones(8, np.float32), axis=0), x))
            assert graphs[-1](x).numpy().tolist() == (2 * HOST + 1).tolist()
    assert runtimes[0].stats().launches == runtimes[1].stats().launches


@pytest.mark.threads
def test_what_a_failed_compile_was_to_prepare_is_prepared_again(gate):  # noqa: F811
    x, weight, gate.is_broken = rk.asarray(HOST), rk.asarray(HOST), True
    graph = compiled(lambda x: x + prim.cumsum(weight, axis=0), x)
    lost = graph(x)
    gate.open.set()
    with pytest.raises(KernelError, match="broken"):
        lost.numpy()
    gate.is_broken = False
    assert graph(x).numpy().tolist() == (HOST + HOST.cumsum()).tolist()
