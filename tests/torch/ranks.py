"""Under torchrun, each rank checks its gradients against those of one process with the whole batch."""

import sys

import torch
from torch import distributed, nn
from torch._dynamo.utils import counters

import ruda.torch  # noqa: F401


class Network(nn.Module):
    """Its own `forward` is what Dynamo compiles. Inside DDP, it would skip that of a `Sequential`."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.second(self.first(x).tanh())


distributed.init_process_group()
rank, ranks = distributed.get_rank(), distributed.get_world_size()
alone, batches = Network(0), torch.randn(4, 8, 6)
# With buckets this small, Dynamo compiles each layer apart, as it does the parts of a large model.
distributed._DEFAULT_FIRST_BUCKET_BYTES = 100
# Rank 0's weights must reach the others.
shared = nn.parallel.DistributedDataParallel(Network(rank).to("ruda"), bucket_cap_mb=100 / 2**20)
compiled = torch.compile(shared)
for x, model in zip(batches, (shared, shared, compiled, compiled), strict=True):
    alone(x).square().mean().backward()
    model(x[rank::ranks].to("ruda")).square().mean().backward()
    for got, expected in zip(shared.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), expected.grad)
assert counters["stats"]["unique_graphs"]
gathered = torch.empty(ranks, device="ruda")
distributed.all_gather(list(gathered.split(1)), torch.full((1,), rank + 1.0, device="ruda"))
sys.stdout.write(f"{gathered.tolist()}\n")
distributed.destroy_process_group()
