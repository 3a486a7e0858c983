"""`@operator`: from a call on tensors to a cached plan, and back to tensors."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Concatenate, Generic, TypeAlias, TypeVar, overload

from ruda.core import DTypeError, Metadata, OptionError
from ruda.core.dtypes import SCALARS, scalar_type
from ruda.kernels._log import log
from ruda.kernels._runtime.array import ALIGNMENT_CLASSES, shared_runtime
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._runtime.selection import get_runtime
from ruda.kernels._tensor import aliasing
from ruda.kernels._tensor.host import check_on_device, upload, with_weak_floats
from ruda.kernels._tensor.parameters import Parameter, Role, option_key, parameters_of, plain, stands_for_numbers
from ruda.kernels._tensor.tensor import Tensor
from ruda.kernels._tensor.traits import Traits
from ruda.kernels.dsl._fingerprint import OpaqueError
from ruda.kernels.plan import Builder, Executor, Ref, Scalar, plans
from ruda.kernels.plan._tracers import current_tracer, tracers
from ruda.kernels.skeletons.map import copied

R = TypeVar("R")
_Several: TypeAlias = Sequence[Ref | None] | None


def _as_planned(layout: Metadata) -> Metadata:
    """With the stride that a batch of one would have if it were dense. Its own is never used.

    So the last token of a sequence that grows, `tokens[:, -1:]`, needs no new plan for each length.
    """
    if layout.ndim < 2 or layout.shape[0] != 1:
        return layout
    inner = (n * abs(stride) for n, stride in zip(layout.shape, layout.strides, strict=True) if n > 1)
    return layout._replace(strides=(max(inner, default=1), *layout.strides[1:]))


class _Planned:
    """An executor, and how its results become what the operator returns."""

    def __init__(self, builder: Builder, inputs: list[Ref], returned: Any) -> None:
        self._is_sequence = isinstance(returned, tuple | list) and not isinstance(returned, Metadata)
        self._parts = list(returned) if self._is_sequence else [returned]
        self._assemble = getattr(returned, "_make", type(returned))
        for at, part in enumerate(self._parts):
            if isinstance(part, Ref) and part.array.data is not None:  # A table is shared, and a result may be written.
                self._parts[at] = copied(builder, part)
        refs = [part for part in self._parts if isinstance(part, Ref)]
        self.executor = Executor(builder.finish(inputs, refs))
        # For each result: which operand it is, if any; or else its slot, and its layout if that array is new.
        self._results = [
            (inputs.index(ref) if ref in inputs else None, at, ref.layout if at.slot >= len(inputs) else None)
            for ref, at in zip(refs, self.executor.results, strict=True)
        ]

    def run(self, tensors: list[Tensor], numbers: Sequence[Any]) -> Any:
        executor, storages, starts, cls = self.executor, [], None, Tensor
        for x in tensors:
            storages.append(x._storage)
            if type(x) is not Tensor:
                cls = type(x)
            if x._offset >= ALIGNMENT_CLASSES:
                starts = starts or [each._offset - each._layout.offset for each in tensors]
        storages, results = executor.run(storages, starts, numbers), []
        for operand, at, layout in self._results:
            if layout is not None:
                x = object.__new__(cls)
                x._runtime, x._storage = executor.runtime, storages[at.slot]
                x._layout, x._offset = layout, at.view.offset
            elif operand is None:
                x = tensors[at.slot]._view(at.view._replace(offset=at.offset(starts) if starts else at.view.offset))
            else:
                x = tensors[operand]
            if not self._is_sequence:
                return x
            results.append(x)
        return self._assembled(results) if self._is_sequence else self._parts[0]

    def _assembled(self, results: list[Tensor]) -> Any:
        if len(results) < len(self._parts):
            found = iter(results)
            results = [next(found) if isinstance(part, Ref) else part for part in self._parts]
        return self._assemble(results)


class Operator(Generic[R]):
    """A function on tensors, which `operator` has made of one that adds launches to a plan. That one is `emit`."""

    def __init__(self, emit: Callable[..., Any], name: str, in_place: bool, traits: Traits) -> None:
        functools.update_wrapper(self, emit)
        self.emit, self.name, self._in_place, self.traits = emit, name, in_place, traits
        signature = inspect.signature(emit)
        self.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        self._forms: dict[Hashable, list[Parameter]] = {}
        self._renamed: dict[str, Operator[R]] = {}

    def named(self, name: str) -> Operator[R]:
        """The same operator, whose errors give another name."""
        renamed = self._renamed
        return renamed.get(name) or renamed.setdefault(name, Operator(self.emit, name, self._in_place, self.traits))

    def emit_apart(self, plan: Builder, **arguments: Any) -> list[Ref]:
        """`emit`, in the body of another operator. This one must give a list of `Ref`s, and check no values.

        If that body adds only such calls and maps, a graph sees each by itself, and can fuse the maps with others.
        """
        return plan.note_call(self.named(plan.name), arguments) if plan.is_dry else self.emit(plan, **arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        # This is the whole of a warm call, so it is one function, without comprehensions.
        form = (len(args), *kwargs) if kwargs else len(args)
        parameters = self._forms.get(form) or self._learn(form, args, kwargs)
        values: Sequence[Any] = (*args, *kwargs.values()) if kwargs else args
        key: list[Any] = [self, form]
        tensors: list[Tensor] = []
        numbers: list[Any] = []
        targets: dict[int, Parameter] = {}
        is_keyed = True
        for each, value in zip(parameters, values):  # noqa: B905 (the keyword costs a tenth of this loop)
            cls: Any = type(value)
            if cls in each.usual_tensors:
                key.append(value._layout)
                tensors.append(value)
                continue
            if cls in each.self_keyed:
                key.append(value)
                continue
            if each.is_option:
                try:
                    key.append(option_key(value))
                except OpaqueError as error:
                    log.debug("%s: planned at every call, since %s involves %s", self.name, each.name, error)
                    is_keyed = False
                except OptionError as error:
                    if not stands_for_numbers(value):
                        raise OptionError(f"{self.name}: {each.name} {error}") from None
                    return self._read_options(parameters, args, kwargs)
                continue
            if not each.is_sequence:
                value = (value,)
            elif cls is tuple or cls is list:
                key.append(len(value))
            else:
                return self._take_in(parameters, args, kwargs)
            for x in value:
                if isinstance(x, Tensor) and each.takes_tensors:
                    if each.role:
                        targets[len(tensors)] = each
                    key.append(x._layout)
                    tensors.append(x)
                elif x is None and each.is_optional:
                    key.append(None)
                elif each.takes_numbers and isinstance(x, SCALARS):
                    key.append(type(x))
                    numbers.append(x)
                else:
                    return self._take_in(parameters, args, kwargs)
        runtime = tensors[0]._runtime if tensors else get_runtime()
        for x in tensors:
            if x._runtime is not runtime:
                shared_runtime(self.name, tensors)
        if tracers and (trace := current_tracer()):
            return trace.apply(self, runtime, list(zip(parameters, values, strict=True)), tensors, targets)  # type: ignore[no-any-return]
        key.append(runtime)
        changes = aliasing.overlaps(self.name, tensors, targets, self._in_place) if targets else None
        if changes:
            key += changes.items()
        planned = plans.get(tuple(key)) if is_keyed else None
        if planned is None:
            shared = tuple([_as_planned(x) if type(x) is Metadata else x for x in key])
            planned = plans.get(shared) if is_keyed else None
            if planned is None:
                given = list(zip(parameters, values, strict=True))
                planned = runtime._fitted(functools.partial(self._plan, runtime, tensors, changes or {}, given))
            for alias in {shared, tuple(key)} if is_keyed else ():
                plans.add(alias, planned, planned.executor.plan)
        if numbers:
            numbers = planned.executor.convert(numbers)
        for at in targets:
            if tensors[at]._storage.faults and targets[at].role is Role.OVERWRITTEN:
                aliasing.unspoil(tensors[at], tensors)
        return planned.run(tensors, numbers)  # type: ignore[no-any-return]

    def _take_in(self, parameters: list[Parameter], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
        values = self._on_one_runtime(parameters, (*args, *kwargs.values()))
        return self(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    def _read_options(self, parameters: list[Parameter], args: Sequence[Any], kwargs: dict[str, Any]) -> R:
        pairs = zip(parameters, (*args, *kwargs.values()), strict=True)
        values = [plain(x) if each.is_option and stands_for_numbers(x) else x for each, x in pairs]
        return self(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    def _learn(self, form: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Parameter]:
        """The parameter of each value, in a call with so many positional arguments and these keywords."""
        try:
            self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        every = parameters_of(self.emit)
        found = [*list(every.values())[: len(args)], *(every[name] for name in kwargs)]
        return self._forms.setdefault(form, found)

    def _on_one_runtime(self, parameters: list[Parameter], values: Sequence[Any]) -> list[Any]:
        """`values`, with other libraries' device arrays wrapped and the host's data uploaded."""
        for each, value in zip(parameters, values, strict=True):
            if each.is_sequence and not isinstance(value, list | tuple):
                raise DTypeError(f"{self.name}: {each.name} must be a list or a tuple, got {type(value).__name__}")
        operands = _operands(parameters, values)
        given = with_weak_floats(Tensor._borrow(self.name, [x for _, x in operands]))
        runtime = shared_runtime(self.name, given)

        def taken(each: Parameter, x: Any, name: str) -> Any:
            if (x is None and each.is_optional) or (each.takes_numbers and isinstance(x, SCALARS)):
                return x
            if not each.takes_tensors:
                raise DTypeError(f"{self.name}: {name} must be a number, got {x!r:.80}")
            if each.role:
                check_on_device(x, self.name, name.partition("[")[0])
            return x if isinstance(x, Tensor) else upload(x, None, runtime, self.name, name)

        found = iter(given)
        return _replaced(parameters, values, lambda each, _, name: taken(each, next(found), name))

    def _plan(
        self, runtime: Runtime, tensors: list[Tensor], changes: dict[int, Any], given: list[tuple[Parameter, Any]]
    ) -> _Planned:
        builder, inputs = Builder(runtime, self.name), [Ref.new(_as_planned(x._layout)) for x in tensors]
        operands = inputs.copy()
        for at, written in changes.items():
            operands[at] = copied(builder, inputs[at]) if written is None else inputs[written]
        sources = itertools.count()
        returned = self.emit(builder, **symbolic(given, operands, lambda x: Scalar(scalar_type(x), next(sources))))
        return _Planned(builder, inputs, returned)


def symbolic(
    given: Sequence[tuple[Parameter, Any]], operands: Sequence[Ref], scalar: Callable[[Any], Scalar]
) -> dict[str, Any]:
    """A call's arguments as a body takes them: `operands` for its tensors, and `scalar(number)` for its numbers."""
    refs, parameters = iter(operands), [each for each, _ in given]

    def symbol(each: Parameter, x: Any, name: str) -> Any:
        return None if x is None else next(refs) if isinstance(x, Tensor) else scalar(x)

    values = _replaced(parameters, [plain(x) if each.is_option else x for each, x in given], symbol)
    return {each.name: x for each, x in zip(parameters, values, strict=True)}


