"""The GEMM skeleton on NVIDIA's tensor cores: a choice of tile, and a choice of loader, around one loop."""

from ruda.kernels._skeletons.gemm.tensor.choice import device_refusal, expected_seconds, recipes, strategies
from ruda.kernels._skeletons.gemm.tensor.launch import plan, refusal
from ruda.kernels._skeletons.gemm.tensor.recipe import ConvAlgorithm, Recipe, Strategy, TileKind
from ruda.kernels._skeletons.gemm.tensor.slab import CHUNK_BYTES, ROW_BYTES

__all__ = [
    "CHUNK_BYTES", "ROW_BYTES", "ConvAlgorithm", "Recipe", "Strategy", "TileKind", "device_refusal",
    "expected_seconds", "plan", "recipes", "refusal", "strategies",
]  # fmt: skip
