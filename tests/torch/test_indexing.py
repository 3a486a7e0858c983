"""Gathers and scatters on the device: their bounds, their long sums and their cost."""

import pytest
import torch
from torch.nn import functional

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]


def lines(x, index):
    return index.expand(len(x), -1)


def columns(x, index):
    return x.new_ones(len(x), len(index))


# Each picks columns of a matrix, or its elements.
PICKING = {
    "index": lambda x, i: x[:, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "embedding": lambda x, i: functional.embedding(i, x.T),
    "gather": lambda x, i: x.gather(1, lines(x, i)),
    "take": lambda x, i: x.take(i),
    "put_": lambda x, i: x.put_(i, x.new_ones(1)),
    "put_ transposed": lambda x, i: x.T.put_(i, x.new_ones(1), accumulate=True),
    "index_put_": lambda x, i: x.T.index_put_((i,), x.new_ones(())),
    "index_add": lambda x, i: x.index_add(1, i, columns(x, i)),
    "index_copy": lambda x, i: x.index_copy(1, i, columns(x, i)),
    "index_copy_": lambda x, i: x.index_copy_(1, i, columns(x, i)),
    "index_fill_": lambda x, i: x.index_fill_(1, i, 7),
    "index_reduce": lambda x, i: x.index_reduce(1, i, columns(x, i), "mean"),
    "scatter_": lambda x, i: x.scatter_(1, lines(x, i), 7),
    "scatter_add": lambda x, i: x.scatter_add(1, lines(x, i), columns(x, i)),
    "searchsorted": lambda x, i: torch.searchsorted(x[0, :1], x[0, :1], sorter=i),
}


def assert_refused(call):
    with pytest.raises(IndexError):
        (call().cpu(), torch.ruda.synchronize())


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", PICKING)
def test_an_index_is_refused_where_the_cpu_refuses_it(name):
    for place in (0, -1, 2, 3, -3, -4, 5, 6, -6, -7):
        x, index = torch.arange(6.0).view(2, 3), torch.tensor([place])
        ours = x.to("ruda"), index.to("ruda")
        try:
            expected = PICKING[name](x, index)
        except (IndexError, RuntimeError):
            assert_refused(lambda ours=ours: PICKING[name](*ours))
        else:
            assert torch.equal(PICKING[name](*ours).cpu(), expected)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", [name for name in PICKING if name.startswith(("index", "embedding"))])
def test_an_index_is_checked_while_another_axis_is_empty(name):
    x = torch.zeros(0, 3, device="ruda")
    assert not PICKING[name](x, torch.tensor([2], device="ruda")).cpu().numel()
    assert_refused(lambda: PICKING[name](x, torch.tensor([3], device="ruda")))


def rows(index, source):
    return index[:, None].expand_as(source)


WRITING = {
    "index_add_": lambda x, i, s: x.index_add_(0, i, s, alpha=2),
    "index_copy_": lambda x, i, s: x.index_copy_(0, i[:4], s[:4]),
    "index_fill_": lambda x, i, s: x.index_fill_(0, i, 3),
    "index_put_": lambda x, i, s: x.index_put_((i,), s, accumulate=True),
    "index_reduce_": lambda x, i, s: x.index_reduce_(0, i, s, "prod"),
    "scatter_": lambda x, i, s: x.scatter_(0, rows(i, s), 3),
    "scatter_add_": lambda x, i, s: x.scatter_add_(0, rows(i, s), s),
    "scatter_reduce_": lambda x, i, s: x.scatter_reduce_(0, rows(i, s).contiguous(), s, "mean", include_self=False),
    "put_": lambda x, i, s: x.T.put_(i, s[:, 0], accumulate=True),
    "masked_scatter_": lambda x, i, s: x.masked_scatter_(x.new_zeros(len(x), 1, dtype=bool).index_fill_(0, i, 1), s),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", WRITING)
def test_writing_a_few_rows_takes_memory_for_those_rows(name, dtype):
    index = torch.tensor([5, 19_999, 0, 77, 5, 1234, 77, 0])
    operands = torch.full((20_000, 128), 2, dtype=dtype), index, torch.randint(9, (8, 128)).to(dtype)
    ours = [each.to("ruda") for each in operands]
    torch.ruda.reset_peak_memory_stats()
    before = torch.ruda.memory_allocated()
    WRITING[name](*ours)
    assert torch.ruda.max_memory_allocated() - before < 2**18
    WRITING[name](*operands)
    assert torch.equal(ours[0].cpu(), operands[0])


SUMS = {
    "index_add": lambda x, i, s: x.index_add(0, i, s),
    "index_put": lambda x, i, s: x.index_put((i,), s, accumulate=True),
    "mean": lambda x, i, s: x.scatter_reduce(0, rows(i, s), s, "mean"),
    "embedding": lambda x, i, s: torch.ops.aten.embedding_dense_backward(s, i, len(x), -1, False),
    "embedding by frequency": lambda x, i, s: torch.ops.aten.embedding_dense_backward(s, i, len(x), -1, True),
    "padding": lambda x, i, s: torch.ops.aten.replication_pad1d_backward(s.T, x[:50_000].T, [0, len(s) - 50_000]),
}


@pytest.mark.parametrize("name", SUMS)
def test_long_sums_into_one_row_do_not_stall(name):
    x, index, source = torch.zeros(2**17, 2), torch.zeros(2**17, dtype=torch.int64), torch.full((2**17, 2), 0.1)
    found = SUMS[name](x.to("ruda"), index.to("ruda"), source.to("ruda")).cpu()
    torch.testing.assert_close(found.double(), SUMS[name](x.double(), index, source.double()), rtol=1e-6, atol=0)


HALF_STEPS = {
    "mean": lambda x, i: x.scatter_reduce(0, i, x, "mean"),
    "alpha": lambda x, i: (-x).index_add(0, i[:1], x[:1], alpha=2),
    "frequency": lambda x, i: torch.ops.aten.embedding_dense_backward(x[:, None], i, 1, -1, True),
    "padding": lambda x, i: torch.ops.aten.replication_pad2d_backward(
        torch.stack([x, -x], 1)[None], x[:1].view(1, 1, 1), [0, 1, 0, 3]
    ),
}


@pytest.mark.parametrize("name", HALF_STEPS)
def test_no_intermediate_is_a_half(name):
    x, index = torch.full((4,), 40_000.0), torch.zeros(4, dtype=torch.int64)
    found = HALF_STEPS[name](x.to("ruda", torch.float16), index.to("ruda"))
    assert torch.equal(found.cpu(), HALF_STEPS[name](x, index).half())


def test_a_number_must_fit_the_type_and_keeps_a_doubles_digits(runtime):
    index, small = torch.tensor([1], device="ruda"), torch.zeros(2, dtype=torch.uint8, device="ruda")
    calls = (
        lambda x, number: x.scatter(0, index, number),
        lambda x, number: x.index_fill(0, index, number),
        lambda x, number: x.index_add(0, index, x.new_ones(1), alpha=number),
        lambda x, number: functional.pad(x[:1], (0, 1), value=number),
    )
    for call in calls:
        if runtime.limits.float64:
            assert call(small.double(), 0.1).tolist() == [0, 0.1]
        with pytest.raises(RuntimeError, match="uint8"):
            call(small, 300)