def _operands(parameters: Sequence[Parameter], values: Sequence[Any]) -> list[tuple[Parameter, Any]]:
    pairs = zip(parameters, values, strict=True)
    return [(each, x) for each, value in pairs if not each.is_option for x in (value if each.is_sequence else (value,))]


def _replaced(
    parameters: Sequence[Parameter], values: Sequence[Any], replace: Callable[[Parameter, Any, str], Any]
) -> list[Any]:
    """`values`, with `replace(parameter, operand, name)` for each operand in turn."""

    def replaced(each: Parameter, value: Any) -> Any:
        if each.is_sequence:
            return [replace(each, x, f"{each.name}[{at}]") for at, x in enumerate(value)]
        return value if each.is_option else replace(each, value, each.name)

    return list(map(replaced, parameters, values))


class _Decorator:
    def __init__(self, name: str | None, in_place: bool, traits: Traits) -> None:
        self._name, self._in_place, self._traits = name, in_place, traits

    @overload
    def __call__(self, emit: Callable[Concatenate[Builder, ...], Ref], /) -> Operator[Tensor]: ...
    @overload
    def __call__(self, emit: Callable[Concatenate[Builder, ...], _Several], /) -> Operator[Any]: ...
    def __call__(self, emit: Callable[..., Any], /) -> Operator[Any]:
        return Operator(emit, self._name or emit.__name__.lstrip("_"), self._in_place, self._traits)


