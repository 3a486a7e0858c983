"""Operators that run on the host behave as if they had run on the device."""

import functools
import warnings

import pytest
import torch
from torch import distributions
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support.modules import assert_near

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:.*runs on the CPU")]
LIBRARY = torch.library.Library("cpu_only", "DEF")
extension = torch.ops.cpu_only


def cpu_kernel(schema, **options):
    """An extension's operator, which has only the CPU's kernel."""

    def register(function):
        def kernel(*args):
            assert all(x.is_cpu for x in args if torch.is_tensor(x))
            return function(*args)

        LIBRARY.impl(LIBRARY.define(schema, **options), kernel, "CPU")

    return register


@cpu_kernel("bump_then_sum(Tensor(a!) written, Tensor read) -> Tensor")
def bump_then_sum(written, read):
    written.add_(1)
    return read.sum()


@cpu_kernel("double_all(Tensor(a!)[] tensors) -> ()")
def double_all(tensors):
    for x in tensors:
        x.mul_(2)


cpu_kernel("undeclared_write(Tensor x) -> Tensor")(lambda x: x.neg_().clone())
cpu_kernel("odd_ones(Tensor(a) x) -> Tensor(a)")(lambda x: x[1::2])
cpu_kernel("square(Tensor x) -> Tensor")(lambda x: x @ x + torch.zeros(len(x)))
cpu_kernel("noisy(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])(torch.rand_like)
LIBRARY.define("nowhere(Tensor x) -> Tensor")


def on_both(function, *tensors):
    """The results agree, and so do the operands afterwards."""
    ours, theirs = [x.to("ruda") for x in tensors], [x.clone() for x in tensors]
    got, expected = function(*ours), function(*theirs)
    torch.testing.assert_close([got, *ours], [expected, *theirs], check_device=False, equal_nan=True)
    assert not torch.is_tensor(got) or got.device.type == "ruda"


def test_a_missing_operator_warns_once_at_the_callers_line():
    x = torch.rand(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_near(torch.special.bessel_y1(x.to("ruda")), torch.special.bessel_y1(x))
    assert [("special_bessel_y1" in str(each.message), each.filename) for each in caught] == [(True, __file__)]


def test_the_fallback_can_be_forbidden(monkeypatch):
    monkeypatch.setenv("RUDA_TORCH_FALLBACK", "0")
    with pytest.raises(NotImplementedError, match=r"aten::mode .* RUDA_TORCH_FALLBACK=0"):
        torch.mode(torch.ones(3, device="ruda"))
    with pytest.raises(RuntimeError, match="int64"):
        functional.avg_pool2d(torch.ones(1, 2, 2, dtype=torch.int64).to("ruda"), 2)


def test_an_operator_that_the_cpu_lacks_too_is_named():
    with pytest.raises(NotImplementedError, match="cpu_only::nowhere is not implemented on the ruda device, nor on"):
        extension.nowhere(torch.ones(1).to("ruda"))


WRITES = {
    "overlapping": lambda x: extension.bump_then_sum(x[0, 3:9], x[0, 6:]),
    "of another type": lambda x: extension.bump_then_sum(x[1, 1:], x.view(torch.int16)[1, 3:]),
    "one column": lambda x: extension.bump_then_sum(x[:, 1], torch.ones(2).to(x.device)),
    "a list": lambda x: extension.double_all([x[0], x[:2, :5], x[0]]),
    "undeclared": lambda x: extension.undeclared_write(x[2:4]),
    "through a view": lambda x: extension.odd_ones(x[1:, 3]).add_(1),
    "in place": lambda x: x[1, :8].nextafter_(x[0, :8]),
    "out is the input": lambda x: torch.special.airy_ai(x[0], out=x[0]),
    "out has gaps": lambda x: torch.special.airy_ai(x[0, :5], out=x[:, 7]),
    "out is resized": lambda x: torch.linalg.inv(x[:3, :3], out=x.new_empty(0)),
    "several outs": lambda x: tuple(torch.mode(x[:, :9].round(), out=(x[:, 10], x.new_empty(0).long()))),
    "a number for a tensor": lambda x: torch.special.chebyshev_polynomial_t(x[0], 3),
}


@pytest.mark.parametrize("name", WRITES)
def test_operands_alias_and_are_written_as_on_the_cpu(name):
    on_both(WRITES[name], torch.randn(5, 5000))


def test_a_write_counts_for_autograd_and_overlap_is_refused_as_on_the_cpu():
    x = torch.rand(4).to("ruda").requires_grad_().exp()
    torch.special.airy_ai(x.detach(), out=x.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.backward(x.detach())
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.special.airy_ai(x.detach()[1:], out=x.detach()[:-1])


def test_a_bad_value_does_not_get_through_the_host():
    ones = torch.ones(1, 2, 2, dtype=torch.int64).to("ruda")
    spoiled = ones // (ones - 1)
    for function in (torch.mode, lambda x: functional.avg_pool2d(x, 2)):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function(spoiled)
    torch.ruda.clear_errors()


def test_conjugated_views_are_read_and_written():
    a, b = torch.randn(2, 3, 3, dtype=torch.complex64)
    on_both(lambda a, b: torch.linalg.solve_triangular(a.mH, b.conj(), upper=True), a, b)
    on_both(lambda a, b: torch.linalg.solve_triangular(a, a, upper=True, out=b.conj()), a, b)
    on_both(lambda a: torch.linalg.svdvals(a.conj().imag), a)


def test_the_hosts_autocast_and_default_device_do_not_reach_the_kernel():
    x = torch.randn(3, 3)
    with torch.autocast("cpu"), torch.device("ruda"):
        got = extension.square(x.to("ruda"))
    assert_near(got, x @ x, 1e-6)


def test_a_half_type_that_the_cpu_lacks_is_computed_in_float32():
    x = torch.rand(6).bfloat16()
    assert torch.equal(torch.special.airy_ai(x.to("ruda")).cpu(), torch.special.airy_ai(x.float()).bfloat16())


def test_types_and_options_that_only_the_cpu_takes_go_there():
    image = torch.randint(-9, 9, (1, 2, 4, 4))
    on_both(lambda x: functional.conv2d(x, x[..., :2, :2]), image)
    on_both(lambda x: functional.max_pool2d(x, 2), image)
    on_both(lambda x: functional.silu(x, inplace=True), torch.randn(3, dtype=torch.complex64))
    on_both(lambda x: x.polygamma_(3), torch.rand(3))
    with pytest.raises(RuntimeError, match="on ruda: mat1 and mat2 must have the same dtype"):
        torch.ones(2, 2).to("ruda") @ torch.ones(2, 2).long().to("ruda")


# Each draws with a parameter of 3, and has this mean and this variance.
SAMPLERS = {
    "gamma": (lambda x: distributions.Gamma(x, x).rsample(), 1, 1 / 3),
    "beta": (lambda x: distributions.Beta(x, x).rsample(), 1 / 2, 1 / 28),
    "dirichlet": (lambda x: distributions.Dirichlet(x.view(-1, 4)).rsample().flatten(), 1 / 4, 3 / 208),
    "poisson": (torch.poisson, 3, 3),
    "binomial": (lambda x: torch.binomial(x, x / 6), 3 / 2, 3 / 4),
    "an extension's": (extension.noisy, 1 / 2, 1 / 12),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_follow_the_devices_generator_and_leave_the_cpus(name):
    (sample, mean, variance), x = SAMPLERS[name], torch.full((8000,), 3.0).to("ruda")
    hosts, first = torch.get_rng_state(), sample(x).cpu()
    state, second = torch.ruda.get_rng_state(), sample(x).cpu()
    assert torch.equal(torch.get_rng_state(), hosts)
    assert not torch.equal(first, second)
    torch.ruda.set_rng_state(state)
    assert torch.equal(sample(x).cpu(), second)
    torch.manual_seed(0)
    assert torch.equal(sample(x).cpu(), first)
    assert abs(first.mean() - mean) < 4 * (variance / len(x)) ** 0.5
    assert first.var() == pytest.approx(variance, rel=0.1)


@pytest.mark.parametrize("home", ["cpu", "ruda"])
def test_a_samplers_own_generator_decides(home):
    x, state = torch.full((50,), 3.0).to("ruda"), torch.ruda.get_rng_state()
    assert torch.equal(*(torch.poisson(x, torch.Generator(home).manual_seed(1)).cpu() for _ in range(2)))
    assert torch.equal(torch.ruda.get_rng_state(), state)


def test_checkpointed_and_compiled_samplers_draw_what_eager_ones_do():
    def function(x):
        return torch._standard_gamma(x * 2) * torch._standard_gamma(x) * x

    def step(function):
        torch.manual_seed(1)
        x = torch.full((8,), 3.0).to("ruda").requires_grad_()
        return (y := function(x)), *torch.autograd.grad(y, x, y.detach())

    expected = step(function)
    torch.testing.assert_close(step(functools.partial(checkpoint, function, use_reentrant=False)), expected)
    compiled = torch.compile(function, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(step(compiled), expected)
