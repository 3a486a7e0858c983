"""Shims for libraries that choose among a fixed list of devices. Each is applied when its library is imported."""

from ruda.torch._libraries import (  # noqa: F401
    accelerate,
    diffusers,
    kernels,
    lightning,
    safetensors,
    sentence_transformers,
    torchvision,
    transformers,
)
