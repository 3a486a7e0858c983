from ._api import conv_forward
from ._api_backward import conv_data_backward, conv_weight_backward
from ._api_transposed import conv_transpose_forward
from ._tensor_cores import ConvAlgorithm, Strategy, TileKind

__all__ = [
    "ConvAlgorithm",
    "Strategy",
    "TileKind",
    "conv_data_backward",
    "conv_forward",
    "conv_transpose_forward",
    "conv_weight_backward",
]
