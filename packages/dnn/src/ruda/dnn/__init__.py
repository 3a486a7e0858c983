"""Neural-network operators. Where the docs are silent, they behave like `torch.nn.functional`.

On a CPU they treat denormal floats as zero.
"""

from ruda.dnn._deformable.backward import deform_conv2d_backward
from ruda.dnn._deformable.forward import deform_conv2d
from ruda.dnn._gemm.matmul import linear, matmul
from ruda.dnn._normalization.softmax import log_softmax, softmax
from ruda.dnn._pooling.adaptive import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from ruda.dnn._pooling.maximum import max_pool1d, max_pool2d, max_pool3d
from ruda.dnn.convolution._prepared import PreparedConv, prepare_conv
from ruda.dnn.convolution._ranks import conv1d, conv2d, conv3d

__all__ = [
    "PreparedConv", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "conv1d", "conv2d",
    "conv3d", "deform_conv2d", "deform_conv2d_backward", "linear", "log_softmax", "matmul", "max_pool1d",
    "max_pool2d", "max_pool3d", "prepare_conv", "softmax",
]  # fmt: skip
