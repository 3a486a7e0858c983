"""Direct kernels. They take every problem, and are the fastest where a group has too few channels for a GEMM."""
