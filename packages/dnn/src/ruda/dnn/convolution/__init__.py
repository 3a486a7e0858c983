"""Convolution over any number of spatial axes. `ruda.dnn.conv2d` and its kin wrap this layer."""

import typing as _typing

from ruda.core._lazy import export_lazily as _export_lazily

if _typing.TYPE_CHECKING:
    from ruda.dnn.convolution._backward import conv_data_backward, conv_weight_backward
    from ruda.dnn.convolution._forward import conv_forward
    from ruda.dnn.convolution._transposed import conv_transpose_forward
    from ruda.kernels._skeletons.gemm.tensor import ConvAlgorithm, Strategy, TileKind
else:
    _export_lazily(__name__)

__all__ = [
    "ConvAlgorithm",
    "Strategy",
    "TileKind",
    "conv_data_backward",
    "conv_forward",
    "conv_transpose_forward",
    "conv_weight_backward",
]
