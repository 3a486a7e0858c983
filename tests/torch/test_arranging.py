import pytest
import torch
from torch.nn import functional as F

from ruda.kernels import get_runtime

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]

CALLS = {
    "cat": lambda x: torch.cat([x, x[:, :2], x], 1),
    "stack": lambda x: torch.stack([x, x], 1),
    "pad": lambda x: F.pad(x, (1, 1, 0, 1), value=2.5),
    "pad and crop": lambda x: F.pad(x, (-1, 2, 1, -2)),
    "crop": lambda x: F.pad(x, (-1, -1)),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_joining_and_constant_padding_are_one_launch(name, memory_format):
    x = torch.randn(2, 6, 9, 9).contiguous(memory_format=memory_format)
    ours, before = x.to("ruda"), get_runtime().stats().launches
    found, expected = CALLS[name](ours), CALLS[name](x)
    assert get_runtime().stats().launches == before + 1
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, check_stride=True)
