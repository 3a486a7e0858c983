"""Pickles of format 1 look for the strategies here."""

from ruda.kernels.skeletons.gemm.strategy import ConvAlgorithm, Strategy, TileKind

__all__ = ["ConvAlgorithm", "Strategy", "TileKind"]
