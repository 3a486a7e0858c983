"""The operators that the device reroutes, under Dynamo and AOTAutograd."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional

from tests.support.modules import assert_near

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_fallback")]
attention = functional.scaled_dot_product_attention


def split_heads(x):
    return x.unflatten(-1, (-1, 8)).transpose(1, 2)


def self_attention(x, **options):
    """As Hugging Face's models have it. The `view` fails for a result in another order."""
    query, key, value = split_heads(x), split_heads(x[..., :16] * 2), split_heads(x[..., 16:] * 3)
    return attention(query, key, value, enable_gqa=True, **options).transpose(1, 2).contiguous().view(x.shape)


def labels(x):
    return torch.arange(len(x), device=x.device)


# A function of a tensor of shape (batch, length, 32), and the fused kernels of its forward and backward passes.
CASES = {
    "attention": (lambda x: self_attention(x, is_causal=True), "attention"),
    "biased attention": (lambda x: self_attention(x, attn_mask=x[0, :, : x.shape[1]]), "attention"),
    "attention of matrices": (lambda x: attention(x[0], x[1], x[1]), "attention"),
    "cross_entropy": (lambda x: functional.cross_entropy(x[:, 0], labels(x)), "cross_entropy"),
    "layer_norm": (lambda x: functional.layer_norm(x, (32,)), "native_layer_norm"),
    "l1_loss": (lambda x: functional.l1_loss(x, x * 2), "smooth_l1_loss"),
    "products": (lambda x: functional.linear(x, x[0]) @ x, None),
    "batch_norm": (lambda x: functional.batch_norm(x, None, None, training=True), None),
    "distances": (lambda x: torch.cosine_similarity(x, x + 1, -1) + torch.pairwise_distance(x, x * 2), None),
    "vecdot": (lambda x: torch.linalg.vecdot(x, x[0]), None),
    "one_hot": (lambda x: x[:, 0] * functional.one_hot(labels(x), 32), None),
    "widened": (lambda x: functional.binary_cross_entropy_with_logits(x, x.detach().sigmoid()) + x.logsumexp(1), None),
}


def traced(function, **options):
    """The compiled function, and a list that gets the names of the operators of each of its graphs."""
    graphs = []

    def keep(module, inputs):
        graphs.append({getattr(node.target, "_opname", None) for node in module.graph.nodes})
        return make_boxed_func(module)

    torch.compiler.reset()
    return torch.compile(function, backend=aot_autograd(fw_compiler=keep), fullgraph=True, **options), graphs


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    result = function(x)
    return result, *torch.autograd.grad(result, x, result.detach().cos())


@pytest.mark.parametrize("name", CASES)
def test_one_pair_of_graphs_trains_at_any_size_with_the_fused_kernels(name):
    function, kernel = CASES[name]
    compiled, graphs = traced(function, dynamic=True)
    for shape in [(3, 5, 32), (6, 7, 32)]:
        x = torch.randn(shape)
        for got, expected in zip(
            with_gradient(compiled, x.to("ruda")), with_gradient(function, x.double()), strict=True
        ):
            assert_near(got, expected)
    forward, backward = graphs
    assert kernel is None or (kernel in forward and f"{kernel}_backward" in backward)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_is_fused_in_inference_and_joins_its_heads_without_a_copy(mode):
    (compiled, graphs), x = traced(self_attention), torch.randn(3, 5, 32)
    with mode():
        assert_near(compiled(x.to("ruda")), self_attention(x.double()))
        heads = split_heads(x.to("ruda"))
        assert attention(heads, heads, heads).transpose(1, 2).is_contiguous()
    assert "attention" in graphs[0]
    assert "clone" not in graphs[0]


def test_traced_attention_drops_what_eager_attention_does():
    def function(x):
        return self_attention(x, dropout_p=0.5)

    x, runs = torch.randn(3, 5, 32, device="ruda"), []
    for each in (function, traced(function)[0]):
        torch.manual_seed(1)
        runs.append([*with_gradient(each, x), *with_gradient(each, x)])
    torch.testing.assert_close(*runs)
    assert not torch.equal(runs[1][0], runs[1][2])


def test_atens_fused_attention_gives_the_log_of_each_sum_and_serves_transforms():
    x = torch.randn(3, 5, 32)
    ours, exact = split_heads(x.to("ruda")), split_heads(x.double())
    log_sums = torch.ops.aten._scaled_dot_product_fused_attention_overrideable(ours, ours, ours)[1]
    assert_near(log_sums, (exact @ exact.mT / 8**0.5).logsumexp(-1))
    gradient = torch.func.grad(lambda x: self_attention(x).square().sum())
    assert_near(gradient(x.to("ruda")), gradient(x.double()))
