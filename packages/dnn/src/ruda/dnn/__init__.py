"""Neural-network operators. Where the docs are silent, they behave like `torch.nn.functional`.

On a CPU they may treat denormal floats as zero.
"""

import typing as _typing

from ruda.core._lazy import export_lazily as _export_lazily

if _typing.TYPE_CHECKING:
    from ruda.dnn import convolution as convolution
    from ruda.dnn._attention.operators import attention, attention_backward, attention_with_stats
    from ruda.dnn._ctc.operators import ctc_alpha_beta, ctc_loss, ctc_loss_backward
    from ruda.dnn._deformable.backward import deform_conv2d_backward
    from ruda.dnn._deformable.forward import deform_conv2d
    from ruda.dnn._gemm.linear_backward import linear_backward
    from ruda.dnn._gemm.matmul import linear, matmul
    from ruda.dnn._grid_sampling.operators import grid_sample, grid_sample_backward
    from ruda.dnn._interpolation.operators import interpolate, interpolate_backward
    from ruda.dnn._normalization.channels import (
        batch_norm,
        batch_norm_backward,
        batch_norm_with_stats,
        group_norm,
        group_norm_backward,
        group_norm_with_stats,
    )
    from ruda.dnn._normalization.cross_entropy import cross_entropy, cross_entropy_backward
    from ruda.dnn._normalization.layer import (
        layer_norm,
        layer_norm_backward,
        layer_norm_with_stats,
        rms_norm,
        rms_norm_backward,
        rms_norm_with_stats,
    )
    from ruda.dnn._normalization.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
    from ruda.dnn._pooling.adaptive import (
        adaptive_avg_pool1d,
        adaptive_avg_pool1d_backward,
        adaptive_avg_pool2d,
        adaptive_avg_pool2d_backward,
        adaptive_avg_pool3d,
        adaptive_avg_pool3d_backward,
        adaptive_max_pool1d,
        adaptive_max_pool1d_with_indices,
        adaptive_max_pool1d_with_indices_backward,
        adaptive_max_pool2d,
        adaptive_max_pool2d_with_indices,
        adaptive_max_pool2d_with_indices_backward,
        adaptive_max_pool3d,
        adaptive_max_pool3d_with_indices,
        adaptive_max_pool3d_with_indices_backward,
    )
    from ruda.dnn._pooling.average import (
        avg_pool1d,
        avg_pool1d_backward,
        avg_pool2d,
        avg_pool2d_backward,
        avg_pool3d,
        avg_pool3d_backward,
    )
    from ruda.dnn._pooling.maximum import (
        max_pool1d,
        max_pool1d_with_indices,
        max_pool1d_with_indices_backward,
        max_pool2d,
        max_pool2d_with_indices,
        max_pool2d_with_indices_backward,
        max_pool3d,
        max_pool3d_with_indices,
        max_pool3d_with_indices_backward,
    )
    from ruda.dnn.convolution._backward import conv_bias_backward
    from ruda.dnn.convolution._prepared import PreparedConv, prepare_conv
    from ruda.dnn.convolution._ranks import conv1d, conv2d, conv3d
    from ruda.dnn.convolution._ranks_backward import (
        conv1d_weight_backward,
        conv1d_x_backward,
        conv2d_weight_backward,
        conv2d_x_backward,
        conv3d_weight_backward,
        conv3d_x_backward,
    )
    from ruda.dnn.convolution._ranks_transposed import (
        conv_transpose1d,
        conv_transpose1d_weight_backward,
        conv_transpose1d_x_backward,
        conv_transpose2d,
        conv_transpose2d_weight_backward,
        conv_transpose2d_x_backward,
        conv_transpose3d,
        conv_transpose3d_weight_backward,
        conv_transpose3d_x_backward,
    )
    from ruda.kernels._skeletons.gemm.tensor import ConvAlgorithm, Strategy, TileKind
else:
    _export_lazily(__name__)

__all__ = [
    "ConvAlgorithm",
    "PreparedConv",
    "Strategy",
    "TileKind",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool1d_backward",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "adaptive_avg_pool3d",
    "adaptive_avg_pool3d_backward",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool1d_with_indices_backward",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool2d_with_indices_backward",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_with_indices",
    "adaptive_max_pool3d_with_indices_backward",
    "attention",
    "attention_backward",
    "attention_with_stats",
    "avg_pool1d",
    "avg_pool1d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "avg_pool3d",
    "avg_pool3d_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_with_stats",
    "conv1d",
    "conv1d_weight_backward",
    "conv1d_x_backward",
    "conv2d",
    "conv2d_weight_backward",
    "conv2d_x_backward",
    "conv3d",
    "conv3d_weight_backward",
    "conv3d_x_backward",
    "conv_bias_backward",
    "conv_transpose1d",
    "conv_transpose1d_weight_backward",
    "conv_transpose1d_x_backward",
    "conv_transpose2d",
    "conv_transpose2d_weight_backward",
    "conv_transpose2d_x_backward",
    "conv_transpose3d",
    "conv_transpose3d_weight_backward",
    "conv_transpose3d_x_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "ctc_alpha_beta",
    "ctc_loss",
    "ctc_loss_backward",
    "deform_conv2d",
    "deform_conv2d_backward",
    "grid_sample",
    "grid_sample_backward",
    "group_norm",
    "group_norm_backward",
    "group_norm_with_stats",
    "interpolate",
    "interpolate_backward",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_with_stats",
    "linear",
    "linear_backward",
    "log_softmax",
    "log_softmax_backward",
    "matmul",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool1d_with_indices_backward",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool2d_with_indices_backward",
    "max_pool3d",
    "max_pool3d_with_indices",
    "max_pool3d_with_indices_backward",
    "prepare_conv",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_with_stats",
    "softmax",
    "softmax_backward",
]  # fmt: skip
