"""What a kernel must know of PyTorch's tracers and transforms, whose tensors have no memory and symbolic sizes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from ruda.core import Metadata
from ruda.core.metadata import memory_order
from ruda.torch._requirement import RELEASE
from ruda.torch._tensors import DEVICE

F = TypeVar("F", bound=Callable[..., Any])

_KEYS = torch._C.DispatchKey
_LIBRARY = torch.library.Library("aten", "FRAGMENT")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TRACEABLE = (*_PLAIN, FakeTensor, FunctionalTensor)


def hide_from_dynamo(function: F) -> F:
    """Dynamo would compile our own Python, such as a kernel that runs at a graph break. This does not import it."""
    inner: Any = getattr(function, "func", function)
    if hasattr(inner, "__code__"):
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(inner.__code__, eval_frame._FrameExecStrategy(skip, skip))
        inner.__dict__["_torchdynamo_disable"] = True
    return function


def hide_methods(cls: F) -> F:
    for member in vars(cls).values():
        hide_from_dynamo(getattr(member, "__func__", member))
    return cls


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_unwatched(*arguments: Any) -> bool:
    """Whether no autograd, transform or dispatch mode needs to see the steps of a call with these arguments."""
    if torch.is_grad_enabled():
        for x in arguments:
            if isinstance(x, torch.Tensor) and x.requires_grad:
                return False
    return not (_is_transformed() or torch._C._len_torch_dispatch_stack())


def are_plain(*tensors: torch.Tensor) -> bool:
    """Whether a rerouted operator may read these itself: they are on the device, and nothing traces or wraps them."""
    is_watched = _is_transformed() or torch._C._len_torch_dispatch_stack()
    return not is_watched and all(type(x) in _PLAIN and x.device == DEVICE for x in tensors)


def are_traceable(*tensors: torch.Tensor) -> bool:
    """Whether these may go to one of our own operators, for which subclasses and transforms have no rules."""
    return not _is_transformed() and all(type(x) in _TRACEABLE and x.device == DEVICE for x in tensors)


def is_differentiated_once(*tensors: torch.Tensor) -> bool:
    """Whether the transforms are `vmap`s and at most one `grad`, and beneath them lie plain tensors that need none."""
    functorch: Any = torch._C._functorch
    # While an operator runs, the transform that it is in is still on the stack.
    kinds = [each.key() for each in functorch.get_interpreter_stack()]
    if [kind for kind in kinds if kind != functorch.TransformType.Vmap] not in ([], [functorch.TransformType.Grad]):
        return False
    for x in tensors:
        while functorch.is_functorch_wrapped_tensor(x):
            x = functorch.get_unwrapped(x)
        if x.requires_grad or type(x) not in _PLAIN:
            return False
    return True


def composition(op: Any) -> Callable[..., Any]:
    """PyTorch's own composition of `op`. A tracer has some in Python, which keep sizes symbolic."""

    def composed(*args: Any, **kwargs: Any) -> Any:
        if op.py_kernels and torch._C._dispatch_tls_is_dispatch_key_included(_KEYS.PythonDispatcher):
            return op.decompose(*args, **kwargs)
        return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)

    return composed


def example_of(size: Any) -> int:
    """The value that a symbolic size had when it was traced, or a guess if it depends on data. It adds no guard."""
    from torch.fx.experimental import symbolic_shapes  # It imports SymPy, which is slow.

    if RELEASE < (2, 12):
        return symbolic_shapes.size_hint(size, fallback=8192)  # type: ignore[attr-defined, no-any-return]
    return symbolic_shapes.optimization_hint(size)


def layout_of(x: torch.Tensor) -> Metadata:
    """The shape and the strides. Symbolic ones have their example's values, which tell the order of the axes."""
    return Metadata(tuple(map(example_of, x.shape)), tuple(map(example_of, x.stride())))


def order_of(x: torch.Tensor) -> tuple[int, ...]:
    """The axes, slowest first."""
    return memory_order(layout_of(x))


def empty_in_order(like: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """A dense tensor of the type and on the device of `like`. `order` lists its axes, slowest first."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return like.new_empty_strided(shape, strides)


def correct_fakes(op: Any, correct: Callable[..., Any]) -> None:
    """On this device, the fake results of `op` become `correct(results, *arguments)`."""

    @hide_from_dynamo
    def dispatch(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        results = mode.__torch_dispatch__(op, types, args, kwargs)
        if results is NotImplemented or args[0].device.type != DEVICE.type:
            return results
        with mode:
            return correct(results, *args)

    torch.library.register_torch_dispatch(op, FakeTensorMode, dispatch, lib=_LIBRARY)


def laid_out(rules: Sequence[Callable[..., Sequence[int]]], results: Any, *args: Any) -> Any:
    """Fake results like `results`, each in the order that its rule gives."""
    arguments = [layout_of(x) if isinstance(x, torch.Tensor) else x for x in args]

    def one(x: Any, rule: Any) -> Any:
        return x if x is None else empty_in_order(x, x.shape, rule(layout_of(x).shape, arguments))

    return tuple(map(one, results, rules)) if isinstance(results, tuple) else one(results, *rules)
