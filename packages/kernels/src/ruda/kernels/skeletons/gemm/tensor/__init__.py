"""The GEMM skeleton on NVIDIA's tensor cores: a choice of tile, and a choice of loader, around one loop."""

from ruda.kernels.skeletons.gemm.strategy import ConvAlgorithm, Strategy, TileKind
from ruda.kernels.skeletons.gemm.tensor.choice import device_refusal, expected_seconds, is_offered, recipes, strategies
from ruda.kernels.skeletons.gemm.tensor.k_tile import CHUNK_BYTES, ROW_BYTES
from ruda.kernels.skeletons.gemm.tensor.launch import emit, refusal
from ruda.kernels.skeletons.gemm.tensor.recipe import Recipe

__all__ = [
    "CHUNK_BYTES",
    "ROW_BYTES",
    "ConvAlgorithm",
    "Recipe",
    "Strategy",
    "TileKind",
    "device_refusal",
    "emit",
    "expected_seconds",
    "is_offered",
    "recipes",
    "refusal",
    "strategies",
]
