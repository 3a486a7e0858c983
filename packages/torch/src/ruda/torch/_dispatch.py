"""Registers a function as an ATen operator's kernel, and derives the operator's in-place and `out=` forms from it.

A function gets all the arguments of the schema by position, with the defaults filled in.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from ruda.core import RudaError
from ruda.core.dtypes import FLOATS
from ruda.kernels import Tensor
from ruda.kernels.storage import checks_queued, name_checks, storage_of
from ruda.torch import _device  # noqa: F401
from ruda.torch._errors import translated
from ruda.torch._host import or_on_host
from ruda.torch._layouts import ELEMENTWISE, Rule, contiguous, in_order, written_in_order
from ruda.torch._replay import replayed
from ruda.torch._requirement import RELEASE
from ruda.torch._tensors import our_dtype, runtime, to_ruda, to_torch, upload
from ruda.torch._tracing import composition, correct_fakes, hide_from_dynamo, laid_out

Kernel: TypeAlias = Callable[..., Any]
Operator: TypeAlias = Any
# A rule for all of an operator's results, or one for each. None leaves them as its function has made them.
Layout: TypeAlias = Rule | tuple[Rule, ...] | None
F = TypeVar("F", bound=Kernel)

KEY = "PrivateUse1"
KERNELS: dict[Operator, Kernel] = {}
# Optimisers give these other numbers at each step, and they only hand them on to a kernel.
_PASS_FLOATS = (
    "add.Tensor add.Scalar sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar addcmul addcdiv lerp.Scalar"
)
_library = functools.cache(lambda namespace: torch.library.Library(namespace, "IMPL"))
_OWN = torch.library.Library("ruda", "DEF")


def has_kernel(op: Operator, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def overloads(name: str, namespace: str = "aten") -> tuple[Operator, ...]:
    """Those that the dispatcher knows. The rest belong to TorchScript."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return tuple(op for op in found if torch._C._dispatch_has_kernel(op.name()))


def operators(names: str) -> Iterator[Operator]:
    """Each name is ATen's, unless it starts with another namespace and `::`.

    One that another release of PyTorch lacks is left out. On the release that the names were taken from, it is a typo.
    """
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        try:
            yield getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")
        except AttributeError:
            if RELEASE == (2, 13):
                raise


def define(schema: str, fake: Kernel, tags: Sequence[torch.Tag] = ()) -> Operator:
    """An operator `ruda::name`, for a fused kernel that ATen has no name for. Tracers get its results from `fake`."""
    (op,) = operators(f"ruda::{_OWN.define(schema, tags=(*tags, torch.Tag.pt2_compliant_tag))}")
    torch.library.register_fake(op, fake, lib=_OWN)
    return op


def register(op: Operator, kernel: Kernel, key: str = KEY) -> None:
    if key == KEY:
        KERNELS[op] = kernel
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _library(op.namespace).impl(op, hide_from_dynamo(kernel), key, allow_override=True)


@functools.cache
def _inputs(op: Operator) -> list[tuple[str, bool]]:
    return [(str(argument.type), argument.kwarg_only) for argument in op._schema.arguments if not argument.is_out]


def _outs(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def functional_form(op: Operator) -> Operator | None:
    """The operator that returns what `op` writes."""
    name = op._opname
    base = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    if not op._schema.is_mutable or (base == name and not _outs(op)):
        return None
    similar = (other for other in overloads(base, op.namespace) if _inputs(other) == _inputs(op))
    return next((other for other in similar if other._schema.returns and not _outs(other)), None)


def _store(op: Operator, target: torch.Tensor, result: torch.Tensor, may_resize: bool) -> torch.Tensor:
    if target.device != result.device:
        raise RuntimeError(f"{op}: the output is on {target.device}, but the result is on {result.device}")
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"{op}: result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if target.shape != result.shape and not may_resize:
        raise RuntimeError(f"{op}: the result has shape {tuple(result.shape)}, not {tuple(target.shape)}")
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)


def writing(op: Operator, functional: Kernel) -> Kernel:
    """The kernel of an in-place or `out=` operator, from that of its functional form."""
    names = _outs(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in names] or args[:1]
        results = functional(*args, **kwargs)
        pairs = zip(targets, results if len(targets) > 1 else [results], strict=True)
        stored = tuple(_store(op, target, result, bool(names)) for target, result in pairs)
        return stored if len(stored) > 1 else stored[0]

    return kernel


def by_position(op: Operator, function: Kernel) -> Kernel:
    arguments = [argument for argument in op._schema.arguments if not argument.is_out]
    defaults = tuple(argument.default_value for argument in arguments if not argument.kwarg_only)
    keywords = [(argument.name, argument.default_value) for argument in arguments if argument.kwarg_only]
    name = f"{op} on ruda"

    def kernel(*args: Any, **kwargs: Any) -> Any:
        checks = checks_queued()
        try:
            return function(*args, *defaults[len(args) :], *[kwargs.get(*each) for each in keywords])
        except RudaError as error:
            raise translated(op, error) from error
        finally:
            if checks_queued() != checks:
                name_checks(runtime(), name, checks)

    return kernel


