"""Operators on lists of tensors, beside the CPU's."""

import math

import pytest
import torch
from torch import nn, optim

pytestmark = pytest.mark.host
SHAPES = [(3, 5), (), (2**14 + 37,), (1,), (2, 3, 2, 2), (17,)]


def tensors(device, seed, dtype=torch.float32):
    """Among them are a channels-last one and one at an odd offset."""
    generator = torch.Generator().manual_seed(seed)
    *first, image, last = [(torch.rand(x, generator=generator) + 0.5).to(device, dtype) for x in SHAPES]
    return [*first, image.contiguous(memory_format=torch.channels_last), last[1:]]


def on_host(results):
    return [x.cpu() for x in results]


def launches(runtime, call):
    before = runtime.stats().launches
    call()
    return runtime.stats().launches - before


CALLS = {
    "add_": lambda x, y, n: torch._foreach_add_(x, y, alpha=n),
    "sub": lambda x, y, n: torch._foreach_sub(x, n),
    "mul_": lambda x, y, n: torch._foreach_mul_(x, y[1]),
    "div_": lambda x, y, n: torch._foreach_div_(x, [n + 1 + i for i in range(len(x))]),
    "addcmul_": lambda x, y, n: torch._foreach_addcmul_(x, y, y, n),
    "lerp_": lambda x, y, n: torch._foreach_lerp_(x, y, n),
    "sqrt": lambda x, y, n: torch._foreach_sqrt(x),
    "clamp_min_": lambda x, y, n: torch._foreach_clamp_min_(x, n),
    "pow": lambda x, y, n: torch._foreach_pow(x, min(2 * n, 2)),
    "zero_": lambda x, y, n: torch._foreach_zero_(x),
    "copy_": lambda x, y, n: torch._foreach_copy_(x, y),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_is_one_launch_whatever_its_numbers(name, runtime):
    for number in (0.25, 0.75, 1, 0.0, 7e4 if name != "clamp_min_" else 2):
        found = {}
        for device in ("cpu", "ruda"):
            x, y = tensors(device, 0), tensors(device, 1)
            before, version = runtime.stats().launches, x[0]._version
            results = CALLS[name](x, y, number)
            found[device] = x if name.endswith("_") else results
            assert (x[0]._version > version) == name.endswith("_")
        assert runtime.stats().launches - before == 1
        torch.testing.assert_close(on_host(found["ruda"]), list(found["cpu"]))
        assert found["ruda"][4].stride() == found["cpu"][4].stride()


def unusual(device):
    x, y = tensors(device, 0), tensors(device, 1)
    return {
        "the same tensor twice": ([x[0], x[0]], [y[0], y[0]]),
        "rows that depend on each other": ([x[0], y[0]], [y[0], x[0]]),
        "overlapping views": ([x[2][:9], x[2][4:13]], [y[2][:9], y[2][:9]]),
        "views of one buffer": (list(x[2][:20].split(5)), list(x[2][20:40].split(5))),
        "gaps and other layouts": ([x[0][:, ::2], x[4], x[5]], [y[0][:, :3], y[4].contiguous(), y[5]]),
        "an empty tensor": ([x[0][:0], x[5]], [y[0][:0], y[5]]),
        "broadcasting": ([x[0]], [y[3]]),
        "integers": ([x[0].int()], [y[0].int() + 2]),
        "two types": ([x[0].bfloat16(), x[5]], [y[0].bfloat16(), y[5]]),
    }


@pytest.mark.parametrize("case", range(9))
def test_unusual_lists_are_as_on_the_cpu(case):
    for _ in range(3):
        (x, y), (expected, other) = ([*unusual(device).values()][case] for device in ("ruda", "cpu"))
        torch._foreach_add_(x, y, alpha=2)
        torch._foreach_add_(expected, other, alpha=2)
        torch.testing.assert_close(on_host(x), expected)


def test_bad_lists_are_refused():
    x = tensors("ruda", 0)
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_(x, x[:2])
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_(x, tensors("cpu", 0))
    with pytest.raises(RuntimeError, match="at least one tensor"):
        torch._foreach_sqrt_([])
    options = {"weight_decay": 0, "momentum": 0.5, "lr": 1, "dampening": 0}
    flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    with pytest.raises(RuntimeError, match="must have one shape"):
        torch._fused_sgd_(x[:1], [x[0].clone()], [x[0][:1].clone()], **options, **flags)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_norms_keep_their_range(order):
    x = tensors("cpu", 0)
    x += [x[0] * 1e30, x[0] * 1e-30, x[0] * 0, x[0][:, ::2], torch.tensor([1e30, math.nan]), torch.tensor([-math.inf])]
    expected = [torch.linalg.vector_norm(each.double(), order).float() for each in x]
    on_device = [each.to("ruda") for each in x]
    on_device[9] = on_device[0][:, ::2]
    for _ in range(3):
        got = on_host(torch._foreach_norm(on_device, order))
        torch.testing.assert_close(got, expected, rtol=2e-6, atol=0, equal_nan=True)


def parameters(device, count):
    generator = torch.Generator().manual_seed(count)
    found = [nn.Parameter(torch.randn(i % 7 + 2, 3 + count % 5, generator=generator).to(device)) for i in range(count)]
    for p in found:
        p.grad = torch.randn(p.shape, generator=generator).to(device)
    return found


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_adamw_over_200_parameters_takes_few_launches_and_other_models_no_compile(options, runtime):
    for count in (200, 10, 61):
        ours, theirs = parameters("ruda", count), parameters("cpu", count)
        optimizer, reference = optim.AdamW(ours, **options), optim.AdamW(theirs)
        kernels, gradients = len(runtime._programs), (ours[1].grad, theirs[1].grad)
        for step in range(4):
            for each, model, gradient in zip((optimizer, reference), (ours, theirs), gradients, strict=True):
                each.param_groups[0]["lr"] = 0.1 / (step + 1)
                # One parameter's count of steps falls behind.
                model[1].grad = None if step == 2 else gradient
            reference.step()
            assert launches(runtime, optimizer.step) <= 20 or not step  # The first fills the state with zeros.
        torch.testing.assert_close(on_host(ours), theirs)
        assert count == 200 or len(runtime._programs) == kernels
        assert optimizer.state[ours[0]]["step"].is_cpu != ("fused" in options)


def test_adam_takes_counts_of_steps_from_the_device_and_the_host_at_once():
    """As when a program has moved the state, and another parameter then gets its first gradient."""
    models = parameters("ruda", 10), parameters("cpu", 10)
    for model in models:
        optimizer = optim.AdamW(model[:9], lr=0.1)
        optimizer.step()
        optimizer.state[model[0]]["step"] = torch.ones((), device=model[0].device)
        optimizer.param_groups[0]["params"].append(model[9])
        optimizer.step()
    torch.testing.assert_close(on_host(models[0]), models[1])


def test_gradients_are_clipped_and_unscaled_together(runtime):
    ours, theirs = parameters("ruda", 200), parameters("cpu", 200)
    for limit in (30.0, 20.0, 10.0):
        expected, before = nn.utils.clip_grad_norm_(theirs, limit), runtime.stats().launches
        torch.testing.assert_close(nn.utils.clip_grad_norm_(ours, limit).cpu(), expected)
        assert runtime.stats().launches - before < 45
    for bad in (1.0, math.inf, 2.0, math.nan):
        found = {}
        for device, model in {"cpu": theirs, "ruda": ours}.items():
            model[150].grad[1, 2] = bad
            found[device], half = torch.zeros(1, device=device), torch.full((), 0.5, device=device)
            before = runtime.stats().launches
            torch._amp_foreach_non_finite_check_and_unscale_([p.grad for p in model], found[device], half)
        assert runtime.stats().launches - before < 10
        assert found["ruda"].item() == found["cpu"].item() == (not math.isfinite(bad))
        torch.testing.assert_close([p.grad.cpu() for p in ours], [p.grad for p in theirs], equal_nan=True)
