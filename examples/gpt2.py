"""GPT-2 for inference on ruda, from weights named as in Hugging Face's `GPT2LMHeadModel`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruda import dnn, prim
from ruda.kernels import Tensor, asarray, empty

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "relu": "relu"}
# Adding Gumbel noise to the logits makes their argmax a draw from their softmax.
_with_noise = prim.elementwise(lambda logits, uniform, temperature: logits - temperature * prim.log(-prim.log(uniform)))


class GPT2:
    """One text at a time. The keys and values of the tokens so far stay on the device."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> None:
        activation = config.get("activation_function", "gelu_new")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"the activation {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
        named = {name.removeprefix("transformer."): array for name, array in weights.items()}
        layers, self._heads, self._activation = config["n_layer"], config["n_head"], _ACTIVATIONS[activation]
        parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
        self._parameters = {
            name: (asarray(named[f"{name}.weight"], np.float32), asarray(named[f"{name}.bias"], np.float32))
            for name in ("ln_f", *(f"h.{layer}.{part}" for layer in range(layers) for part in parts))
        }
        self._tokens, self._positions = (asarray(named[f"{name}.weight"], np.float32) for name in ("wte", "wpe"))
        self._head = asarray(named["lm_head.weight"], np.float32) if "lm_head.weight" in named else self._tokens
        self.context, width = self._positions.shape
        self._eps, self._end = config.get("layer_norm_epsilon", 1e-5), config.get("eos_token_id")
        scale = (width // self._heads) ** -0.5 if config.get("scale_attn_weights", True) else 1
        self._scales = [
            scale / (1 + layer * bool(config.get("scale_attn_by_inverse_layer_idx"))) for layer in range(layers)
        ]
        self._cache = empty((layers, 2, self._heads, self.context, width // self._heads))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return dnn.layer_norm(x, *self._parameters[name], eps=self._eps)

    def _linear(self, x: Tensor, name: str, activation: str | None = None) -> Tensor:
        weight, bias = self._parameters[name]
        return dnn.linear(x, weight.permute(1, 0), bias, activation=activation)

    def _attend(self, x: Tensor, layer: int, start: int) -> Tensor:
        end = start + len(x)
        heads = self._linear(x, f"h.{layer}.attn.c_attn").reshape(len(x), 3, self._heads, -1).permute(1, 2, 0, 3)
        self._cache[layer, :, :, start:end] = heads[1:]
        keys, values = (self._cache[layer, part, :, :end] for part in (0, 1))
        mixed = dnn.attention(
            heads[0], keys, values, scale=self._scales[layer], is_causal=True, causal_align="bottom_right"
        )
        return self._linear(mixed.permute(1, 0, 2).reshape(x.shape), f"h.{layer}.attn.c_proj")

    def logits(self, tokens: Sequence[int], start: int = 0) -> Tensor:
        """Those of the token after `tokens`, which follow the first `start` of the tokens that it was given before."""
        x = prim.take(self._tokens, list(tokens), 0) + self._positions[start : start + len(tokens)]
        for layer in range(len(self._cache)):
            x += self._attend(self._norm(x, f"h.{layer}.ln_1"), layer, start)
            hidden = self._linear(self._norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc", self._activation)
            x += self._linear(hidden, f"h.{layer}.mlp.c_proj")
        return dnn.linear(self._norm(x[-1], "ln_f"), self._head)

    def generate(self, prompt: Sequence[int], count: int, temperature: float = 0, seed: int = 0) -> Iterator[int]:
        """Up to `count` tokens, ending with the end-of-text token if it comes. A temperature of 0 is greedy."""
        tokens, start = prompt, 0
        for step in range(count):
            scores = self.logits(tokens, start)
            if temperature:
                uniform = prim.random_uniform(scores.shape, seed=seed, offset=step * scores.size)
                scores = _with_noise(scores, uniform, temperature)
            tokens, start = [int(prim.argmax(scores))], start + len(tokens)
            yield tokens[0]
            if tokens[0] == self._end:
                return
