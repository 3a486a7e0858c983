"""Compares a PyTorch module on the ruda device with the same module on the CPU, in float64."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def assert_near(got, expected, tolerance=1e-4, name="", floor=0.0):
    """The error is relative to the largest element, or to `floor` if that is larger."""
    assert (got.device.type, got.shape) == ("ruda", expected.shape), name
    got, expected = got.detach().cpu().to(expected.dtype), expected.detach()
    scale = max(float(expected.abs().max()) if expected.numel() else 0, floor)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * scale, msg=lambda text: f"{name}: {text}")


def twins(module):
    return copy.deepcopy(module).to("ruda"), copy.deepcopy(module).double()


def moved(tree):
    """For the two `twins`."""
    ours = tree_map_only(torch.Tensor, lambda x: x.to("ruda"), tree)
    return ours, tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def _step(module, args, kwargs):
    result = module(*args, **kwargs)
    outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    torch.autograd.backward(outputs, [torch.randn(x.shape, generator=generator).to(x) for x in outputs])
    return outputs


def check_step(module, *args, tolerance=2e-4, **kwargs):
    """Outputs, gradients and buffers after a forward and a backward pass."""
    (ours, theirs), (our_inputs, their_inputs) = twins(module), moved((args, kwargs))
    for got, expected in zip(_step(ours, *our_inputs), _step(theirs, *their_inputs), strict=True):
        assert_near(got, expected, tolerance, "an output")
    gradients = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    assert {name for name, p in ours.named_parameters() if p.grad is not None} == gradients.keys() != set()
    # Some gradients, such as that of a bias before a norm, are zero but for rounding.
    floor = 1e-2 * max(float(grad.abs().max()) for grad in gradients.values())
    for name, expected in gradients.items():
        assert_near(ours.get_parameter(name).grad, expected, tolerance, name, floor)
    for name, expected in theirs.named_buffers():
        assert_near(ours.get_buffer(name), expected.double(), tolerance, name, 1e-2)


def check_with_gradients(function, *tensors):
    ours, theirs = ([x.requires_grad_() for x in side] for side in moved(tensors))
    got, expected = function(*ours), function(*theirs)
    assert_near(got, expected)
    grad = torch.randn(expected.shape)
    torch.autograd.backward([got, expected], [grad.to(got), grad.to(expected)])
    for mine, other in zip(ours, theirs, strict=True):
        assert_near(mine.grad, other.grad)
