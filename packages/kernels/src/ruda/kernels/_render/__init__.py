"""Prints traced kernels as OpenCL C or CUDA C++. Nothing else in ruda knows C."""

from ruda.kernels._render.cuda import CudaPrinter
from ruda.kernels._render.opencl import OpenCLPrinter
from ruda.kernels._render.pocl import PoclCpuPrinter

__all__ = ["CudaPrinter", "OpenCLPrinter", "PoclCpuPrinter"]
