"""Random programs, with views, aliasing and writes in place, give the same under `jit` as without it."""

import contextlib

import numpy as np
import pytest

from ruda.kernels import asarray, jit
from ruda.kernels.graph import Trace
from ruda.kernels.graph._nodes import Graph
from ruda.kernels.graph._passes import optimized
from ruda.kernels.storage import storage_of
from tests.fuzz.graphs import Program
from tests.fuzz.hashes import assert_equivalent, sharing

_PROGRAMS_IN_A_TRIAL = 100


@contextlib.contextmanager
def reporting(number, program):
    try:
        yield
    except Exception as error:
        error.add_note(f"--fuzz 1 --fuzz-from {number}\n{program.memories} {program.cuts}\n{program.weights}")
        error.add_note(program.source)
        raise


def traced(program):
    rng, trace = np.random.default_rng(0), Trace()
    memories, weights = ([*map(asarray, program.draw(rng, kinds))] for kinds in (program.memories, program.weights))
    arguments = [*map(trace.argument, program.arguments(memories)), trace.variable(0.5)]
    return trace.finish(trace.run(lambda: program.function(weights)(*arguments)))


@pytest.mark.large
def test_the_passes_keep_what_flows_where(trials):
    for number in trials(1):
        for each in range(_PROGRAMS_IN_A_TRIAL):
            with reporting(number, program := Program((number, each), length=4 + each % 20)):
                assert_equivalent(graph := traced(program), optimized(graph))


@pytest.mark.host
def test_passes_that_overlook_writes_are_caught(monkeypatch):
    monkeypatch.setattr(Graph, "is_written", lambda *_: False)

    def fuzz():
        for number in range(_PROGRAMS_IN_A_TRIAL):
            assert_equivalent(graph := traced(Program(number, length=20)), optimized(graph))

    with pytest.raises(AssertionError):
        fuzz()


def _calls(program, wrap):
    """All the tensors of three calls, each with new arguments, of which the last lie elsewhere."""
    rng, seen = np.random.default_rng(0), []
    weights = [asarray(host) for host in program.draw(rng, program.weights)]
    function = wrap(program.function(weights))
    for turn, a in enumerate((0.5, 0.75, 0.25)):
        memories = [asarray(host) for host in program.draw(rng, program.memories)]
        results = function(*program.arguments(memories, rng.integers(2, size=3).tolist() if turn == 2 else [0] * 3), a)
        seen += *results, *memories
        for weight, host in zip(weights, program.draw(rng, program.weights), strict=True):
            if turn and rng.random() < 0.5:
                weight[...] = host
    return seen + weights


def assert_alike(program):
    got, expected = _calls(program, jit), _calls(program, lambda function: function)
    assert sharing([*map(storage_of, got)]) == sharing([*map(storage_of, expected)])
    tolerance = 4e-2 if any(dtype.itemsize == 2 for dtype in program.dtypes) else 1e-4
    hosts = [[x.numpy().astype(complex) for x in each] for each in (got, expected)]
    scale = max(abs(x[np.isfinite(x)]).max(initial=1) for x in hosts[1])
    for x, like, values, wanted in zip(got, expected, *hosts, strict=True):
        assert x.layout == like.layout
        np.testing.assert_allclose(values, wanted, rtol=0, atol=tolerance * scale)


@pytest.mark.large
def test_a_program_gives_the_same_under_jit(trials, caplog):
    for number in trials(3):
        with reporting(number, program := Program(number, length=10)):
            assert_alike(program)
            assert not caplog.records
