"""Operators that are made of several steps: their intermediates' precision and size, their ties, and their errors."""

import math

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]
MIB = 2**20


def with_gradients(function, *operands):
    """The results, and then the gradients of their sum in the operands that ask for one."""
    results = tree_leaves(function(*operands))
    leaves = [x for x in operands if x.requires_grad]
    return [*results, *(torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results]) if leaves else ())]


def on(device, operands, dtype=None):
    return [
        x.detach().to(device, dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad)
        for x in operands
    ]


def check(function, *operands, rtol=1e-5, atol=1e-6):
    """Against the CPU in float64."""
    expected = with_gradients(function, *on("cpu", operands, torch.float64))
    for ours, theirs in zip(with_gradients(function, *on("ruda", operands)), expected, strict=True):
        assert ours.dtype in (operands[0].dtype, torch.bool)
        torch.testing.assert_close(ours.cpu().to(theirs.dtype), theirs, rtol=rtol, atol=atol, equal_nan=True)


def half(value, *shape, grad=False):
    return torch.full(shape, value, dtype=torch.float16, requires_grad=grad)


def normal(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(shape)).to(dtype).requires_grad_()


def labels(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def spread(*shape):
    return normal(*shape, scale=200, dtype=torch.float16)


NARROWED = {
    "baddbmm": lambda: (
        lambda x, q: torch.baddbmm(x, q, q.mT, beta=0, alpha=0.125),
        half(math.nan, 1, 2, 2),
        half(40, 1, 2, 64),
    ),
    "large baddbmm": lambda: (lambda x, q: torch.baddbmm(x, q, q.mT, alpha=0.125), half(8, 600), half(40, 1, 600, 64)),
    "large addmv": lambda: (
        lambda x, q: torch.addmv(x, q, q[0], beta=0, alpha=0.25),
        half(math.nan),
        half(200, 300000, 2),
    ),
    "addmm": lambda: (lambda x, q: torch.addmm(x, q, q.T, beta=2), half(-50000, 2, 2), half(40, 2, 64)),
    "addmv": lambda: (lambda x, q: torch.addmv(x, q, q[0], alpha=0.25), half(1, 2), half(40, 2, 64)),
    "addbmm": lambda: (lambda x, q: torch.addbmm(x, q, q.mT, alpha=0.125), half(1, 2, 2), half(40, 3, 2, 64)),
    "addr": lambda: (lambda x, v: torch.addr(x, v, v, beta=0, alpha=0.125), half(math.nan, 2, 2), half(400, 2)),
    "bilinear": lambda: (functional.bilinear, half(300, 2, 3), half(1e-3, 2, 3), half(300, 2, 3, 3)),
    "nll_loss": lambda: (functional.nll_loss, half(-2, 70000, 2, grad=True), labels(70000)),
    "cross_entropy": lambda: (
        functional.cross_entropy,
        torch.tensor([[-6e4, 6e4], [0, 1], [1, 0]]).half().requires_grad_(),
        labels(3),
    ),
    "smoothed cross_entropy": lambda: (
        lambda x, target: functional.cross_entropy(x, target, label_smoothing=0.1),
        half(0, 2, 10000),
        labels(2),
    ),
    "multi_margin_loss": lambda: (
        lambda x, target: functional.multi_margin_loss(x, target, 2, 260),
        half(0, 3, 2, grad=True),
        labels(3),
    ),
    "l1_loss": lambda: (functional.l1_loss, torch.tensor([6e4, 0]).half(), torch.tensor([-6e4, 0]).half()),
    "soft_margin_loss": lambda: (functional.soft_margin_loss, half(20, 3, grad=True), half(-1, 3)),
    "embedding_bag": lambda: (lambda w, i: functional.embedding_bag(i, w), half(30000, 2, 3), labels(2, 5)),
    "cdist": lambda: (torch.cdist, spread(3, 20), spread(4, 20)),
    "cdist by a product": lambda: (torch.cdist, spread(30, 20).detach(), spread(4, 20).detach()),
    "pdist": lambda: (lambda x: functional.pdist(x, math.inf), spread(4, 20)),
    "vecdot": lambda: (lambda v: torch.linalg.vecdot(v, v.abs()), torch.tensor([[300, -299]]).half()),
    "logsumexp": lambda: (lambda x: x.logsumexp(0), half(4000, 4, grad=True)),
    "logcumsumexp": lambda: (lambda x: x.logcumsumexp(0), half(1000, 4, grad=True)),
    "prod": lambda: (torch.prod, torch.tensor([1e-4, 1e-4, 0.1]).half().requires_grad_()),
    "atan2": lambda: (torch.atan2, half(300, 2, grad=True), half(200, 2, grad=True)),
    "cov": lambda: (torch.cov, half(30000, 2, 5)),
}


@pytest.mark.parametrize("name", NARROWED)
def test_half_results_are_rounded_once(name):
    check(*NARROWED[name](), rtol=2**-11 + 1e-5, atol=2**-24)


@pytest.mark.parametrize(("name", "parts"), [("lstm", 4), ("gru", 3)])
def test_a_recurrent_cells_gates_keep_a_small_bias_beside_large_terms(name, parts):
    def cell(x, state, weight, bias):
        arguments = x, [state, state] if name == "lstm" else state, weight, -2 * weight, bias, 0 * bias
        return getattr(torch, f"{name}_cell")(*arguments)

    check(cell, half(1, 1, 1), half(0.5, 1, 1), half(2048, parts, 1), half(0.5, parts, grad=True), rtol=1e-3)


def test_a_scaled_half_product_compiles_once_for_all_scales():
    from ruda.torch._tensors import runtime

    q = half(40, 1, 600, 64).to("ruda")
    torch.baddbmm(q[..., :1], q, q.mT, beta=0, alpha=0.125)
    before = runtime().stats().compiles
    result = torch.baddbmm(q[..., :1], q, q.mT, beta=0, alpha=0.25)
    assert (runtime().stats().compiles, result.cpu().unique().tolist()) == (before, [25600])


def bag(mode):
    return lambda table, indices, *weights: functional.embedding_bag(
        indices, table, mode=mode, per_sample_weights=weights[0] if weights else None
    )


def integers(high, *shape):
    return torch.randint(high, shape)


LARGE = {
    "cdist": lambda: (lambda a, b: torch.cdist(a, b, 1), normal(500, 128), normal(500, 128)),
    "pdist": lambda: (functional.pdist, normal(800, 64)),
    "integer mm": lambda: (torch.mm, integers(2**62, 250, 250), integers(2**62, 250, 250)),
    "addbmm": lambda: (torch.addbmm, torch.randn(512, 512), torch.randn(128, 512, 4), torch.randn(128, 4, 512)),
    "multilabel_margin_loss": lambda: (functional.multilabel_margin_loss, normal(32, 1000), integers(50, 32, 1000) - 1),
    "weighted embedding_bag": lambda: (bag("sum"), normal(99, 250), integers(99, 100, 1000), normal(100, 1000)),
    "mean embedding_bag": lambda: (bag("mean"), normal(99, 250), integers(99, 100, 1000)),
    "max embedding_bag": lambda: (bag("max"), normal(99, 250), integers(99, 100, 1000)),
    "cosine_similarity": lambda: (
        lambda a, b: functional.cosine_similarity(a, b, -1),
        normal(300, 1, 128),
        normal(300, 128),
    ),
    "pairwise_distance": lambda: (functional.pairwise_distance, normal(300, 1, 128), normal(300, 128)),
    "isin of a few": lambda: (torch.isin, integers(500, 2**21), integers(500, 64)),
    "tril": lambda: (torch.tril, integers(2, 4000, 4000).bool()),
    "roll": lambda: (lambda x: x.roll(5), integers(2, 2**23).bool()),
    "logspace": lambda: (lambda x: torch.logspace(0, 1, 2**22, device=x.device, dtype=x.dtype), torch.ones(0)),
}


@pytest.mark.parametrize("name", LARGE)
def test_scratch_does_not_outgrow_the_operands_and_results(name):
    function, *operands = LARGE[name]()
    ours, before = on("ruda", operands), torch.ruda.memory_allocated()
    torch.ruda.reset_peak_memory_stats()
    results = with_gradients(function, *ours)
    assert torch.ruda.max_memory_allocated() - before <= sum(x.nbytes for x in (*ours, *results)) + 64 * MIB
    for got, expected in zip(results, with_gradients(function, *on("cpu", operands, torch.float64)), strict=True):
        allowed = 1e-4 * float(expected.detach().abs().max()) if expected.is_floating_point() else 0
        torch.testing.assert_close(got.cpu().to(expected.dtype), expected, rtol=0, atol=allowed)


def test_a_fold_of_very_many_terms_goes_in_parts(monkeypatch):
    monkeypatch.setattr("ruda.torch._folds._MOST_TERMS", 100)
    check(lambda a, b: torch.cdist(a, b, 1), normal(7, 20), normal(9, 20))


@pytest.mark.parametrize("p", [0, 0.5, 2, 3, math.inf])
def test_distances_of_near_equal_and_tied_points_are_the_cpus(p):
    a = (1000 + integers(3, 3, 20) / 1024).requires_grad_()
    check(lambda a, b: torch.cdist(a, b, p), a, torch.cat([a[:1], a + integers(2, 3, 20) / 1024]).detach(), atol=1e-4)


def test_the_first_of_tied_rows_gets_the_gradient_of_a_bags_maximum():
    table = torch.ones(2, 1, device="ruda", requires_grad=True)
    bag("max")(table, torch.tensor([[0, 1]], device="ruda")).sum().backward()
    assert table.grad.tolist() == [[1], [0]]


def test_an_infinite_gradient_of_nll_loss_reaches_only_the_target():
    check(lambda x, target: functional.nll_loss(x, target) * math.inf, normal(2, 3), labels(2))


def test_nearest_neighbours_keep_large_integers():
    x = torch.tensor([[[2**40 + 1, 2**24 + 1]]], device="ruda")
    assert functional.interpolate(x, 4).tolist() == [[[2**40 + 1] * 2 + [2**24 + 1] * 2]]


def test_a_bad_unpooling_index_cannot_reach_another_plane():
    x, indices = torch.ones(1, 2, 1, 1, device="ruda"), torch.tensor([5, 0], device="ruda").view(1, 2, 1, 1)
    with pytest.raises(RuntimeError, match=r"max_unpool2d.*less than 4"):
        functional.max_unpool2d(x, indices, 2).cpu()


def offsets(*starts):
    return lambda x, i: functional.embedding_bag(0 * i, x, torch.tensor(starts, device=x.device), mode="sum")


def test_offsets_must_not_decrease():
    with pytest.raises(RuntimeError, match="never decrease"):
        offsets(0, 2, 1)(torch.ones(2, 2, device="ruda"), labels(2).to("ruda")).cpu()


BAD = {
    "binary_cross_entropy of 1.5": lambda x, i: functional.binary_cross_entropy(x + 1, x),
    "binary_cross_entropy of a target": lambda x, i: functional.binary_cross_entropy(x, -x),
    "nll_loss": lambda x, i: functional.nll_loss(x, i),
    "multi_margin_loss": lambda x, i: functional.multi_margin_loss(x, i),
    "multilabel_margin_loss": lambda x, i: functional.multilabel_margin_loss(x, torch.stack([i, i - 1], 1)),
    "embedding": lambda x, i: functional.embedding(i, x),
    "embedding_bag of an index": lambda x, i: functional.embedding_bag(i[None], x),
    "embedding_bag from offset 1": offsets(1),
    "embedding_bag past the end": offsets(0, 3),
    "one_hot": lambda x, i: functional.one_hot(i, 2),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_raises_the_cpus_error_at_every_read_and_names_the_operator(name):
    x, indices = torch.full((2, 2), 0.5), torch.tensor([0, -1])
    with pytest.raises((RuntimeError, IndexError)) as expected:
        BAD[name](x, indices)
    result = BAD[name](x.to("ruda"), indices.to("ruda"))
    for _ in range(2):
        with pytest.raises(expected.type, match=name.split()[0]):
            result.cpu()


@pytest.mark.parametrize("make", [torch.tril_indices, torch.triu_indices])
def test_a_triangles_indices_need_no_dtype(make):
    torch.testing.assert_close(make(3, 4, device="ruda").cpu(), make(3, 4))


@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
def test_a_quantile_must_be_from_zero_to_one(quantile):
    x = normal(2, 5)
    check(lambda x, q: quantile(x, q, 1, keepdim=True), x, torch.tensor([0, 0.3, 1], requires_grad=True))
    spoiled = quantile(*on("ruda", [x, torch.tensor([-0.01])]))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"^aten\.{quantile.__name__}\..*in the range"):
            spoiled.cpu()


@pytest.mark.parametrize(
    "function", [lambda x: functional.pairwise_distance(x, -x), torch.trapezoid, lambda x: 2 * x.nanmean(1)]
)
def test_a_composition_that_ends_in_a_sum_is_float32_under_autocast(function):
    x = half(60000, 2, 5)
    with torch.autocast("ruda"):
        result = function(x.to("ruda"))
    torch.testing.assert_close(result.cpu(), function(x.float()))


@pytest.mark.parametrize(
    "function", [torch.cdist, torch.linalg.cross, lambda a, b: a.index_copy(0, torch.arange(2, device=a.device), b)]
)
def test_autocast_joins_mixed_operands(function):
    a, b = torch.tensor([[1.0, 2, 3], [4, 5, 7]]), torch.tensor([[0.5, -1, 2], [3, 0, 1]])
    with torch.autocast("ruda"):
        result = function(a.to("ruda"), b.half().to("ruda"))
    torch.testing.assert_close(result.cpu(), function(a, b))
