"""Results have the layouts of PyTorch's fake tensors. `tools/opinfo.py --layouts` tries every operator."""

import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from tests.support.modules import assert_near, moved, twins
from tools import layouts, opinfo

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore")]
COMMON = """
    add addmm bmm cat fft.fft2 index_add index_put __getitem__ log_softmax mean mul native_dropout_backward roll scatter
    softmax sort where nn.functional.adaptive_avg_pool2d nn.functional.avg_pool3d nn.functional.batch_norm
    nn.functional.conv1d nn.functional.conv2d nn.functional.conv_transpose2d nn.functional.cross_entropy
    nn.functional.embedding nn.functional.gelu nn.functional.group_norm nn.functional.hardswish
    nn.functional.interpolate.bilinear nn.functional.layer_norm nn.functional.max_pool2d nn.functional.pad.reflect
    nn.functional.prelu nn.functional.relu nn.functional.rms_norm nn.functional.scaled_dot_product_attention
    nn.functional.silu
"""


def differences(check):
    assert check.outcomes
    return [reason for _, reason in check.outcomes if reason]


def shuffled(chance, *shape):
    """A tensor whose axes lie in a random order."""
    order = chance.sample(range(len(shape)), len(shape))
    return torch.empty_permuted(shape, order).copy_(torch.randn(shape))


def test_common_operators_and_a_draw_of_the_rest_agree_forward_and_backward():
    names = {*COMMON.split(), *random.Random(0).sample(sorted(opinfo.database()), 30)}
    command = [sys.executable, opinfo.__file__, "--layouts", "--samples=2", "--jobs=1", *sorted(names)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert int(finished.stdout.split()[1]) > 10 * len(names)


def test_the_check_notices_other_strides():
    library = torch.library.Library("test_layouts", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", lambda x: x.contiguous(), "PrivateUse1")
    library.impl("same", torch.empty_like, "Meta")
    x = torch.empty(3, 4, device="ruda").T
    with layouts.LayoutCheck() as check:
        torch.ops.test_layouts.same(x)
    assert len(differences(check)) == 1


def test_elementwise_results_are_ordered_as_on_the_cpu():
    from ruda.core import Metadata
    from ruda.torch._layouts import elementwise_order

    chance = random.Random(0)
    for _ in range(300):
        shape = chance.choices([2, 3, 4], k=chance.randint(2, 5))
        a, b = (shuffled(chance, *(chance.choice([n, n, 1]) for n in shape)).expand(shape) for _ in range(2))
        order = elementwise_order(tuple(shape), *(Metadata(tuple(shape), x.stride()) for x in (a, b)))
        assert torch.empty_permuted(shape, order).stride() == (a + b).stride()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.ops.aten.threshold_backward(x, y, 0),
        lambda x, y: torch.copysign(x, y),
        lambda x, y: x[torch.tensor([1, 0], device=x.device)],
        lambda x, y: x[:, torch.tensor([[2], [0]], device=x.device)],
        lambda x, y: functional.pixel_unshuffle(x, 2),
        lambda x, y: functional.soft_margin_loss(x, y.detach(), reduction="none"),
        lambda x, y: (
            torch.ops.aten._scaled_dot_product_fused_attention_overrideable(x, y, y)[0]
            if x.device.type == "ruda"
            else functional.scaled_dot_product_attention(x, y, y)
        ),
    ],
)
def test_results_that_are_laid_out_anew_keep_their_values(function):
    x, y = torch.randn(2, 3, 4, 6).to(memory_format=torch.channels_last), torch.randn(2, 3, 4, 6)
    ours, theirs = ([each.requires_grad_() for each in side] for side in moved([x, y]))
    with layouts.LayoutCheck() as check:
        got, expected = function(*ours), function(*theirs)
        gradient, exact = (torch.autograd.grad(a, b[0], a)[0] for a, b in [(got, ours), (expected, theirs)])
    assert not differences(check)
    assert_near(got, expected)
    assert_near(gradient, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_a_repeated_operand_has_a_say_in_the_order_only_where_the_meta_kernel_casts_it(dtype):
    y = torch.ones(5, 4, dtype=dtype, device="ruda").T
    x = y[:1, :1].expand(4, 5)
    with layouts.LayoutCheck() as check:
        x.atan2(y), x / y, x.addcmul(y, y)
        if dtype.is_floating_point:
            x.lerp(y, 0.5), x.addcdiv(y, y)
    assert not differences(check)


def test_an_elementwise_result_is_written_in_its_order_at_once():
    from ruda.torch._tensors import runtime

    grad, x = torch.ones(3, 5, device="ruda"), torch.ones(5, 3, device="ruda").T
    before = runtime().stats().launches
    assert torch.ops.aten.threshold_backward(grad, x, 0).stride() == x.stride()
    assert runtime().stats().launches == before + 1


def test_nonzero_is_laid_out_as_on_the_cpu():
    x = torch.eye(3)
    torch.testing.assert_close(x.to("ruda").nonzero().cpu(), x.nonzero(), check_stride=True)


def test_nonzero_static_is_laid_out_as_its_meta_kernel_says():
    x = torch.eye(3).flip(0)
    with layouts.LayoutCheck() as check:
        found = x.to("ruda").nonzero_static(size=4)
    assert not differences(check)
    assert torch.equal(found.cpu(), x.nonzero_static(size=4))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_traced_convolution_stays_channels_last(is_dynamic):
    def tokens(layer, x):
        return layer(x).permute(0, 2, 3, 1).view(-1, 4)

    ours, theirs = (each.to(memory_format=torch.channels_last) for each in twins(nn.Conv2d(3, 4, 3)))
    x = torch.randn(2, 3, 6, 7)
    torch.compiler.reset()
    got = torch.compile(tokens, backend="aot_eager", fullgraph=True, dynamic=is_dynamic)(ours, x.to("ruda"))
    expected = tokens(theirs, x.double())
    assert_near(got, expected)
    torch.autograd.backward([got.square().sum(), expected.square().sum()])
    assert_near(ours.weight.grad, theirs.weight.grad)


def test_the_fake_tensors_of_other_devices_keep_their_strides():
    with FakeTensorMode():
        fake = torch.fft.fft(torch.empty(4, 6, dtype=torch.cfloat), dim=0)
    assert fake.stride() == torch.fft.fft(torch.zeros(4, 6, dtype=torch.cfloat), dim=0).stride()
