"""Runs nodes through the device's ATen kernels while a `Trace` listens, and replays what it heard."""

import functools
import logging
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from ruda.core import RudaError
from ruda.core.dtypes import complex64, float32
from ruda.kernels import Tensor, full
from ruda.kernels.graph import Compiled, Trace
from ruda.kernels.storage import Storage, storage_of
from ruda.torch import _device
from ruda.torch._compile.nodes import SEED, Part, Values, evaluate, is_on_device
from ruda.torch._compile.saved import takes_any_layout
from ruda.torch._errors import translated
from ruda.torch._generators import drawn
from ruda.torch._tensors import our_dtype, raw, runtime, to_torch, view_of

log = logging.getLogger("ruda.compile")

_SINGLE = {torch.float64: float32, torch.complex128: complex64}


class UnrecordableError(Exception):
    """A node has raised in a trace. If the reason was not the trace, it raises again when it runs eagerly."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


class Operands(NamedTuple):
    """A call's tensors on the device, where their elements are, and the numbers in its 0-d tensors on the host."""

    tensors: list[torch.Tensor]
    storages: list[Storage]
    offsets: list[int]
    numbers: list[Any]
    # Drops every reference to the tensors at some positions.
    let_go: Callable[[Collection[int]], None]


class _Seeds(threading.local):
    """The seeds that a thread's last replay has drawn for attention, whose backward pass needs them too."""

    def __init__(self) -> None:
        self.drawn: dict[Node, int] = {}

    def draw(self, node: Node) -> int:
        self.drawn[node] = seed = drawn(None) >> 1
        return seed


def _tensor_on(owners: dict[Storage, torch.Tensor], x: Tensor) -> torch.Tensor:
    """`x` for PyTorch. `owners` has a tensor for each storage that has one, since aliases must share PyTorch's too."""
    if (owner := owners.get(storage_of(x))) is not None:
        return view_of(owner, x.layout)
    owners[storage_of(x)] = tensor = to_torch(x)
    return tensor


def _marked(x: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    torch._C._set_conj(x, is_conj)
    torch._C._set_neg(x, is_neg)
    return x


def _scalar(variable: Any, dtype: torch.dtype) -> torch.Tensor:
    """What stands for a 0-d tensor on the host. It is on the device, so no kernel can read it unseen."""
    ours = our_dtype(dtype) if runtime().limits.float64 else _SINGLE.get(dtype, our_dtype(dtype))
    tensor: Any = to_torch(full((), variable, ours, runtime=runtime()))
    tensor._ruda_number = variable
    return tensor  # type: ignore[no-any-return]


class Recorded:
    """What a part does to tensors with the layouts of these. The first call must be with these very operands.

    The part's inputs are `tensors` on the device, `scalars`, which are 0-d tensors on the host, and fixed `numbers`.
    Nothing needs the `donated` ones after a call.
    """

    def __init__(
        self,
        part: Part,
        tensors: Values,
        scalars: Values,
        numbers: Values,
        steady: Collection[Node],
        *,
        donated: Collection[Node],
    ) -> None:
        trace, values, self._seeds = Trace(runtime()), numbers.copy(), _Seeds()
        owners: dict[Storage, torch.Tensor] = {}
        # AOTAutograd watches a first call through a dispatch mode, which would be shown the stand-ins.
        with torch.no_grad(), _disable_current_modes():
            for node, x in tensors.items():
                stand_in = _tensor_on(owners, trace.argument(raw(x), is_steady=node in steady))
                values[node] = _marked(stand_in, x.is_conj(), x.is_neg())
            state = _device.get_rng_state()
            try:
                trace.run(functools.partial(self._run, trace, part, scalars, values))
            except UnrecordableError:
                _device.set_rng_state(state)
                raise
        given = [values[node] for node in tensors]
        positions = {storage_of(raw(x)): at for at, x in reversed(list(enumerate(given)))}
        results: dict[Node, Tensor] = {}
        self._makers = [self._maker(node, values[node], given, positions, results) for node in part.outputs]
        own = set(part.nodes)
        loose = [at for at, node in enumerate(results) if takes_any_layout(node, own)]
        kept = {storage_of(raw(values[node])) for node in part.outputs if is_on_device(values[node])}
        self._donated = [at for at, x in enumerate(tensors) if x in donated and storage_of(raw(given[at])) not in kept]
        self._compiled = Compiled(trace, list(results.values()), loose=loose, donated=self._donated)

    def _run(self, trace: Trace, part: Part, scalars: Values, values: Values) -> None:
        for node, x in scalars.items():
            values[node] = _scalar(trace.variable(x.item()), x.dtype)
        for node in part.nodes:
            trace.caller = f"{node.target} on ruda"
            try:
                if node.target is SEED:
                    values[node] = _scalar(trace.draw(functools.partial(self._seeds.draw, node)), torch.int64)
                else:
                    values[node] = evaluate(node, values)
                if trace.refusal:
                    raise trace.refusal
            except Exception as error:
                log.info("%s runs eagerly, since it raised %r", node.target, error)
                raise UnrecordableError(node) from None

    def _maker(
        self, node: Node, x: Any, given: list[torch.Tensor], positions: dict[Storage, int], results: dict[Node, Tensor]
    ) -> Callable[[Operands, list[torch.Tensor]], Any]:
        """How a call gets an output, from its operands and its `results`, to which this adds what is new memory."""
        seeds = self._seeds
        if node.target is SEED:
            return lambda *_: torch.tensor(seeds.drawn[node], device="cpu")
        if isinstance(x, list | tuple):
            raise UnrecordableError(node)
        if not isinstance(x, torch.Tensor):
            return lambda *_: x
        ours, marks = raw(x), (x.is_conj(), x.is_neg())
        if (source := positions.get(storage_of(ours))) is None:
            at = len(results)
            results[node] = ours
            return (lambda _, made: _marked(made[at], *marks)) if any(marks) else (lambda _, made: made[at])
        layout, traced = ours.layout, raw(given[source]).layout

        def alias(operands: Operands, _: Any) -> torch.Tensor:
            moved = (operands.offsets[source] - traced.offset) * traced.dtype.itemsize // layout.dtype.itemsize
            return _marked(view_of(operands.tensors[source], layout._replace(offset=layout.offset + moved)), *marks)

        return alias

    def __call__(self, operands: Operands) -> list[Any] | None:
        """Queue the work and give the part's outputs, or else do nothing: the operands overlap in another way."""
        let_go = functools.partial(operands.let_go, self._donated) if self._donated else None
        try:
            results = self._compiled(operands.storages, operands.offsets, operands.numbers, let_go)
        except RudaError as error:
            raise translated("a compiled graph", error) from error
        if results is None:
            return None
        owners: dict[Storage, torch.Tensor] = {}
        made = [_tensor_on(owners, x) for x in results]
        return [make(operands, made) for make in self._makers]

    def explain(self) -> str:
        return self._compiled.explain()
