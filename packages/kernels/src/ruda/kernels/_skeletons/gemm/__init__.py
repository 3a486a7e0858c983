"""The GEMM skeleton: `epilogue(left @ right)`, over views that may never exist in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from ruda.core._dtypes import DType, compute_type
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.axes import is_unit
from ruda.kernels._skeletons.gemm import cpu_blocking, cpu_thin, gpu_tiling
from ruda.kernels._skeletons.gemm.epilogue import Epilogue, Placement
from ruda.kernels._skeletons.gemm.product import Product
from ruda.kernels._skeletons.gemm.views import Patches, Strided, View

__all__ = ["Epilogue", "Patches", "Placement", "Product", "Strided", "View", "panel_format", "plan_gemm"]


def plan_gemm(runtime: Runtime, product: Product) -> Callable[[Sequence[Any]], None]:
    """The launch takes the arrays at the places that the views and the epilogue name."""
    out = product.epilogue.out
    # Vectors lie along the columns, so those should be the output's contiguous axis.
    if out.rows.strides and is_unit(out.rows.strides[-1]):
        product = product.transposed()
    if runtime.schedule == "gpu":
        return gpu_tiling.plan(runtime, product)
    return cpu_thin.plan(runtime, product) or cpu_blocking.plan(runtime, product)


def panel_format(runtime: Runtime, columns: int, dtype: DType) -> tuple[int, DType]:
    """The width and the type of the panels in which a right operand is best stored ahead of time."""
    if runtime.schedule == "gpu":
        return gpu_tiling.panel_width(columns), dtype
    return cpu_blocking.choose_tile(runtime, dtype, columns).width, compute_type(dtype)
