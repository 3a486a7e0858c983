import pytest
import torch

from tests.support.processes import script

pytestmark = pytest.mark.host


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


TRAINING = """
import torch, ruda.torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)).to("ruda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, labels = torch.randn(5, 6).to("ruda"), torch.tensor([0, 1, 2, 0, 1]).to("ruda")

def step():
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss

first = step().item()
"""


def test_ctrl_c_at_any_moment_of_training_is_a_keyboard_interrupt():
    code = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
raised = 0
for delay in np.random.default_rng(0).uniform(1e-5, 4e-3, 1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for count in range(300):
            step().item() if count % 2 else step()
    except KeyboardInterrupt:
        raised += 1
    # PyTorch's optimiser may be cut short before it turns gradients back on.
    torch.set_grad_enabled(True)
print(raised, [step().item() for _ in range(300)][-1] < first / 10)
"""
    assert script(TRAINING + code) == "1000 True"


def test_exit_is_clean_while_a_daemon_thread_is_training():
    code = """
import threading, time
threading.Thread(target=lambda: [step() for _ in iter(int, 1)], daemon=True).start()
time.sleep(0.2)
"""
    assert script(TRAINING + code) == ""


@pytest.mark.parametrize(
    ("operator", "call"),
    [
        ("index_select", lambda x, index: x.index_select(0, index)),
        ("gather", lambda x, index: x.gather(0, index)),
        ("index", lambda x, index: x[index]),
        ("index_add", lambda x, index: x.index_add(0, index, x[:1])),
    ],
)
def test_a_deferred_error_names_the_operator_that_was_called(operator, call):
    spoiled = call(torch.ones(3, device="ruda"), torch.tensor([7], device="ruda")) + 1
    for read in (spoiled.cpu, spoiled.sum().item, spoiled.tolist):
        with pytest.raises(IndexError, match=rf"^aten\.{operator}\.\w+ on ruda: index 7 is out of range"):
            read()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.bernoulli(x),
        lambda x: x.bernoulli_(x),
        lambda x: torch.normal(x, -x),
        lambda x: x.long().floor_divide_(x.long() - 1),
        lambda x: torch.nn.functional.binary_cross_entropy(x, x),
        lambda x: torch.div(x.long(), x.long() - 1, rounding_mode="floor", out=x.long()),
    ],
)
def test_a_bad_value_spoils_the_result_until_the_errors_are_cleared(call):
    spoiled = call(torch.tensor([1.5, 1.0], device="ruda"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"^aten\."):
            spoiled.cpu()
    torch.ruda.clear_errors()
    assert spoiled.cpu().dtype == spoiled.dtype
