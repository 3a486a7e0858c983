"""The gates of LSTM and GRU cells, which PyTorch expects an outside device to fuse."""

from typing import Any

from ruda import prim
from ruda.kernels import Tensor, empty
from ruda.kernels.dsl import Value, tanh
from ruda.torch._dispatch import native


def _split(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    return tuple(x.reshape(len(x), parts, x.shape[1] // parts).swapaxes(0, 1))


def _room(like: Tensor, parts: int) -> Tensor:
    return empty((len(like), parts * like.shape[1]), like.dtype, runtime=like.runtime)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@prim.elementwise
def _lstm(entry: Any, forget: Any, candidate: Any, exit: Any, cell: Value) -> tuple[Any, ...]:
    entry, forget, candidate, exit = prim.sigmoid(entry), prim.sigmoid(forget), tanh(candidate), prim.sigmoid(exit)
    cell = forget * cell + entry * candidate
    return exit * tanh(cell), cell, entry, forget, candidate, exit


@native("_thnn_fused_lstm_cell")
def lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any, hidden_bias: Any) -> tuple[Tensor, ...]:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    output, cell, *_ = _lstm(*_split(gates, 4), cell, out=(None, None, *_split(gates, 4)))
    return output, cell, gates


@prim.elementwise
def _lstm_gradients(old: Value, new: Value, grad: Value, cell_grad: Value, *gates: Value) -> tuple[Value, ...]:
    (entry, forget, candidate, exit), squashed = gates, tanh(new)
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
    old_grad, *_ = _lstm_gradients(old, new, *grads, *_split(gates, 4), out=(None, *_split(gate_grads, 4)))
    return gate_grads, old_grad, prim.sum(gate_grads, 0) if has_bias else None


@prim.elementwise
def _gru(state: Value, *gates: Any) -> tuple[Any, ...]:
    reset, update = prim.sigmoid(gates[0] + gates[3]), prim.sigmoid(gates[1] + gates[4])
    candidate = tanh(gates[2] + reset * gates[5])
    return candidate + update * (state - candidate), reset, update, candidate, state, gates[5]


@native("_thnn_fused_gru_cell")
def gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any, hidden_bias: Any) -> tuple[Tensor, ...]:
    gates, saved = (*_split(_biased(inputs, input_bias), 3), *_split(_biased(hidden, hidden_bias), 3)), _room(state, 5)
    return _gru(state, *gates, out=(None, *_split(saved, 5)))[0], saved


@prim.elementwise
def _gru_gradients(grad: Value, reset: Value, update: Value, candidate: Value, state: Value, recalled: Value) -> Any:
    inner = grad * (1 - update) * (1 - candidate * candidate)
    shared = inner * recalled * reset * (1 - reset), grad * (state - candidate) * update * (1 - update)
    return grad * update, *shared, inner, *shared, inner * reset


@native("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Any, ...]:
    inputs, hidden = _room(grad, 3), _room(grad, 3)
    state_grad, *_ = _gru_gradients(grad, *_split(saved, 5), out=(None, *_split(inputs, 3), *_split(hidden, 3)))
    return inputs, hidden, state_grad, *(prim.sum(each, 0) if has_bias else None for each in (inputs, hidden))
