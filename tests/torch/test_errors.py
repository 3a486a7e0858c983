import warnings

import pytest
import torch

from tests.support.modules import assert_near
from tests.support.processes import python, script

pytestmark = pytest.mark.host


def test_a_missing_operator_is_named():
    with pytest.raises(NotImplementedError, match=r"aten::geqrf .* RUDA_TORCH_FALLBACK=1"):
        torch.geqrf(torch.eye(3, device="ruda"))


def test_the_fallback_runs_on_the_cpu_and_warns_once(monkeypatch):
    monkeypatch.setenv("RUDA_TORCH_FALLBACK", "1")
    x = torch.randn(3, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_near(torch.linalg.inv(x.to("ruda")), torch.linalg.inv(x))
    assert ["linalg_inv" in str(each.message) for each in caught] == [True]


def test_operands_must_share_the_device():
    with pytest.raises(RuntimeError, match="found ruda:0 and cpu"):
        torch.ones(2, device="ruda") + torch.ones(2)
    assert (torch.ones(2, device="ruda") + torch.tensor(2.0)).tolist() == [3, 3]


def test_there_is_one_device():
    with pytest.raises(RuntimeError, match="there is no ruda:1"):
        torch.ones(2).to("ruda:1")


def test_errors_have_pytorchs_types():
    x = torch.ones(2, 3, device="ruda")
    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(\(2, 3\) and \(2, 3\)\)"):
        x @ x
    with pytest.raises(torch.OutOfMemoryError):
        x.new_empty(2**50)
    with pytest.raises(IndexError, match="7"):
        x[torch.tensor([7])].cpu()


def test_a_hooks_exception_is_raised_even_if_a_backward_pass_came_before_the_import():
    code = """
        import torch
        torch.ones((), requires_grad=True).sin().backward()
        import ruda.torch
        x = torch.ones(2, device="ruda", requires_grad=True)
        for register in (x.register_hook, x.register_post_accumulate_grad_hook):
            with register(lambda _: {}["from the hook"]):
                try:
                    (x * x).sum().backward()
                except KeyError as error:
                    print(error)
        print(torch.autograd.grad((x * x).sum(), x)[0].tolist())
    """
    assert script(code).splitlines() == ["'from the hook'", "'from the hook'", "[2.0, 2.0]"]


def test_another_version_of_pytorch_is_refused():
    run = python("-c", "import torch; torch.__version__ = '2.9.1+cpu'; import ruda.torch")
    assert "ImportError: ruda.torch supports PyTorch 2.13, but this is 2.9.1+cpu" in run.stderr
