import importlib

import pytest
import torch


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Imported here, so that the environments that leave these tests out never register the device."""
    importlib.import_module("ruda.torch")
    monkeypatch.delenv("RUDA_TORCH_FALLBACK", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def without_fallback(device, monkeypatch):
    """For tests of the device's kernels, which the CPU's must not pass in their place."""
    monkeypatch.setenv("RUDA_TORCH_FALLBACK", "0")
