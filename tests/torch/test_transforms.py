"""`torch.func`, forward mode, second derivatives and `torch.jit.trace`, through the operators that the device fuses."""

import io

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.modules import assert_near, twins

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_fallback")]
attention = functional.scaled_dot_product_attention


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * x))).tangent


def second_derivative(function, x):
    (first,) = torch.autograd.grad(loss(function)(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first, x, first.detach())[0]


def loss(function):
    return lambda x: ((y := function(x)) * y).sum()


def labels(x):
    return torch.tensor([3, -100, 0, 1]).to(x.device)


FUNCTIONS = {
    "attention": lambda x: attention(x[None], x[None], x[None], is_causal=True),
    "cross_entropy": lambda x: functional.cross_entropy(x[0], labels(x)),
}
TRANSFORMS = {
    "vmap of grad": lambda function, x: func.vmap(func.grad(loss(function)))(torch.stack([x, x * x])),
    "jvp": lambda function, x: func.jvp(function, (x,), (x * x,))[1],
    "forward mode": tangent,
    "vectorized jacobian": lambda function, x: jacobian(lambda x: function(x).flatten()[-2:], x, vectorize=True),
    "jacrev": lambda function, x: func.jacrev(lambda x: function(x).flatten()[-2:])(x),
    "grad of grad": lambda function, x: func.grad(loss(func.grad(loss(function))))(x),
    "backward of grad": lambda f, x: torch.autograd.grad(loss(func.grad(loss(f)))(x.requires_grad_()), x)[0],
    "second derivative": second_derivative,
}


def check(transform, function):
    x = torch.randn(2, 4, 4)
    with sdpa_kernel(SDPBackend.MATH):
        expected = transform(function, x.double())
    assert_near(transform(function, x.to("ruda")), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_agree_with_the_cpu(transform, name):
    check(TRANSFORMS[transform], FUNCTIONS[name])


@pytest.mark.parametrize("transform", ["vmap of grad", "second derivative"])
def test_attention_with_shared_keys_and_a_learned_bias(transform):
    def function(x):
        shared = torch.arange(16.0).sin().view(1, 4, 4).to(x)
        return attention(x, shared, x[:1], x[1], scale=0.3)

    check(TRANSFORMS[transform], function)


def test_per_sample_gradients_store_no_matrix_of_scores():
    x = torch.randn(2, 1, 2, 1024, 4).to("ruda")
    before = torch.ruda.memory_allocated()
    torch.ruda.reset_peak_memory_stats()
    func.vmap(func.grad(loss(lambda x: attention(x, x, x, is_causal=True))))(x)
    assert torch.ruda.max_memory_allocated() - before < 4 * 1024 * 1024


def test_the_second_derivative_drops_what_the_forward_pass_dropped():
    """The gradient is linear in the output's, with the transposed Jacobian. The output is linear in the values."""
    x, value, direction, grad = torch.randn(4, 1, 2, 4, 4).to("ruda")
    torch.manual_seed(1)
    output = attention(x, x, value.requires_grad_(), dropout_p=0.5)
    (first,) = torch.autograd.grad(output, value, grad.requires_grad_(), create_graph=True)
    torch.manual_seed(1)
    assert_near(torch.autograd.grad(first, grad, direction)[0], attention(x, x, direction, dropout_p=0.5).cpu())


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells_have_forward_derivatives(kind):
    def two_steps(cell):
        return lambda x: cell(x[1], cell(x[0]))[0]

    (ours, theirs), x = twins(kind(4, 4)), torch.randn(2, 4, 4)
    assert_near(tangent(two_steps(ours), x.to("ruda")), tangent(two_steps(theirs), x.double()))


def test_a_traced_convolution_is_saved_and_trains_at_another_size():
    ours, theirs = twins(nn.Conv2d(4, 3, 3))
    torch.jit.save(torch.jit.trace(ours, torch.randn(2, 4, 6, 7).to("ruda")), file := io.BytesIO())
    traced, x = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(3, 4, 6, 7)
    got, expected = traced(x.to("ruda")), theirs(x.double())
    assert_near(got, expected)
    torch.autograd.backward([got, expected], [got.detach(), expected.detach()])
    assert_near(traced.weight.grad, theirs.weight.grad)


def test_deformable_convolution_is_mapped_traced_and_compiled():
    from ruda.torch import deform_conv2d

    x, weight, offset = torch.randn(2, 2, 4, 6, 7), torch.randn(3, 4, 3, 3), torch.zeros(2, 18, 4, 5).to("ruda")

    def ours(x, weight):
        return deform_conv2d(x, offset, weight)

    def per_sample(function, *operands):
        return func.vmap(func.grad(lambda x, weight: (function(x, weight) ** 2).sum(), 1), (0, None))(*operands)

    on_device = x.to("ruda"), weight.to("ruda")
    assert_near(per_sample(ours, *on_device), per_sample(functional.conv2d, x, weight))
    traced = torch.jit.trace(ours, (on_device[0][0], on_device[1]))
    for function in (traced, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_near(function(on_device[0][1], on_device[1].requires_grad_()), functional.conv2d(x[1], weight))
