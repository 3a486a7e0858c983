"""Under torchrun, each rank checks Accelerate, Trainer and Lightning against one process on the CPU.

The libraries are imported before `ruda.torch`, which is the other order than in the rest of these tests.
"""

import copy
import importlib
import sys

import lightning
import pytest
import torch
from accelerate import Accelerator
from diffusers.pipelines.pipeline_utils import SUPPORTED_DEVICE_MAP, get_device
from safetensors import safe_open
from torch import nn
from transformers import Trainer, TrainingArguments

assert (get_device() == "ruda", "ruda" in SUPPORTED_DEVICE_MAP) == (False, False)
importlib.import_module("ruda.torch")
assert (get_device() == "ruda", "ruda" in SUPPORTED_DEVICE_MAP) == (True, True)

llama, output = sys.argv[1:]
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
x = torch.randn(10, 6)


def assert_gradients(model, alone):
    for got, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert got.device.type == "ruda"
        torch.testing.assert_close(got.grad.cpu(), expected.grad)


def check_accelerate(alone):
    accelerator = Accelerator()
    model, batches = accelerator.prepare(copy.deepcopy(network), torch.utils.data.DataLoader(x, batch_size=5))
    (batch,) = batches
    accelerator.backward(model(batch).square().mean())
    assert_gradients(model, alone)
    assert torch.equal(accelerator.gather_for_metrics(batch).cpu(), x)
    accelerator.wait_for_everyone()

    frozen = copy.deepcopy(network).requires_grad_(False)
    assert accelerator.prepare(frozen) is frozen
    with pytest.raises(RuntimeError, match="not needed when a module doesn't have any parameter"):
        Accelerator.prepare_model.__wrapped__(accelerator, copy.deepcopy(network).requires_grad_(False))


def check_uneven_inputs(alone):
    """Of three batches, the first rank has two. It takes the last one alone, for half of the gradient."""
    accelerator = Accelerator()
    batches = torch.utils.data.DataLoader(torch.cat([x, x[:5]]), batch_size=5)
    model, batches = accelerator.prepare(copy.deepcopy(network), batches)
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for batch in batches:
            model.zero_grad()
            accelerator.backward(model(batch).square().mean())
    if accelerator.is_main_process:
        alone = copy.deepcopy(network)
        (alone(x[:5]).square().mean() / 2).backward()
    assert_gradients(model, alone)
    with (
        pytest.warns(UserWarning, match="will have no effect"),
        Accelerator.join_uneven_inputs.__wrapped__(accelerator, [model]),
    ):
        pass


def check_trainer(alone):
    """After one step of plain descent, the weights differ from the first ones by the gradient."""
    options = dict(optim="sgd", learning_rate=1, max_grad_norm=0, max_steps=1, per_device_train_batch_size=5)
    assert TrainingArguments(output, bf16=True).bf16
    Trainer(model := Loss(), TrainingArguments(output, **options), train_dataset=[{"x": row} for row in x]).train()
    for got, start in zip(model.parameters(), alone.parameters(), strict=True):
        assert got.device.type == "ruda"
        torch.testing.assert_close(start - got.cpu(), start.grad)
    with safe_open(f"{llama}/model.safetensors", "pt", device="ruda") as file:
        assert file.get_tensor("lm_head.weight").device.type == "ruda"


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = copy.deepcopy(network)

    def forward(self, x):
        return {"loss": self.network(x).square().mean()}


class Module(Loss, lightning.LightningModule):
    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def check_lightning(alone):
    fabric = lightning.Fabric()
    fabric.launch()
    model = fabric.setup(copy.deepcopy(network))
    (batch,) = fabric.setup_dataloaders(torch.utils.data.DataLoader(x, batch_size=5))
    fabric.backward(model(batch).square().mean())
    assert_gradients(model, alone)

    trainer = lightning.Trainer(max_steps=1, barebones=True)
    checker = lightning.pytorch.callbacks.LambdaCallback(on_after_backward=lambda _, m: assert_gradients(m, alone))
    trainer.callbacks.append(checker)
    trainer.fit(Module(), torch.utils.data.DataLoader(x, batch_size=5))
    assert trainer.global_step == 1


alone = copy.deepcopy(network)
alone(x).square().mean().backward()
check_accelerate(alone)
check_uneven_inputs(alone)
check_trainer(alone)
check_lightning(alone)
sys.stdout.write("agrees\n")
