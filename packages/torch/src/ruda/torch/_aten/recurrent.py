"""The gates of LSTM and GRU cells, which PyTorch expects an outside device to fuse.

For half types, the sums of the gates and all that is saved for the backward pass are float32.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from ruda import prim
from ruda.core.dtypes import compute_type
from ruda.kernels import Tensor, empty
from ruda.kernels.dsl import Value, tanh
from ruda.torch._dispatch import KERNELS, KEY, Kernel, native, operators, register
from ruda.torch._tracing import are_plain, is_unwatched


def _split(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    return tuple(x.reshape(len(x), parts, x.shape[1] // parts).swapaxes(0, 1))


def _room(like: Tensor, parts: int) -> Tensor:
    return empty((len(like), parts * like.shape[1]), compute_type(like.dtype), runtime=like.runtime)


def _new(like: Tensor) -> Tensor:
    return empty(like.shape, like.dtype, runtime=like.runtime)


_sum = prim.elementwise(lambda first, *terms: sum(terms, first))


def _summed(*terms: Tensor | None) -> Any:
    given = [term for term in terms if term is not None]
    return _sum(*given, out=_room(given[0], 1))


def _narrowed(grads: Tensor, like: Tensor, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    """The gradients of the gates, and of their bias."""
    bias = prim.sum(grads, 0) if has_bias else None
    return (
        (grads, bias)
        if grads.dtype == like.dtype
        else (grads.astype(like.dtype), None if bias is None else bias.astype(like.dtype))
    )


@prim.elementwise
def _lstm(entry: Any, forget: Any, candidate: Any, exit: Any, cell: Value) -> tuple[Any, ...]:
    entry, forget, candidate, exit = prim.sigmoid(entry), prim.sigmoid(forget), tanh(candidate), prim.sigmoid(exit)
    cell = forget * cell + entry * candidate
    return exit * tanh(cell), cell, entry, forget, candidate, exit


@native("_thnn_fused_lstm_cell")
def lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any, hidden_bias: Any) -> tuple[Tensor, ...]:
    gates = _summed(inputs, hidden, input_bias, hidden_bias)
    output, cell, *_ = _lstm(*_split(gates, 4), cell, out=(_new(cell), _new(cell), *_split(gates, 4)))
    return output, cell, gates


@prim.elementwise
def _lstm_gradients(old: Value, grad: Value, cell_grad: Value, *gates: Value) -> tuple[Value, ...]:
    entry, forget, candidate, exit = gates
    squashed = tanh(forget * old + entry * candidate)
    total = cell_grad + grad * exit * (1 - squashed * squashed)
    return (
        total * forget,
        total * candidate * entry * (1 - entry),
        total * old * forget * (1 - forget),
        total * entry * (1 - candidate * candidate),
        grad * squashed * exit * (1 - exit),
    )


@native("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(grad: Any, cell_grad: Any, old: Tensor, new: Tensor, gates: Tensor, has_bias: bool) -> Any:
    grads, gate_grads = (0.0 if each is None else each for each in (grad, cell_grad)), _room(old, 4)
    old_grad, *_ = _lstm_gradients(old, *grads, *_split(gates, 4), out=(_new(old), *_split(gate_grads, 4)))
    gate_grads, bias_grad = _narrowed(gate_grads, old, has_bias)
    return gate_grads, old_grad, bias_grad


@prim.elementwise
def _gru(state: Value, *gates: Any) -> tuple[Any, ...]:
    reset, update = prim.sigmoid(gates[0] + gates[3]), prim.sigmoid(gates[1] + gates[4])
    candidate = tanh(gates[2] + reset * gates[5])
    return candidate + update * (state - candidate), reset, update, candidate, state, gates[5]


@native("_thnn_fused_gru_cell")
def gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any, hidden_bias: Any) -> tuple[Tensor, ...]:
    if input_bias is not None or hidden_bias is not None:
        inputs, hidden = _summed(inputs, input_bias), _summed(hidden, hidden_bias)
    gates, saved = (*_split(inputs, 3), *_split(hidden, 3)), _room(state, 5)
    return _gru(state, *gates, out=(_new(state), *_split(saved, 5)))[0], saved


@prim.elementwise
def _gru_gradients(grad: Value, reset: Value, update: Value, candidate: Value, state: Value, recalled: Value) -> Any:
    inner = grad * (1 - update) * (1 - candidate * candidate)
    shared = inner * recalled * reset * (1 - reset), grad * (state - candidate) * update * (1 - update)
    return grad * update, *shared, inner, *shared, inner * reset


@native("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Any, ...]:
    inputs, hidden = _room(grad, 3), _room(grad, 3)
    state_grad, *_ = _gru_gradients(grad, *_split(saved, 5), out=(_new(grad), *_split(inputs, 3), *_split(hidden, 3)))
    grads, bias_grads = zip(*(_narrowed(each, grad, has_bias) for each in (inputs, hidden)), strict=True)
    return *grads, state_grad, *bias_grads


def _biased(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x if bias is None else x + bias


def _unfused_lstm(inputs: Any, hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    entry, forget, candidate, exit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + entry.sigmoid() * candidate.tanh()
    return exit.sigmoid() * cell.tanh(), cell, gates


def _unfused_gru(inputs: Any, hidden: Any, state: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    pairs = zip(_biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1), strict=True)
    reset, update, (given, recalled) = pairs
    candidate = (given + torch.add(*reset).sigmoid() * recalled).tanh()
    return candidate + torch.add(*update).sigmoid() * (state - candidate), candidate


def _add_forward_mode(name: str, unfused: Kernel) -> None:
    """PyTorch has no forward derivative for the fused cells, so `unfused` stands in. Nothing reads its last result."""
    (op,) = operators(name)

    def at_autograd(*args: Any) -> Any:
        if is_unwatched(*args) and are_plain(*args[:3]):
            return KERNELS[op](*args)
        return unfused(*args) if forward_ad._current_level >= 0 else op._op_dk(torch._C.DispatchKey.Autograd, *args)

    register(op, at_autograd, f"Autograd{KEY}")


_add_forward_mode("_thnn_fused_lstm_cell", _unfused_lstm)
_add_forward_mode("_thnn_fused_gru_cell", _unfused_gru)
