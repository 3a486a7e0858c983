import pytest
import torch
from torch import nn

from ruda.kernels import get_runtime
from tests.support.processes import torchrun

pytestmark = pytest.mark.host


def test_a_loop_resumes_from_a_saved_state(accelerate):
    def losses(load):
        accelerator = accelerate.Accelerator()
        accelerate.utils.set_seed(load)
        model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))
        batches = torch.utils.data.DataLoader(torch.linspace(-1, 1, 60).view(10, 6), batch_size=5)
        model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), batches)

        def epoch():
            for x in batches:
                assert x.device.type == "ruda"
                accelerator.backward(loss := model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                yield loss.item()

        if load:
            accelerator.load_state("state")
        else:
            list(epoch())
            accelerator.save_state("state")
        return list(epoch())

    assert losses(load=False) == losses(load=True)


def test_a_batch_is_made_smaller_until_it_fits(accelerate):
    sizes = iter([1])

    @accelerate.find_executable_batch_size(starting_batch_size=2, reduce_batch_size_fn=lambda: next(sizes))
    def train(batch_size):
        torch.empty(2 * get_runtime().limits.memory_bytes * (batch_size - 1) + 1, dtype=torch.uint8, device="ruda")
        return batch_size

    assert train() == 1


def test_the_cpu_is_given_to_a_program_that_asks_for_it(accelerate):
    assert accelerate.Accelerator(cpu=True).prepare(nn.Linear(6, 8)).weight.device.type == "cpu"


def test_joining_ranks_needs_its_shim(accelerate, unshim, monkeypatch):
    state = accelerate.PartialState()
    monkeypatch.setenv("LOCAL_RANK", "0")
    unshim("accelerate.PartialState._prepare_backend")
    assert state._prepare_backend() == (None, "NO")


def test_keeping_cuda_needs_its_shim(accelerate, unshim, with_cuda):
    unshim("accelerate.state.get_torch_accelerator_backend")
    assert accelerate.PartialState().device.type == "ruda"


def test_two_ranks_have_the_gradients_of_one_process(llama, tmp_path):
    libraries = "diffusers.pipelines.pipeline_utils", "lightning", "transformers.trainer"
    run = torchrun("tests/torch/libraries/ranks.py", llama, tmp_path, preload=libraries)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("agrees") == 2
