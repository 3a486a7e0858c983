"""The GEMM skeleton: `epilogue(left @ right)`, over views that may never exist in memory."""

from ruda.core._dtypes import DType, compute_type
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels._skeletons.axes import is_unit
from ruda.kernels._skeletons.gemm import cpu_blocking, cpu_thin, gpu_tiling
from ruda.kernels._skeletons.gemm.epilogue import Epilogue, Placement
from ruda.kernels._skeletons.gemm.product import Product
from ruda.kernels._skeletons.gemm.views import Patches, Slide, Strided, Transposed, View
from ruda.kernels._skeletons.steps import Step

__all__ = [
    "Epilogue", "Patches", "Placement", "Product", "Slide", "Strided", "Transposed", "View", "panel_format",
    "plan_gemm", "tilings",
]  # fmt: skip


def plan_gemm(runtime: Runtime, product: Product, tiling: str | None = None) -> Step:
    """The step takes the arrays at the places that the views and the epilogue name.

    `tiling` is one of `tilings`. Without it, a model of the device chooses.
    """
    if not _reads_deep_patches(runtime, product):
        product = product.by_rows()
    if runtime.schedule == "gpu":
        return gpu_tiling.plan(runtime, product, tiling)
    thin = cpu_thin.plan(runtime, product) if tiling is None else None
    return thin or cpu_blocking.plan(runtime, product, tiling)


def _reads_deep_patches(runtime: Runtime, product: Product) -> bool:
    """On the left, a CPU reads these in place. That saves more than storing the sums one by one costs."""
    is_in_place = runtime.schedule == "cpu" and isinstance(product.left, Patches) and is_unit(product.left.step)
    _, _, columns, depth = product.sizes()
    return is_in_place and columns >= 16 and depth >= 256


def tilings(runtime: Runtime, dtype: DType) -> list[str]:
    """The names of the ways to tile a product of this type, for a tuner to try."""
    schedule = gpu_tiling if runtime.schedule == "gpu" else cpu_blocking
    return list(schedule.tilings(runtime, compute_type(dtype)))


def panel_format(runtime: Runtime, columns: int, dtype: DType) -> tuple[int, DType]:
    """The width and the type of the panels in which a right operand is best stored ahead of time."""
    if runtime.schedule == "gpu":
        return gpu_tiling.panel_width(columns), dtype
    return cpu_blocking.choose_tile(runtime, dtype, columns).width, compute_type(dtype)
