"""The numbers that pointwise operators refuse, and what they make of the rest, beside the CPU."""

import math

import pytest
import torch
from torch.nn import functional

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("without_fallback")]


def operand(dtype, device):
    return torch.tensor([1, 0, 3], dtype=dtype, device=device)


def mask(x):
    return torch.tensor([True, False, True], device=x.device)


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.float16, lambda x: x.masked_fill(mask(x), -1e9)),
        (torch.float16, lambda x: x.masked_fill_(mask(x), torch.tensor(-1e9, device=x.device))),
        (torch.float16, lambda x: x.index_fill(0, mask(x).long(), torch.tensor(-1e9, device=x.device))),
        (torch.float16, lambda x: x.fill_(70000)),
        (torch.float16, lambda x: x.clamp(max=1e9)),
        (torch.float16, lambda x: x.add(x, alpha=1e9)),
        (torch.float16, lambda x: x**1e9),
        (torch.float16, lambda x: functional.threshold(x, 1, -1e9)),
        (torch.float16, lambda x: functional.pad(x, (1, 1), value=-1e9)),
        (torch.bfloat16, lambda x: functional.hardtanh(x, 0, 3.4e38)),
        (torch.float32, lambda x: torch.full_like(x, 1e39)),
        (torch.float32, lambda x: x.fill_(1j)),
        (torch.float32, lambda x: x.addcdiv(x, x, value=1e39)),
        (torch.float32, lambda x: x.lerp(x, 1e39)),
        (torch.uint8, lambda x: torch.where(mask(x), x, 300)),
        (torch.uint8, lambda x: x.clamp_min(300)),
        (torch.int8, lambda x: x.addcmul(x, x, value=200)),
        (torch.int32, lambda x: x.fill_(math.nan)),
        (torch.int64, lambda x: x**-1),
    ],
)
def test_a_number_that_the_cpu_refuses_is_refused(dtype, call):
    for device in ("cpu", "ruda"):
        with pytest.raises(RuntimeError, match=r"without overflow|negative integer powers"):
            call(operand(dtype, device)).tolist()


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        (torch.float16, lambda x: torch.where(mask(x), x, -1e9)),
        (torch.float16, lambda x: x.masked_fill(mask(x), -math.inf)),
        (torch.float16, lambda x: x.addcdiv(x, x + 999, value=1e5)),
        (torch.float32, lambda x: x * 1e39),
        (torch.float32, lambda x: torch.xlogy(1e300, x)),
        (torch.float64, lambda x: ((x + 2**-11 + 2**-40).half() - x.half()) * 1024),
        (torch.uint8, lambda x: x.fill_(-1)),
        (torch.uint8, lambda x: x + 300),
        (torch.uint8, lambda x: x.copy_(300)),
        (torch.int64, lambda x: x.addcmul(x, x, value=2.5)),
        (torch.int64, lambda x: x[:0] // 0),
    ],
)
def test_a_number_that_the_cpu_takes_gives_the_same(dtype, call):
    got, expected = (call(operand(dtype, device)).cpu() for device in ("ruda", "cpu"))
    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize(
    "divide",
    [
        lambda x: x // 0,
        lambda x: x % 0,
        lambda x: x.fmod(0),
        lambda x: x.div(0, rounding_mode="trunc"),
        lambda x: x.to(torch.uint8) // 256,
        lambda x: x // x,
        lambda x: x.div_(x, rounding_mode="floor"),
        lambda x: 7 % x,
    ],
)
def test_dividing_an_integer_by_zero_is_an_error(divide):
    for device in ("cpu", "ruda"):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide(operand(torch.int64, device)).tolist()


def test_a_quotient_by_zero_never_reads_as_good():
    x = operand(torch.int64, "ruda")
    quotient = x // x
    for _ in range(2):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            quotient.tolist()
    assert x.tolist() == [1, 0, 3]


def test_an_assertion_fails_at_the_next_read():
    x = operand(torch.int64, "ruda")
    torch._assert_async(x[0])
    torch.ruda.synchronize()
    torch._assert_async(x[1], "it is {zero}")
    with pytest.raises(RuntimeError, match=r"it is \{zero\}"):
        x.tolist()


def test_hardshrinks_gradient_is_zero_where_its_result_is():
    x = torch.tensor([0.3, 0.4], dtype=torch.float16, device="ruda", requires_grad=True)
    y = functional.hardshrink(x, 0.3)
    y.backward(torch.ones_like(y))
    assert x.grad.tolist() == [value != 0 for value in y.tolist()] == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lgamma_keeps_its_digits_near_its_zeros(dtype):
    steps = torch.logspace(-12, -0.2, 50, dtype=dtype)
    x = torch.cat([1 - steps, 1 + steps, 2 - steps, 2 + steps])
    expected = x.double().lgamma().to(dtype)
    torch.testing.assert_close(x.to("ruda").lgamma().cpu(), expected, rtol=50 * torch.finfo(dtype).eps, atol=0)


def test_digamma_has_a_pole_of_each_sign_at_zero():
    assert torch.tensor([0.0, -0.0], device="ruda").digamma().tolist() == [-math.inf, math.inf]


def test_mishs_gradient_is_rounded_once():
    x = torch.linspace(-4, 4, 200).half()
    grad = torch.ones_like(x)
    expected = torch.ops.aten.mish_backward(grad.double(), x.double()).half()
    got = torch.ops.aten.mish_backward(grad.to("ruda"), x.to("ruda")).cpu()
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=0)


def test_the_parts_of_a_complex_number_have_one_float_type():
    for device in ("cpu", "ruda"):
        for real, imag in [(torch.float32, torch.float16), (torch.int64, torch.int64)]:
            with pytest.raises(RuntimeError):
                torch.complex(operand(real, device), operand(imag, device))
