"""The libraries are slow to import, and every environment collects these files, so fixtures import them."""

import gc
import pkgutil
import sys

import pytest
import torch

from tests.support.chat_models import save_tiny_chat_model


def library(name):
    """Like the statement `import name`, it gives the top package."""
    return pytest.fixture(lambda: __import__(name), name=name.partition(".")[0])


accelerate, diffusers, lightning = library("accelerate"), library("diffusers"), library("lightning")
peft, safetensors, transformers = library("peft"), library("safetensors.torch"), library("transformers")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny_chat_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def as_in_a_new_program(monkeypatch, tmp_path):
    """Accelerate keeps its device and precision for the whole process."""
    # The libraries collect before each run, and walking their own modules takes longer than these runs do.
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)
    monkeypatch.chdir(tmp_path)
    yield
    if "accelerate" in sys.modules:
        sys.modules["accelerate"].state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def unshim(monkeypatch):
    """Puts the library's own function back. Once a test passes in spite of that, its shim can go."""

    def restore(path):
        owner, _, name = path.rpartition(".")
        monkeypatch.setattr(pkgutil.resolve_name(owner), name, vars(pkgutil.resolve_name(owner))[name].__wrapped__)

    return restore


@pytest.fixture
def with_cuda(monkeypatch):
    """Enough of a machine with CUDA for a library to choose it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)


@pytest.fixture
def largest_empty(monkeypatch):
    """Gives the bytes of the largest tensor that `torch.empty` has made on the device."""
    sizes, empty = [0], torch.empty

    def measured(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        sizes.append(tensor.nbytes * (tensor.device.type == "ruda"))
        return tensor

    monkeypatch.setattr(torch, "empty", measured)
    return lambda: max(sizes)
