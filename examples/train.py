"""Train a small convolutional network on scikit-learn's digits, with ordinary PyTorch on the ruda device.

Run it alone, or on several processes: torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import argparse
import os
import sys

try:
    import torch
    from sklearn.datasets import load_digits
except ModuleNotFoundError as error:
    sys.exit(f'train: {error.name} is missing; run pip install ".[examples,torch]" in ruda\'s source folder')

from rich.console import Console
from rich.progress import Progress
from torch import distributed, nn

import ruda.torch  # noqa: F401
from ruda.core import RudaError
from ruda.kernels import get_runtime

_BATCH = 64
_HELD_OUT = 360


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(1, 16), block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 10)
    )


def train(epochs: int, rank: int, ranks: int) -> float:
    """The accuracy on the digits that were held out. Each rank takes its share of every batch."""
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device="ruda")
    labels = torch.tensor(digits.target, device="ruda")
    held_out, training = torch.randperm(len(labels)).split([_HELD_OUT, len(labels) - _HELD_OUT])  # type: ignore[no-untyped-call]

    model = network().to("ruda")
    shared = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    steps = len(training) // _BATCH
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * steps)
    console = Console(stderr=True)
    with Progress(console=console, disable=rank > 0 or not console.is_terminal) as progress:
        task = progress.add_task("Compiling kernels (cached for next time)", total=epochs * steps)
        for epoch in range(epochs):
            for batch in training[torch.randperm(len(training))][: steps * _BATCH].view(steps, _BATCH):
                own = batch[rank::ranks]
                loss = nn.functional.cross_entropy(shared(images[own]), labels[own])
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                schedule.step()
                progress.update(task, advance=1, description=f"Epoch {epoch + 1}, loss {loss.item():.3f}")
    with torch.no_grad():
        return float((model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8, help="passes over the training set (default: 8)")
    args = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if args.epochs < 1 or ranks > _BATCH:
        parser.error(f"it needs at least one epoch, and at most {_BATCH} processes")
    if ranks > 1:
        distributed.init_process_group("gloo")
    try:
        device = get_runtime().device
        accuracy = train(args.epochs, rank, ranks)
    except RudaError as error:
        print(f"train: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        if ranks > 1:
            distributed.destroy_process_group()
    if rank == 0:
        print(f"Accuracy on {_HELD_OUT} held-out digits: {accuracy:.1%} ({device.name}, {device.spec})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
