"""Under torchrun, each rank checks its gradients against those of one process with the whole batch."""

import sys

import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ruda.torch  # noqa: F401


class Network(nn.Module):
    """Its own `forward` is what Dynamo compiles. Inside DDP, it would skip that of a `Sequential`."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Branching(Network):
    """No rank uses `spare`, and only some use `extra`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.extra, self.spare = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x, uses_extra):
        return super().forward(x) + self.extra(x) if uses_extra else super().forward(x)


def whole(x):
    return x if x is None else getattr(x, "full_tensor", lambda: x)().cpu()


def assert_same(model, reference):
    for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close((whole(got), whole(got.grad)), (expected, expected.grad))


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
    assert_same(shared, alone)
assert counters["stats"]["unique_graphs"]

for option in ("find_unused_parameters", "static_graph"):
    alone = Branching(0)
    shared = nn.parallel.DistributedDataParallel(Branching(rank).to("ruda"), **{option: True})
    for step, x in enumerate(batches):
        uses_extra = [option == "static_graph" or each == step for each in range(ranks)]
        alone.zero_grad()
        shared.zero_grad()
        sum(alone(x[each::ranks], uses_extra[each]).square().mean() / ranks for each in range(ranks)).backward()
        shared(x[rank::ranks].to("ruda"), uses_extra[rank]).square().mean().backward()
        assert_same(shared, alone)


def sharded(seed):
    model = Network(seed)
    fully_shard(model.first)
    return fully_shard(model), torch.optim.AdamW(model.parameters(), lr=0.1)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


alone, (model, optimizer) = Network(0), sharded(0)
lone_optimizer = torch.optim.AdamW(alone.parameters(), lr=0.1)
assert model.second.weight.to_local().is_ruda
for x in batches[:3]:
    step(alone, lone_optimizer, x)
    step(model, optimizer, x[rank::ranks].to("ruda"))
    assert_same(model, alone)
    # The next step is another model's, which resumes from this one's checkpoint.
    checkpoint.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=sys.argv[1])
    model, optimizer = sharded(1)
    checkpoint.load(state := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=sys.argv[1])
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])

other, own, received = 1 - rank, torch.full((2,), rank + 1.0, device="ruda"), torch.zeros(3, 2, device="ruda")
for sender in range(ranks):
    assert distributed.send(own, other) is None if rank == sender else distributed.recv(received[0], other) == other
    assert distributed.send(own, other) is None if rank == sender else distributed.recv(received[1]) == other
# Each rank receives first, so neither may wait before it has sent.
exchange = distributed.P2POp(distributed.irecv, received[2], other), distributed.P2POp(distributed.isend, own, other)
for work in distributed.batch_isend_irecv([*exchange]):
    work.wait()
assert received.tolist() == [[other + 1] * 2] * 3
# Communication hooks write the tensors of a future.
distributed.all_reduce(own, async_op=True).get_future().then(lambda done: done.value()[0].copy_(received[0])).wait()
assert own.tolist() == [other + 1] * 2

gathered = torch.empty(ranks, device="ruda")
distributed.all_gather(list(gathered.split(1)), torch.full((1,), rank + 1.0, device="ruda"))
sys.stdout.write(f"{gathered.tolist()}\n")
distributed.destroy_process_group()