def _register_forms(op: Operator, kernel: Kernel, is_replayed: bool, in_place: Kernel | None = None) -> None:
    def warm(form: Operator, kernel: Kernel) -> Kernel:
        either = or_on_host(form, kernel) if op.namespace == "aten" else kernel
        if not is_replayed or torch.Tag.nondeterministic_seeded in op.tags:
            return either
        passes_floats = op.name().removeprefix("aten::") in _PASS_FLOATS.split()
        return replayed(op, either, passes_floats=passes_floats, reads_target=kernel is in_place)

    register(op, warm(op, kernel))
    name = op._opname
    for other in (*overloads(name), *overloads(name.replace("__", "__i", 1) if name[-1] == "_" else f"{name}_")):
        if other not in KERNELS and functional_form(other) is op and not has_kernel(other, "CompositeImplicitAutograd"):
            register(other, warm(other, in_place if in_place and not _outs(other) else writing(other, kernel)))


def composite(names: str, *, is_replayed: bool = False) -> Callable[[F], F]:
    """For a function of PyTorch's tensors. One that `is_replayed` keeps to the rules of `replayed`."""

    def decorate(function: F) -> F:
        for op in operators(names):
            _register_forms(op, by_position(op, function), is_replayed)
        return function

    return decorate


def _unwrapped(op: Operator, value: Any, seen: list[Any], is_index: bool = False) -> Any:
    if isinstance(value, torch.Tensor):
        if value.is_ruda:  # type: ignore[attr-defined]
            x = to_ruda(value)
            seen.append(storage_of(x))
            return x
        if value.is_cpu and (is_index or not value.ndim):
            return upload(value)
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found ruda:0 and {value.device}")
    if type(value) is list and value and type(value[0]) is not int:
        return [_unwrapped(op, each, seen, "index" in op._opname) for each in value]
    return our_dtype(value) if type(value) is torch.dtype else value


def _wrapped(result: Any, operands: Sequence[Any], seen: list[Any], layout: Layout) -> Any:
    """A result gets storage of its own, even if the function returned an operand or one tensor twice."""
    if isinstance(result, tuple):
        rules = layout if isinstance(layout, tuple) else (layout,) * len(result)
        return tuple([_wrapped(each, operands, seen, rule) for each, rule in zip(result, rules, strict=True)])
    if not isinstance(result, Tensor):
        return result
    x = in_order(result, layout(result.shape, operands)) if callable(layout) else result
    x = x.copy() if storage_of(x) in seen else x
    seen.append(storage_of(x))
    return to_torch(x)


def _in_default_type(function: Kernel, *operands: Any) -> Any:
    """Where ruda would make float32 out of integers, PyTorch makes its default type."""
    result = function(*operands)
    if torch.get_default_dtype() == torch.float32:
        return result
    if result.dtype not in FLOATS or any(isinstance(x, Tensor) and x.dtype.kind in "fcV" for x in operands):
        return result
    default = our_dtype(torch.get_default_dtype())
    return function(*[x.astype(default) if isinstance(x, Tensor) and x.dtype.kind != "b" else x for x in operands])


def _converting(op: Operator, function: Kernel, layout: Layout) -> Kernel:
    returns_self = not _outs(op) and any(each.alias_info for each in op._schema.returns)

    def run(*args: Any) -> Any:
        seen: list[Any] = []
        operands = [_unwrapped(op, each, seen) for each in args]
        result = function(*operands)
        return args[0] if returns_self else _wrapped(result, operands, seen, layout)

    return by_position(op, run)


def _in_place(op: Operator, function: Kernel) -> Kernel:
    def run(*args: Any) -> Any:
        operands = [_unwrapped(op, each, []) for each in args]
        if not args[0].is_ruda:
            raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found ruda:0 and cpu")
        function(*operands, out=operands[0])
        return args[0]

    return by_position(op, run)


def native(names: str, layout: Layout = contiguous, *, overrules_meta: bool = False) -> Callable[[F], F]:
    """For a function of ruda's tensors and dtypes, which keeps to the rules of `replayed`.

    `layout` is the meta kernel's, and a result that lies otherwise is copied. With `overrules_meta` it is a better one,
    which the fake tensors of this device are then given too.
    """

    def decorate(function: F) -> F:
        for op in operators(names):
            _register_forms(op, _converting(op, function, layout), True)
            if overrules_meta and layout:
                correct_fakes(op, functools.partial(laid_out, layout if isinstance(layout, tuple) else [layout]))
        return function

    return decorate


def pointwise(names: str, layout: Rule = ELEMENTWISE) -> Callable[[F], F]:
    """`native` for an elementwise function that takes `out=`, and so writes any layout, or in place, without a copy."""

    def decorate(function: F) -> F:
        functional = functools.partial(_in_default_type, functools.partial(written_in_order, function, layout))
        for op in operators(names):
            _register_forms(op, _converting(op, functional, layout), True, _in_place(op, function))
        return function

    return decorate


def rerouted(name: str) -> Callable[[F], F]:
    """For a function that autograd sees through. If it returns None, PyTorch's own composition runs."""
    (op,) = operators(name)

    def decorate(function: F) -> F:
        ours, usual = by_position(op, function), composition(op)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            result = ours(*args, **kwargs)
            return usual(*args, **kwargs) if result is None else result

        register(op, kernel)
        register(op, kernel, f"Autograd{KEY}")
        return function

    return decorate
