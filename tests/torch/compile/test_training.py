"""Compiled backward passes and optimiser steps."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR
from torch.utils.checkpoint import checkpoint

from tests.support.modules import assert_near, moved, twins

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore")]


def test_gradients_and_buffers_are_right_at_changing_batch_sizes():
    ours, theirs = twins(nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()))
    compiled = torch.compile(ours, dynamic=True, fullgraph=True)
    for size in (4, 4, 6, 6, 6):
        x = torch.randn(size, 8)
        compiled(x.to("ruda")).backward(x.to("ruda"))
        theirs(x.double()).backward(x.double())
    for name, expected in theirs.named_parameters():
        assert_near(ours.get_parameter(name).grad, expected.grad, name=name)
    for name, expected in theirs.named_buffers():
        assert_near(ours.get_buffer(name), expected.double(), name=name)


def test_a_weight_that_is_written_before_the_backward_pass_is_an_error():
    model = nn.Linear(8, 8, bias=False).to("ruda")
    result = torch.compile(model)(torch.randn(4, 8, device="ruda", requires_grad=True))
    with torch.no_grad():
        model.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def attend(x):
    return functional.scaled_dot_product_attention(x, x * 2, x, dropout_p=0.5)


def drop(x):
    return (functional.dropout(x.sin(), 0.5) * torch.rand_like(x)).cos()


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("block", [attend, drop])
def test_the_backward_pass_sees_the_draws_of_its_own_forward_pass(block, is_checkpointed, recordings):
    def function(x):
        return checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)

    x, runs = torch.randn(2, 2, 4, 8, device="ruda", requires_grad=True), []
    for each in (block, torch.compile(function, fullgraph=True)):
        torch.manual_seed(1)
        results = [each(x) for _ in range(3)]
        runs.append([(y, *torch.autograd.grad(y, x, x.detach())) for y in results])
    torch.testing.assert_close(*runs)
    assert not torch.equal(runs[1][1][0], runs[1][2][0])
    assert len(recordings) == 2


def test_a_graph_with_a_checkpoint_may_write_an_input_that_overlaps_another():
    def function(a, b, weight):
        a.mul_(2)
        return checkpoint(drop, b * weight, use_reentrant=False)

    weight, runs = torch.randn(32, device="ruda", requires_grad=True), []
    for each in (function, torch.compile(function, fullgraph=True)):
        torch.manual_seed(1)
        inputs = [(torch.randn(64, device="ruda"), start) for start in (32, 16)]
        results = [each(x[:32], x[start : start + 32], weight) for x, start in inputs]
        runs.append([(y, *torch.autograd.grad(y.sum(), weight)) for y in results])
    torch.testing.assert_close(*runs)


def test_a_checkpoint_may_surround_a_compiled_function_whose_shapes_change():
    def block(x):
        return (x.sin() * x).cos()

    compiled = torch.compile(block, dynamic=True)
    for size in (4, 5, 6):
        (ours,), (theirs,) = ([x.requires_grad_() for x in side] for side in moved([torch.randn(size, 8)]))
        checkpoint(compiled, ours, use_reentrant=False).backward(ours.detach())
        block(theirs).backward(theirs.detach())
        assert_near(ours.grad, theirs.grad)


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1),
    "AdamW, one by one": lambda parameters: torch.optim.AdamW(parameters, 0.1, foreach=False),
    "AdamW, fused": lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
    "Adam with a tensor for its rate": lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.1)),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_step_follows_its_schedule_without_new_graphs_or_recordings(name, recordings):
    ours, theirs = twins(nn.Linear(8, 8))
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in (ours, theirs)]
    # This one changes the momentum too.
    schedules = [
        OneCycleLR(each, 0.1, 20) if name in ("AdamW", "SGD") else ExponentialLR(each, 0.8) for each in optimizers
    ]
    step, counts = torch.compile(optimizers[0].step), []
    for _ in range(6):
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            q.grad = torch.randn(q.shape).double()
            p.grad = q.grad.float().to("ruda")
        for each in (step, optimizers[1].step, *(schedule.step for schedule in schedules)):
            each()
        counts.append((counters["stats"]["unique_graphs"], len(recordings)))
    for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(p, q)
    assert counts[2] == counts[-1]
    assert recordings or "fused" in name


@pytest.mark.large
def test_gradients_take_the_place_of_activations_unless_the_graph_is_retained():
    ours, theirs = twins(nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(512, 512, bias=False), nn.Tanh()))))
    x, compiled, peaks = torch.randn(512, 512), torch.compile(ours), []
    for model in (ours, compiled, compiled):
        ours.zero_grad()
        torch.ruda.reset_peak_memory_stats()
        model(x.to("ruda")).sum().backward()
        peaks.append(torch.ruda.max_memory_allocated())
    # Scratch is held for the whole pass, which costs one activation here. Keeping the others would cost five more.
    assert max(peaks) <= peaks[0] + x.nbytes

    loss = compiled(x.to("ruda")).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    (3 * theirs(x.double()).sum()).backward()
    assert_near(ours[0].weight.grad, theirs[0].weight.grad)
