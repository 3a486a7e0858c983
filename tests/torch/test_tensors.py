import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.support.modules import assert_near

pytestmark = pytest.mark.host


def same(got, expected):
    assert got.device.type == "ruda"
    assert got.stride() == expected.stride()
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.half, torch.cfloat])
def test_a_copy_comes_back_unchanged(dtype):
    x = (torch.rand(3, 5) * 9).to(dtype).T
    same(x.to("ruda"), x)


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: x.detach(),
    lambda x: x.diagonal()[None],
    lambda x: x.unfold(-1, 1, 2),
    lambda x: x.chunk(2, -1)[-1],
]


@given(st.lists(st.sampled_from(VIEWS), min_size=1, max_size=4))
def test_a_write_through_a_view_reaches_its_base(views):
    expected = torch.arange(120.0).view(4, 5, 6)
    got = expected.to("ruda")
    for x in (got, expected):
        for view in views:
            x = view(x)
        x.neg_()
    same(got, expected)


def test_views_follow_their_storage_when_it_grows():
    x = torch.arange(4.0, device="ruda")
    view = x[1:3]
    x.resize_(100)[2] = 7
    assert view.tolist() == [1, 7]


def test_a_storage_swaps_its_bytes():
    x = torch.tensor([1, 2], dtype=torch.int16, device="ruda")
    x.untyped_storage().byteswap(torch.int16)
    assert x.tolist() == [256, 512]


def test_printing_is_pytorchs():
    x = torch.randn(2, 3)
    assert repr(x.to("ruda")) == repr(x)[:-1] + ", device='ruda:0')"


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_duplicates_share_storage_with_each_other_and_not_with_the_originals(duplicate):
    x = torch.arange(6.0, device="ruda")
    whole, part = duplicate([x, x[2:4]])
    part.zero_()
    assert (whole.device, whole.tolist(), x.tolist()) == (x.device, [0, 1, 0, 0, 4, 5], [0, 1, 2, 3, 4, 5])


def test_a_checkpoint_moves_between_devices():
    layer = nn.BatchNorm1d(3).to("ruda")
    layer(torch.randn(4, 3, device="ruda"))
    host = saved_and_loaded(layer.state_dict(), map_location="cpu")
    restored = nn.BatchNorm1d(3, device="ruda")
    restored.load_state_dict(host)
    for state in (
        restored.state_dict(),
        saved_and_loaded(host, map_location="ruda"),
        pickle.loads(pickle.dumps(layer)).state_dict(),
    ):
        for name, x in state.items():
            same(x, host[name])


def test_a_module_keeps_its_parameters_and_their_ties_when_it_moves():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    weight = model[1].weight = model[0].weight
    for device in ("ruda", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight
        assert weight.device.type == device


def test_seeds_and_states_repeat_draws():
    def draw():
        return torch.rand(50, device="ruda").tolist()

    torch.manual_seed(3)
    first, state, second = draw(), torch.ruda.get_rng_state(), draw()
    torch.ruda.set_rng_state(state)
    assert draw() == second != first
    torch.manual_seed(3)
    assert draw() == first


@pytest.mark.parametrize(
    ("fill", "mean", "variance"),
    [
        (lambda x: x.uniform_(1, 4), 2.5, 0.75),
        (lambda x: x.normal_(1, 2), 1, 4),
        (lambda x: x.bernoulli_(0.2), 0.2, 0.16),
        (lambda x: x.exponential_(2), 0.5, 0.25),
        (lambda x: x.geometric_(0.5), 2, 2),
        (lambda x: x.random_(2, 5), 3, 2 / 3),
        (lambda x: nn.functional.dropout(x.fill_(1), 0.2), 1, 0.25),
        (lambda x: torch.multinomial(x.new_tensor([1, 0, 3]), len(x), True), 1.5, 0.75),
    ],
)
def test_draws_have_their_moments(fill, mean, variance):
    drawn = fill(torch.empty(100_000, device="ruda")).cpu().double()
    assert (float(drawn.mean()), float(drawn.var())) == pytest.approx((mean, variance), rel=0.03)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast_narrows_products_and_widens_losses(half):
    layer, x = nn.Linear(8, 4), torch.randn(5, 8)
    expected = layer(x).log_softmax(1)
    with torch.autocast("ruda", dtype=half):
        logits = layer.to("ruda")(x.to("ruda"))
        got = logits.log_softmax(1)
    got[:, 0].sum().backward()
    assert (logits.dtype, got.dtype, layer.weight.grad.dtype) == (half, torch.float32, torch.float32)
    assert_near(got, expected, 2e-2)


def test_it_is_pytorchs_accelerator():
    before = torch.ruda.memory_allocated()
    x = torch.empty(2**20, device=torch.accelerator.current_accelerator())
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() == torch.accelerator.memory_reserved() == before + x.nbytes


def test_a_loader_may_pin_memory():
    (batch,) = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=4, pin_memory=True)
    assert batch.to("ruda", non_blocking=True).tolist() == [0, 1, 2, 3]
