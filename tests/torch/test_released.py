"""What release 0.1.0 stored still loads."""

import pytest
import torch
from torch import nn

from tests.support.processes import ROOT

pytestmark = pytest.mark.host


def test_training_resumes_from_a_checkpoint_of_the_first_release():
    """That release wrote the file after three steps. It added, as lists, what it then drew and trained."""
    stored = torch.load(ROOT / "tests/fixtures/checkpoint_1.pt")
    assert {tensor.device.type for tensor in stored["model"].values()} == {"ruda"}

    torch.ruda.set_rng_state(stored["generator"])
    uniform, normal = stored["next draws"]
    assert torch.rand(5, 6, device="ruda").tolist() == uniform
    torch.testing.assert_close(torch.randn(5, 6, device="ruda").cpu(), torch.tensor(normal))

    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to("ruda")
    model.load_state_dict(stored["model"])
    nn.functional.cross_entropy(model(stored["x"]), stored["labels"]).backward()
    for layer, name in ((model[0], "fused"), (model[2], "plain")):
        optimizer = torch.optim.AdamW(layer.parameters())
        optimizer.load_state_dict(stored[name])
        optimizer.step()
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(tensor.cpu(), torch.tensor(stored["after a step"][name]))
