"""llama.cpp's time for a token, from `llama-bench` on a GGUF file with a Llama model's weights."""

import functools
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from benchmarks import models
from benchmarks.method import Timer, left_out, pause


@functools.cache
def is_installed() -> bool:
    if shutil.which("llama-bench") is None:
        left_out("llama.cpp", "`llama-bench` is not on the PATH; conda-forge's package llama.cpp has it")
    elif importlib.util.find_spec("gguf") is None:
        left_out("llama.cpp", "it needs `pip install gguf`")
    else:
        return True
    return False


def _write(path: Path, module: Any, dtype: torch.dtype) -> None:
    """The file is only for timing: it has no vocabulary, and its rotary pairs are in Hugging Face's order."""
    gguf, config = importlib.import_module("gguf"), module.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        # llama.cpp takes a norm's weight only in float32.
        kind = gguf.GGMLQuantizationType["BF16" if dtype == torch.bfloat16 and weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _seconds_per_token(path: Path, count: int, options: dict[str, object]) -> float:
    pause()
    options = {"model": path, "n-prompt": 0, "n-gen": count, "repetitions": 1, "output": "json", **options}
    command = ["llama-bench", *(word for name, value in options.items() for word in (f"--{name}", str(value)))]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise SystemExit(f"llama-bench failed on {path}: {run.stderr.strip()}")
    return 1 / float(json.loads(run.stdout)[0]["avg_ts"])


def timer(name: str, module: Any, dtype: torch.dtype, count: int, *, on_gpu: bool) -> Timer:
    """Times the generation of `count` tokens, with or without flash attention, whichever is faster."""
    path = models.export_path(f"{name}-{str(dtype).removeprefix('torch.')}.gguf")
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        _write(partial, module, dtype)
        partial.replace(path)
    fixed = {"threads": torch.get_num_threads(), "n-gpu-layers": 99 if on_gpu else 0}
    timers = [functools.partial(_seconds_per_token, path, count, {**fixed, "flash-attn": flash}) for flash in (0, 1)]
    return min(timers, key=lambda each: each())
