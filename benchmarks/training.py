"""A compiled training step with AdamW, beside eager PyTorch with its fused AdamW and its faster memory format.

MiniLM has no dropout here, so that the losses can be compared.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import models
from benchmarks.method import Setting, Workload
from benchmarks.models import Model

# Each device would draw other masks, and then the losses could not be compared.
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_RESNET18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
MODELS = [
    Model("MiniLM", "BertForSequenceClassification", models.encoder(6, 12) | _NO_DROPOUT, ((8, 64),)),
    Model("ResNet-18", "ResNetForImageClassification", _RESNET18 | {"num_labels": 1000}, models.images(4, 16)),
    Model("RegNet", "RegNetForImageClassification", {"num_labels": 1000}, models.images(4, 16)),
]
# Large enough to move the loss, and too small to learn the one batch by heart, when the gradients would be denormal.
_LEARNING_RATE = 1e-5


def step(
    module: Any, x: torch.Tensor, device: torch.device, layout: torch.memory_format = torch.preserve_format
) -> Callable[[], Any]:
    """A call that trains a copy of `module` for one step, and returns the loss. On the ruda device it is compiled."""
    is_ours = device.type == "ruda"
    labels = (torch.arange(len(x)) % module.config.num_labels).to(device)
    module, x = copy.deepcopy(module).train().to(device, memory_format=layout), x.to(device, memory_format=layout)
    optimizer = torch.optim.AdamW(module.parameters(), _LEARNING_RATE, fused=None if is_ours else True)
    forward = torch.compile(module) if is_ours else module
    update = torch.compile(optimizer.step) if is_ours else optimizer.step

    @torch.inference_mode(False)
    def call() -> Any:
        optimizer.zero_grad()
        loss = forward(x, labels=labels).loss
        loss.backward()
        update()
        return loss.detach()

    return call


def workloads(setting: Setting) -> Iterator[Workload]:
    for name, module, x in models.cases(MODELS, setting):
        ours = step(module, x, torch.device("ruda"))
        peers = [step(module, x, setting.device, layout) for layout in models.formats(x)]
        # So the loss that is checked is the second, which depends on the gradients and on the update.
        ours(), peers[0]()
        yield Workload(name, ours, peers, 0)
