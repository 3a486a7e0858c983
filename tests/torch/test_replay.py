"""Later calls with the same metadata run a recorded plan. They must do what the first does, and what the CPU does."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from ruda.kernels import get_runtime
from ruda.kernels.plan import plans

pytestmark = pytest.mark.host
CALLS = 4


def agree(function, *operands):
    """The results and the operands, each time on new values."""
    for _ in range(CALLS):
        theirs = [x[torch.randperm(len(x))] for x in operands]
        ours = [x.to("ruda") for x in theirs]
        got, expected = function(*ours), function(*theirs)
        torch.testing.assert_close((got, ours), (expected, theirs), check_device=False, equal_nan=True)


def python_calls(function):
    """The files of the Python functions that a call enters."""
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, b: x * x,
        lambda x, w, b: x.detach().add_(b.detach(), alpha=0.5),
        functional.linear,
        lambda x, w, b: functional.layer_norm(x, (4,), b, b),
        lambda x, w, b: functional.batch_norm(x.view(2, 4, 3), b.detach(), b.detach(), b, b),
        lambda x, w, b: torch.cat((x, x), -1),
        lambda x, w, b: functional.pad(x, (1, 2)),
        lambda x, w, b: functional.hardtanh(x),
        lambda x, w, b: torch.addmm(w, w, w, alpha=2, beta=3),
        lambda x, w, b: x.mT.contiguous(),
    ],
)
def test_a_warm_call_is_one_launch_and_runs_no_kernel_of_python(call, mode):
    operands = [torch.rand(shape).to("ruda").requires_grad_() for shape in [(2, 3, 4), (4, 4), (4,)]]
    with mode():
        first, _, _ = (call(*operands).cpu() for _ in range(3))
        launches = get_runtime().stats().launches
        files = python_calls(lambda: call(*operands))
        assert get_runtime().stats().launches == launches + 1
        assert not [name for name in files if name.endswith(("operator.py", "_dispatch.py"))]
        assert call(*operands).stride() == first.stride()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i, j: x[i : i + 40] * x[j : j + 40],
        lambda x, i, j: x[i : i + 40].add_(x[j : j + 40].clone()),
        lambda x, i, j: torch.cat([x[i : i + 40], x[j : j + 40].flip(0)]),
        lambda x, i, j: torch.sin(x[i : i + 8], out=x[j + 100 : j + 108]),
        lambda x, i, j: x[i : i + 8].view(torch.int32) + x[j : j + 8].view(torch.int16)[::2],
        lambda x, i, j: torch.view_as_complex(x[2 * i : 2 * i + 8].view(4, 2)).conj() * x[j : j + 4],
    ],
)
def test_views_of_one_storage_at_any_offsets(call):
    for i, j in [(0, 0), (16, 16), (0, 16), (32, 48), (48, 32), (3, 19), (35, 19), (64, 0)]:
        agree(lambda x, i=i, j=j: call(x, i, j), torch.randn(200))


def test_a_plan_for_separate_operands_is_not_used_for_overlapping_ones():
    agree(lambda x, y: x[16:].copy_(y[:-16]), torch.randn(5000), torch.randn(5000))
    for _ in range(CALLS):
        x = torch.arange(5000.0).to("ruda")
        x[16:].copy_(x[:-16])
        assert torch.equal(x[16:].cpu(), torch.arange(4984.0))


def test_a_plan_for_one_operand_twice_is_not_used_for_two():
    agree(lambda x: x - x, torch.randn(7))
    agree(lambda x, y: x - y, torch.randn(7), torch.randn(7))


def test_conjugated_and_negated_views_are_told_apart():
    z = torch.randn(3, 3, dtype=torch.cfloat)
    for call in (lambda z: z @ z, lambda z: z.conj() @ z, lambda z: z.imag.clone(), lambda z: z.conj().imag.clone()):
        agree(call, z)


@pytest.mark.parametrize("size", [0, 6])
def test_out_is_resized_each_time(size):
    def call(x):
        out = x.new_empty(size)
        assert torch.exp(x, out=out) is out
        return out

    agree(call, torch.randn(6))


def test_a_storage_that_has_been_freed_is_an_error_and_one_that_has_grown_is_followed():
    x = torch.ones(9, device="ruda")
    for _ in range(CALLS):
        x.neg()
    x.resize_(900).fill_(2).resize_(9)
    assert x.neg().tolist() == [-2] * 9
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to nothing"):
        x.neg()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: x * n,
        lambda x, n: x.div_(n),
        lambda x, n: n - x,
        lambda x, n: x.add(2.5, alpha=n),
        lambda x, n: x.sub(x.flip(0), alpha=n),
        lambda x, n: x.lerp_(x.flip(0), n),
        lambda x, n: x.addcdiv_(x, x.flip(0), value=n),
        lambda x, n: x.clamp(max=n),
        lambda x, n: 1 / x.fill_(n),
    ],
)
def test_each_call_has_its_own_numbers(call):
    for number in (0.25, 0.75, 1.0, 1, -1.0, 0.0, -0.0, 3, 1e30, 2.5):
        agree(lambda x, number=number: call(x, number), torch.tensor([1.0, 2.0, -4.0]))


def test_numbers_that_keep_changing_do_not_fill_the_cache():
    x = torch.ones(3, device="ruda")

    def step(number):
        for _ in range(CALLS):
            x.clamp(max=number)
        x.mul(number)

    for number in range(2, 40):
        step(number / 7 + 1)
    count = len(plans)
    for number in range(40, 80):
        step(number / 7)
    assert len(plans) == count
    assert not [name for name in python_calls(lambda: x.mul(0.123)) if name.endswith("operator.py")]


def test_the_default_dtype_is_followed():
    x = torch.arange(1, 4, device="ruda")
    try:
        for dtype in (torch.float32, torch.float16, torch.float32):
            torch.set_default_dtype(dtype)
            results = [y for _ in range(CALLS) for y in (x.sqrt(), x * 0.5, torch.empty(2, device="ruda"))]
            assert {y.dtype for y in results} == {dtype}
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_reads_or_uploads_or_draws_is_not_replayed():
    agree(lambda x: x[:4].nonzero(), torch.arange(9) % 2)
    for number in range(CALLS):
        assert (torch.ones(2, device="ruda") * torch.tensor(number)).tolist() == [number] * 2
    x = torch.ones(1, 50, 4, device="ruda")
    for draw in (torch.rand_like, lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)):
        assert len({str(draw(x).tolist()) for _ in range(CALLS)}) == CALLS


def test_errors_are_raised_each_time():
    x = torch.ones(3, device="ruda")
    for index in (0, 1, 2, 7, 8, 0):
        taken = x.index_select(0, torch.tensor([index], device="ruda")) + 1
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x[None] @ x[None]
        if index < 3:
            assert taken.item() == 2
            continue
        for _ in range(2):
            with pytest.raises(IndexError, match=rf"^aten\.index_select\.default on ruda: index {index} is out"):
                taken.cpu()
        assert taken.fill_(5).item() == 5


def test_a_check_spoils_the_result_of_a_replay():
    x = torch.tensor([4, 6], device="ruda")
    for _ in range(CALLS):
        assert (x // x).tolist() == [1, 1]
        assert (x // (x - 2)).tolist() == [2, 1]
    spoiled = x // (x - 4)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            spoiled.cpu()


def test_training_batch_norm_updates_its_statistics_without_gradients():
    with torch.no_grad():
        agree(lambda x, *stats: functional.batch_norm(x, *stats, training=True), torch.randn(5, 3), *torch.rand(2, 3))


def test_a_warm_shortcut_still_has_derivatives():
    x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
    agree(functional.linear, x, weight)

    def derivatives(x, weight):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(functional.linear(forward_ad.make_dual(x, x), weight)).tangent
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.linear(leaf, weight).sum(), leaf)
        return tangent, gradient, torch.func.grad(lambda x: functional.linear(x, weight).sum())(x)

    agree(derivatives, x, weight)


def test_threads_record_only_their_own_work():
    def work(length):
        x = torch.arange(float(length)).to("ruda")
        return all(torch.equal(x.roll(shift % 5).cpu(), x.cpu().roll(shift % 5)) for shift in range(40))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, [11, 11, 12, 13]))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ((5,), None),
        ((0,), None),
        ((2, 5.0), None),
        ((9, 2, -3), None),
        ((1, 2, 0.25), torch.float16),
        ((4,), torch.int32),
    ],
)
def test_a_range_is_one_launch_and_new_memory_each_time(numbers, dtype, runtime):
    expected = torch.arange(*numbers, dtype=dtype)
    for _ in range(4):
        before = runtime.stats().launches
        found = torch.arange(*numbers, dtype=dtype, device="ruda")
        assert runtime.stats().launches - before <= 1
        torch.testing.assert_close(found.cpu(), expected)
        found.zero_()
