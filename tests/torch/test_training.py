import dataclasses
import gc

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.support.modules import assert_near, moved, twins

pytestmark = pytest.mark.host


def perceptron():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("kind", "options", "route"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, "foreach"),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.2, "maximize": True}, "fused"),
        (optim.AdamW, {}, "foreach"),
        (optim.AdamW, {"weight_decay": 0.3}, "fused"),
        (optim.Adam, {"weight_decay": 0.3, "amsgrad": True}, "fused"),
        (optim.RMSprop, {"centered": True}, "foreach"),
    ],
)
def test_optimisers_take_the_cpus_steps(kind, options, route):
    models, batches = twins(perceptron()), moved(torch.randn(4, 5, 6))
    for model, batch, extra in zip(models, batches, ({route: True}, {}), strict=True):
        optimizer = kind(model.parameters(), lr=0.01, **options, **extra)
        for x in batch:
            optimizer.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    for got, expected in zip(*(model.parameters() for model in models), strict=True):
        assert_near(got, expected, 1e-5)


@pytest.mark.parametrize(("fused", "hides_float64"), [(False, False), (True, False), (False, True)])
def test_a_scaler_skips_a_step_that_overflowed(fused, hides_float64, runtime, monkeypatch):
    if hides_float64:
        monkeypatch.setattr(runtime, "limits", dataclasses.replace(runtime.limits, float64=False))
    p = torch.ones(2, device="ruda", requires_grad=True)
    optimizer, scaler = optim.SGD([p], lr=0.25, fused=fused), torch.amp.GradScaler("ruda", 8, growth_interval=1)
    seen = []
    for slope in (torch.inf, 2):
        optimizer.zero_grad()
        scaler.scale((p * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((p.tolist(), scaler.get_scale()))
    assert seen == [([1, 1], 4), ([0.5, 0.5], 8)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(reentrant):
    x = torch.ones(100, device="ruda", requires_grad=True)
    y = checkpoint(nn.Dropout(0.5), x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()
    assert set(y.tolist()) == {0, 2}


def test_memory_is_flat_over_200_steps_without_the_garbage_collector():
    model, x = perceptron().to("ruda"), torch.randn(5, 6, device="ruda")
    optimizer, target, used = optim.AdamW(model.parameters()), torch.randint(3, (5,), device="ruda"), []
    gc.disable()
    try:
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), target).backward()
            optimizer.step()
            used.append(torch.ruda.memory_allocated())
    finally:
        gc.enable()
    assert len(set(used[2:])) == 1
