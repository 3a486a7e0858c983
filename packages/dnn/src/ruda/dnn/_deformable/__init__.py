"""Deformable convolution: a block of positions is sampled into columns, which the GEMM skeleton multiplies."""
