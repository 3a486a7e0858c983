from ._backward import conv_data_backward, conv_weight_backward
from ._forward import conv_forward
from ._tensor_cores import ConvAlgorithm, Strategy, TileKind
from ._transposed import conv_transpose_forward

__all__ = [
    "ConvAlgorithm",
    "Strategy",
    "TileKind",
    "conv_data_backward",
    "conv_forward",
    "conv_transpose_forward",
    "conv_weight_backward",
]