@overload
def operator(emit: Callable[Concatenate[Builder, ...], Ref], /) -> Operator[Tensor]: ...
@overload
def operator(emit: Callable[Concatenate[Builder, ...], _Several], /) -> Operator[Any]: ...
@overload
def operator(*, name: str | None = None, in_place: bool = False, traits: Traits | None = None) -> _Decorator: ...
def operator(
    emit: Any = None, /, *, name: str | None = None, in_place: bool = False, traits: Traits | None = None
) -> Any:
    """Make a function on tensors of `emit(plan, ...)`, which adds launches to a `Builder` and returns `Ref`s.

    `emit` runs once for each combination of the operands' layouts and the options. Its annotations say what each
    parameter is:

    - `Ref` is an operand: anything that `asarray` takes. `Out` and `InOut` are tensors that it writes.
    - `Scalar` is a number that changes from call to call without a new plan.
    - These may be joined with `|`, also to None, and may be the members of a `Sequence`.
    - Anything else is an option. Lists and NumPy's arrays arrive as tuples, and NumPy's numbers as Python's.

    It returns None, a `Ref`, or a tuple or a list. There each `Ref` becomes a tensor, and any other member comes back
    as it is, the same object from every call of that plan.

    An operand that overlaps one which is written is copied first. With `in_place`, one that has just the same elements
    is not: both get the same `Ref`. `traits` say what a graph may do with the operator.
    """
    decorator = _Decorator(name, in_place, traits or Traits())
    return decorator if emit is None else decorator(emit)
