"""Convolution over any number of spatial axes. `ruda.dnn.conv2d` and its kin wrap this layer."""

from ruda.dnn.convolution._forward import conv_forward

__all__ = ["conv_forward"]
