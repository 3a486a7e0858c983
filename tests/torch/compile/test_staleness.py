"""A compiled model sees every change that an eager one would."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.modules import assert_near, twins

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore")]


class Network(nn.Module):
    """Its weight is packed, and its batch norm folded, ahead of a warm call."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.gain = nn.Linear(32, 32), nn.BatchNorm1d(32), 1.0
        self.eval()

    def forward(self, x):
        return self.norm(self.linear(x)) * self.gain


def assert_same(compiled, theirs):
    with torch.no_grad():
        for _ in range(2):
            x = torch.randn(16, 32)
            assert_near(compiled(x.to("ruda")), theirs(x.double()))


def weight_for(model):
    return torch.randn(32, 32).to(model.linear.weight)


def train(model):
    model.train()(weight_for(model)[:16]).square().mul(weight_for(model)[:16]).mean().backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    model.eval()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(Network().state_dict()),
    "load_state_dict by assignment": lambda model: model.load_state_dict(
        Network().to(model.linear.weight).state_dict(), assign=True
    ),
    "data written": lambda model: model.linear.weight.data.mul_(2),
    "a row written": lambda model: model.linear.weight.data[3].zero_(),
    "data replaced": lambda model: setattr(model.linear.weight, "data", weight_for(model)),
    "data replaced by a transpose": lambda model: setattr(model.linear.weight, "data", weight_for(model).t()),
    "a buffer written": lambda model: model.norm.running_var.add_(1),
    "a compiled write": lambda model: torch.compile(lambda x: x.mul_(2))(model.linear.weight.data),
    "a training step": train,
    "a number": lambda model: setattr(model, "gain", model.gain + 1.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_is_seen(name, recordings):
    ours, theirs = twins(Network())
    compiled = torch.compile(ours)
    assert_same(compiled, theirs)
    assert "prepared" in recordings[0]
    for seed in (1, 2):
        for model in (ours, theirs):
            torch.manual_seed(seed)
            with torch.compiler.set_stance("default" if model is ours else "force_eager"):
                CHANGES[name](model)
        assert_same(compiled, theirs)


def test_two_models_of_one_class_keep_their_own_weights():
    pairs = [(torch.compile(ours), theirs) for ours, theirs in (twins(Network()), twins(Network()))]
    for compiled, theirs in pairs * 2:
        assert_same(compiled, theirs)


def test_outputs_outlast_later_calls():
    (ours, theirs), inputs = twins(Network()), torch.randn(4, 16, 32)
    compiled = torch.compile(lambda x: (ours(x), ours.linear.bias * 2))
    with torch.no_grad():
        kept = [compiled(x.to("ruda")) for x in inputs]
        kept[0][1].zero_()
        for (got, _), x in zip(kept, inputs, strict=True):
            assert_near(got, theirs(x.double()))
        assert_near(compiled(inputs[0].to("ruda"))[1], theirs.linear.bias * 2)


def test_deleting_a_model_frees_its_prepared_weights():
    def run():
        ours, theirs = twins(Network())
        assert_same(torch.compile(ours), theirs)

    gc.collect()
    before = torch.ruda.memory_allocated()
    run()
    gc.collect()
    assert torch.ruda.memory_allocated() < before + 32 * 32 * 4


def test_floats_and_integers_are_those_of_each_call(recordings):
    def function(x, scale, shift):
        return torch.add(x, x * scale, alpha=scale) + shift

    compiled, x = torch.compile(function, dynamic=True), torch.randn(4, 8)
    for scale in (0.5, 1.5, -2.25, 1e-3):
        assert_near(compiled(x.to("ruda"), scale, 3), function(x.double(), scale, 3))
    assert len(recordings) == 1
    for shift in (4, 5, 5, 5, 3):
        assert_near(compiled(x.to("ruda"), 0.5, shift), function(x.double(), 0.5, shift))


DRAWS = {
    "dropout": lambda x: functional.dropout(x, 0.5),
    "two alike": lambda x: torch.rand_like(x) - torch.rand_like(x),
    "no operand": lambda x: torch.randn(32, device="ruda") + torch.randint(1000, (32,), device="ruda"),
    "in place": lambda x: x.clone().exponential_(),
    "around one that is not recorded": lambda x: torch.rand_like(x).multinomial(4) + torch.rand_like(x[:, :4]),
    "on the CPU": lambda x: x + torch.rand(()) + torch.rand(8).to(x.device),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_those_of_eager_mode_and_never_repeat(name):
    x, runs = torch.ones(4, 8, device="ruda"), []
    compiled = torch.compile(DRAWS[name], fullgraph=True)
    for function in (DRAWS[name], compiled, compiled):
        torch.manual_seed(1)
        runs.append([function(x).cpu() for _ in range(3)])
    torch.testing.assert_close(runs[1:], [runs[0]] * 2)
    assert len({tuple(x.flatten().tolist()) for x in runs[1]}) == 3
