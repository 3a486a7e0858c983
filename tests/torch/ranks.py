"""Under torchrun, each rank checks its gradients against those of one process with the whole batch."""

import sys

import torch
from torch import distributed, nn

import ruda.torch  # noqa: F401


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


distributed.init_process_group()
rank, ranks = distributed.get_rank(), distributed.get_world_size()
alone, batches = network(0), torch.randn(4, 8, 6)
# Rank 0's weights must reach the others.
shared = nn.parallel.DistributedDataParallel(network(rank).to("ruda"))
compiled = torch.compile(shared)
for x, model in zip(batches, (shared, shared, compiled, compiled), strict=True):
    alone(x).square().mean().backward()
    model(x[rank::ranks].to("ruda")).square().mean().backward()
    for got, expected in zip(shared.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), expected.grad)
gathered = torch.empty(ranks, device="ruda")
distributed.all_gather(list(gathered.split(1)), torch.full((1,), rank + 1.0, device="ruda"))
sys.stdout.write(f"{gathered.tolist()}\n")
distributed.destroy_process_group()
