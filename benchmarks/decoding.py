"""A language model's tokens a second, through transformers' `generate` with a static cache and a compiled `forward`.

As in `llama-bench`, the text starts from one token, and only the steps after that are timed. The limit is the time to
read the weights once.
"""

import copy
import dataclasses
import functools
import importlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import llama_cpp, models
from benchmarks.method import Row, Setting, Timer, carrying_on, check, compare, pause, seconds
from ruda import prim
from ruda.kernels import asarray, get_runtime, synchronize

SMOLLM2 = models.Model(
    "SmolLM2-135M",
    "LlamaForCausalLM",
    {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
        "tie_word_embeddings": True,
        "eos_token_id": None,
    },
    ((1, 1),),
)
_TOKENS = 32
_CACHE_LENGTH = 128


class _Clock:
    """A streamer that notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Decoder:
    """Greedy generation from a copy of `module`, with a static cache or with one that grows."""

    def __init__(self, module: Any, device: Any, dtype: torch.dtype, *, static: bool, **options: Any) -> None:
        self.module, self._options = copy.deepcopy(module).to(device), options
        # As `from_pretrained` does, this leaves the rotary frequencies in float32.
        for parameter in self.module.parameters():
            parameter.data = parameter.data.to(dtype)
        if static:
            config = module.config
            options["cache"] = importlib.import_module("transformers").StaticCache(config, _CACHE_LENGTH)
            options["cache"].early_initialization(1, config.num_key_value_heads, config.head_dim, dtype, device)

    def generate(self, count: int, **options: Any) -> Any:
        if "cache" in self._options:
            self._options["cache"].reset()
        prompt = models.example((1, 1)).to(self.module.device)
        return self.module.generate(prompt, max_new_tokens=count, do_sample=False, **self._options, **options)

    def seconds_per_token(self, count: int = _TOKENS) -> float:
        pause()
        clock = _Clock()
        self.generate(1 + count, streamer=clock)
        return (clock.times[-1] - clock.times[1]) / count


def compiled(name: str, module: Any, dtype: torch.dtype) -> Decoder:
    """Our side, with its logits checked against PyTorch's in float32, for the same weights and the same text."""
    torch.compiler.reset()
    ours = Decoder(module, "ruda", dtype, static=True)
    ours.module.forward = torch.compile(ours.module.forward)
    result = ours.generate(8, return_dict_in_generate=True, output_logits=True)
    logits = torch.stack([step.cpu() for step in result.logits], 1)
    check(name, logits, module(result.sequences.cpu()[:, :-1]).logits, dtype)
    return ours


def rounded_model() -> Any:
    """The model in float32, with weights that bfloat16 holds exactly, as the real ones are."""
    module = models.build(SMOLLM2).requires_grad_(False)
    for parameter in module.parameters():
        parameter.copy_(parameter.bfloat16())
    return module


def peers(module: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Timer]:
    eager = [Decoder(module, device, dtype, static=static, disable_compile=True) for static in (False, True)]
    timers: dict[str, Timer] = {
        "eager PyTorch": min(eager, key=lambda each: each.seconds_per_token(8)).seconds_per_token
    }
    if device.type == "cuda":
        # There transformers compiles `forward` by itself, with CUDA graphs.
        inductor = Decoder(module, device, dtype, static=True)
        inductor.generate(8)
        timers["Inductor"] = inductor.seconds_per_token
    if llama_cpp.is_installed():
        timers["llama.cpp"] = llama_cpp.timer(SMOLLM2.name, module, dtype, _TOKENS, on_gpu=device.type == "cuda")
    return timers


def reading(module: Any, dtype: torch.dtype) -> float:
    """The least time in which the device sums as many bytes as the weights have."""
    data = asarray(np.ones(module.num_parameters() * dtype.itemsize // 4, np.float32))
    return min(seconds(functools.partial(prim.sum, data), synchronize, 2) for _ in range(7))


def rows(setting: Setting) -> Iterator[Row]:
    importlib.import_module("ruda.torch")
    for dtype in (torch.float32, torch.bfloat16):
        name = f"{SMOLLM2.name}, {str(dtype).removeprefix('torch.')}, tokens a second"
        if setting.pattern not in name:
            continue
        with carrying_on(name):
            module = rounded_model()
            ours = compiled(name, module, dtype).seconds_per_token
            with torch.inference_mode():
                timers = peers(module, setting.device, dtype)
            timers = {peer: torch.inference_mode()(timer) for peer, timer in timers.items()}
            row = compare("decoding", name, ours, timers, setting.rounds)
            limit = reading(module, dtype)
            get_runtime().empty_cache()
            peer_times = {**row.peers, "reading the weights": limit}
            yield dataclasses.replace(row, share=limit / row.ours, peers=peer_times, as_rate=True)
