"""A program that never names the device, and goes through the parts of PyTorch that consult the current accelerator."""

import multiprocessing
import pickle
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint as recomputed

import ruda.torch  # noqa: F401

folder = Path(sys.argv[1])
model, x = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.0)), torch.randn(2, 3)
expected = model(x)

generator = pickle.loads(pickle.dumps(torch.Generator().manual_seed(1)))
assert isinstance(generator, torch.Generator)
assert isinstance(torch.default_generator, torch.Generator)
with torch.random.fork_rng():
    torch.manual_seed(1)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=generator))
assert torch.Stream("cpu").device.type == torch.Event("cpu").device.type == "cpu"
assert torch.jit.script(nn.init._no_grad_normal_)(torch.ones(2), 3.0, 0.0, generator).tolist() == [3, 3]

assert torch.equal(nn.DataParallel(model)(x), expected)
assert torch.equal(torch.compile(model, backend="eager")(x), expected)
with torch.profiler.profile() as profile:
    recomputed(model, x, use_reentrant=False).sum().backward()
assert "aten::addmm" in profile.key_averages().table()
torch.optim.AdamW(model.parameters(), lr=0).step()
assert torch.accelerator.is_available()
assert not torch.ruda.is_initialized()
# Accelerate and Diffusers empty the cache, even for a model on the CPU.
(child := multiprocessing.get_context("fork").Process(target=torch.accelerator.empty_cache)).start()
child.join()
assert child.exitcode == 0

checkpoint.save(model.state_dict(), checkpoint_id=folder / "alone")
distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=1)
checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "together").result()
for name in ("alone", "together"):
    state = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    checkpoint.load(state, checkpoint_id=folder / name)
    torch.testing.assert_close(state, model.state_dict())

distributed.all_reduce(x)
distributed.barrier()
distributed.all_gather_object(objects := [None], "object")
assert objects == ["object"]
shared = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
shared(x).sum().backward()
assert torch.equal(fully_shard(model, mesh=distributed.init_device_mesh("cpu", (1,)))(x), expected)
distributed.destroy_process_group()
