"""Rows that are so few and so long that several work-groups share each."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ruda.kernels as rk
from ruda import dnn
from ruda.core import float32
from ruda.kernels.dsl import device
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import emit_rows
from ruda.kernels.skeletons.rows import cpu, gpu
from tests.support.arrays import assert_close, differentiated, exact, normal
from tests.support.runtimes import H100, Planner, twin

LENGTH = 403


@pytest.fixture(scope="module")
def many_cores():
    return twin(rk.get_runtime(), compute_units=6)


@pytest.fixture
def splitting(many_cores, monkeypatch):
    """A runtime that splits rows which are short enough for Oclgrind."""
    for module, name in [(cpu, "_LEAST_SPARED"), (cpu, "_LEAST_ELEMENTS"), (gpu, "_LEAST_SPLIT"), (gpu, "_LEAST_PART")]:
        monkeypatch.setattr(module, name, 64)
    monkeypatch.setattr(gpu, "_TEAMS", (32,))
    with rk.use(many_cores):
        yield many_cores


def launches(runtime, action):
    before = runtime.stats().launches
    action()
    return runtime.stats().launches - before


@pytest.mark.parametrize(("shape", "axis"), [((2, LENGTH), 1), pytest.param((LENGTH, 19), 0, marks=pytest.mark.large)])
def test_softmax_and_its_gradient(splitting, shape, axis, rng):
    x = 4 * normal(rng, *shape)
    np.moveaxis(x, axis, 0)[: LENGTH // 2] = -np.inf
    expected, grad, (x_grad,) = differentiated(lambda x: F.softmax(x, axis), rng, x)
    x = rk.asarray(x)
    assert launches(splitting, lambda: dnn.softmax(x, axis)) == 3
    assert_close(dnn.softmax(x, axis), expected)
    assert_close(dnn.softmax_backward(expected.astype(float32), grad, axis=axis), x_grad)


def test_cross_entropy_finds_a_class_in_any_part(splitting, rng):
    x, target = normal(rng, 3, LENGTH), np.array([0, LENGTH - 1, -100])
    expected = F.cross_entropy(exact(x), torch.tensor(target), reduction="none")
    assert_close(dnn.cross_entropy(x, target), expected)
    with pytest.raises(IndexError, match=f"target holds {LENGTH}"):
        dnn.cross_entropy(x, np.array([0, LENGTH, 0])).numpy()


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1000, 1), (0, 1e30)])
def test_layer_norm_and_its_gradients_with_the_passes_that_are_seldom_made(splitting, mean, spread, rng):
    x, weight, bias = mean + spread * normal(rng, 2, LENGTH), normal(rng, LENGTH), normal(rng, LENGTH)
    expected, grad, gradients = differentiated(lambda x, *ps: F.layer_norm(x, [LENGTH], *ps), rng, x, weight, bias)
    output, *statistics = dnn.layer_norm_with_stats(x, weight, bias)
    assert_close(output, expected)
    for found, wanted in zip(dnn.layer_norm_backward(x, weight, grad, *statistics), gradients, strict=True):
        assert_close(found, wanted)


@device
def halve_until_small(row):
    """It has a fold of many terms, and then more folds than were announced, whose number depends on the data."""
    scale = sum(row.sums(5, lambda at: tuple(at.x * k for k in range(5))))
    while row.anywhere(row.sum(lambda at, scale=scale: at.x * scale) > 1):
        scale = scale / 2
    row.rewrite(lambda at: {"out": at.x * scale})


@rk.operator
def halved(plan: Builder, x: Ref) -> Ref:
    out = plan.empty_like(x)
    emit_rows(plan, halve_until_small, {"x": x, "out": out}, [0], folds=2)
    return out


def test_a_program_may_make_any_folds(splitting, rng):
    x = abs(normal(rng, LENGTH)) / 100
    total = x.sum(dtype=float)
    assert_close(halved(x), x * 10 * total / 2 ** np.ceil(np.log2(10 * total**2)))


@pytest.mark.host
@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
@pytest.mark.parametrize(("shape", "count"), [((1, 2**20), 3), ((3, 2**22), 3), ((1, 2**14), 1), ((1024, 2**17), 1)])
def test_only_long_rows_that_leave_the_device_idle_are_split(schedule, shape, count):
    with rk.use(Planner(schedule, limits=dataclasses.replace(H100, compute_units=16))) as planner:
        x = rk.empty(shape)
        assert launches(planner, lambda: dnn.softmax(x)) == count
