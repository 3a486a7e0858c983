import pytest
import torch
from torch import nn

pytestmark = pytest.mark.host
FILE = "weights.safetensors"
WEIGHTS = {"a": torch.arange(12.0).view(3, 4), "b": torch.arange(5).bfloat16(), "c": torch.tensor(7)}


def assert_loaded(tensors, expected, device="ruda"):
    assert {x.device.type for x in tensors.values()} == {device}
    torch.testing.assert_close({name: x.cpu() for name, x in tensors.items()}, expected, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def saved_from_the_device(device, as_in_a_new_program, safetensors):
    safetensors.torch.save_file({name: x.to("ruda") for name, x in WEIGHTS.items()}, FILE)


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@pytest.mark.parametrize("name", ["ruda", "ruda:0", 0, "cpu"])
def test_load_file(name, backend, safetensors):
    assert_loaded(safetensors.torch.load_file(FILE, device=name, backend=backend), WEIGHTS, torch.device(name).type)


def test_safe_open_gives_tensors_and_slices(safetensors):
    with safetensors.safe_open(FILE, "pt", torch.device("ruda")) as file:
        assert isinstance(file, safetensors.safe_open)
        tensors = {"whole": file.get_tensor("b"), "part": file.get_slice("a")[1:, :2]}
    assert_loaded(tensors, {"whole": WEIGHTS["b"], "part": WEIGHTS["a"][1:, :2]})


def test_a_model_with_tied_weights(safetensors):
    def tied():
        model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4)).to("ruda")
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(saved := tied(), FILE)
    safetensors.torch.load_model(loaded := tied(), FILE, device="ruda")
    assert len(safetensors.torch.load_file(FILE)) == 2
    assert_loaded(loaded.state_dict(), saved.cpu().state_dict())


def test_a_second_device_is_refused(safetensors):
    with pytest.raises(RuntimeError, match="there is no ruda:1"):
        safetensors.torch.load_file(FILE, device="ruda:1")


def test_the_shim_is_needed(unshim, safetensors):
    unshim("safetensors.torch.safe_open")
    with pytest.raises(safetensors.SafetensorError, match="device ruda is invalid"):
        safetensors.torch.load_file(FILE, device="ruda")
