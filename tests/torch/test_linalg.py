"""Programs that need `torch.linalg`. None of them falls back to the CPU, which LAPACK does not count as."""

import logging

import pytest
import torch
from torch import distributions, nn

from tests.support.modules import assert_near, check_step, check_with_gradients, twins

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]


@pytest.fixture
def on_host(caplog):
    """A function that lists the operators that have run on the host."""
    caplog.set_level(logging.DEBUG, "ruda.host")
    return lambda: [each.args[0] for each in caplog.records if each.name == "ruda.host"]


def positive_definite(*shape):
    x = torch.randn(*shape, shape[-1])
    return x @ x.mT + torch.eye(shape[-1])


@pytest.mark.filterwarnings("error")
def test_a_factorisation_gives_no_warning(on_host):
    x = positive_definite(3)
    assert_near(torch.linalg.eigvalsh(x.to("ruda")), torch.linalg.eigvalsh(x))
    assert on_host() == ["aten::_linalg_eigh"]
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        torch.linalg.cholesky((-x).to("ruda"))


def test_triangular_solves_and_their_gradients_stay_on_the_device(on_host):
    a, b = positive_definite(2, 5), torch.randn(5, 5)
    check_with_gradients(lambda a, b: torch.linalg.solve_triangular(a, b, upper=True, left=False), a, b)
    assert not on_host()


def test_the_determinant_of_a_small_part_of_a_matrix_has_its_gradient():
    check_with_gradients(lambda x: torch.linalg.det(x[:, :4]), torch.randn(4, 10_000))


def test_autocast_solves_in_float32():
    a = positive_definite(4)
    with torch.autocast("ruda", torch.bfloat16):
        got = torch.linalg.solve(a.to("ruda"), a.bfloat16().to("ruda"))
    assert_near(got, torch.linalg.solve(a, a.bfloat16().float()))


def test_compiled_graphs_factorise_at_each_call():
    def function(a, b):
        return torch.linalg.solve_triangular(torch.linalg.cholesky(a * 2), b, upper=False).view(-1) * 2

    compiled = torch.compile(function, fullgraph=True)
    for _ in range(3):
        a, b = positive_definite(5), torch.randn(5, 5)
        assert_near(
            compiled(a.to("ruda"), b.to("ruda")), torch.linalg.solve(torch.linalg.cholesky(a * 2), b).flatten() * 2
        )


def test_multivariate_normal():
    mean, covariance, x = torch.randn(3), positive_definite(3), torch.randn(5, 3)
    check_with_gradients(lambda x, *given: distributions.MultivariateNormal(*given).log_prob(x), x, mean, covariance)
    drawn = distributions.MultivariateNormal(mean.to("ruda"), covariance.to("ruda")).sample((20_000,))
    assert (drawn.cpu().T.cov() - covariance).norm() < 0.05 * covariance.norm()


def test_orthogonal_initialisation():
    weight = nn.init.orthogonal_(torch.empty(4, 6, device="ruda"), gain=2).cpu()
    torch.testing.assert_close(weight @ weight.T, 4 * torch.eye(4))


def test_an_embedding_renormalises_the_rows_that_it_reads_on_the_device(on_host):
    (ours, theirs), ids = twins(nn.Embedding(6, 4, max_norm=1.5)), torch.tensor([[1, 4], [1, 0]], dtype=torch.int32)
    assert_near(ours(ids.to("ruda")), theirs(ids))
    assert_near(ours.weight, theirs.weight)
    assert not on_host()


@pytest.mark.parametrize("arguments", [(9,), (8, False), (9, True, 5.0), (1,), (0,)])
def test_kaiser_window(arguments):
    assert_near(torch.kaiser_window(*arguments, device="ruda"), torch.kaiser_window(*arguments))


@pytest.mark.filterwarnings("ignore")
def test_qwen3_5_trains_and_resizes_its_embeddings(on_host):
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    widths = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "intermediate_size": 16}
    layers = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(vocab_size=40, hidden_size=16, **heads, **widths, **layers))
    check_step(model, torch.randint(40, (2, 9)), use_cache=False)
    assert not on_host()

    old = model.get_input_embeddings().weight.detach().clone()
    new = model.to("ruda").resize_token_embeddings(44).weight
    assert_near(new[:40], old, 0)
    assert_near(new[40:], old.mean(0).expand(4, -1), 1e-2)


@pytest.mark.filterwarnings("ignore")
def test_diffusers_unipc_scheduler():
    from diffusers import UniPCMultistepScheduler

    def denoised(x):
        scheduler = UniPCMultistepScheduler(solver_order=3)
        scheduler.set_timesteps(6, x.device)
        for t in scheduler.timesteps:
            x = scheduler.step(x * 0.5, t, x).prev_sample
        return x

    x = torch.randn(1, 2, 4, 4)
    assert_near(denoised(x.to("ruda")), denoised(x))
