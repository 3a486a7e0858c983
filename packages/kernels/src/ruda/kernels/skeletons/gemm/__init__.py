"""The GEMM skeleton: `epilogue(left @ right)`, over views that may never exist in memory."""

from ruda.core.dtypes import DType, compute_type
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import is_unit
from ruda.kernels.skeletons.gemm import cpu_blocking, cpu_thin, gpu_thin, gpu_tiling
from ruda.kernels.skeletons.gemm.epilogue import Epilogue, Placement
from ruda.kernels.skeletons.gemm.panels import emit_panels, panel_view
from ruda.kernels.skeletons.gemm.product import Product
from ruda.kernels.skeletons.gemm.thin import ThinProduct
from ruda.kernels.skeletons.gemm.views import Patches, Slide, Strided, Transposed, View
from ruda.kernels.skeletons.pairs import Steps

__all__ = [
    "Epilogue",
    "Patches",
    "Placement",
    "Product",
    "Slide",
    "Strided",
    "Transposed",
    "View",
    "emit_gemm",
    "emit_panels",
    "panel_format",
    "panel_view",
    "tilings",
]


def emit_gemm(plan: Builder, product: Product, tiling: str | None = None) -> None:
    """`tiling` is one of `tilings`. Without it, a model of the device chooses.

    On a CPU, a right operand that is steady is packed once, unless the rows are so few that it is read in place.
    """
    if not _reads_long_patches(plan.runtime, product):
        product = product.by_rows()
    for_thin, general = (gpu_thin, gpu_tiling) if plan.runtime.schedule == "gpu" else (cpu_thin, cpu_blocking)
    thin = ThinProduct.of(product) if tiling is None else None
    if thin is None or not for_thin.emit(plan, thin):
        general.emit(plan, product, tiling)


def _reads_long_patches(runtime: Runtime, product: Product) -> bool:
    """On the left, a CPU reads these in place. That saves more than storing the sums one by one costs."""
    is_in_place = runtime.schedule == "cpu" and isinstance(product.left, Patches) and is_unit(product.left.step)
    _, _, columns, k = product.sizes()
    return is_in_place and columns >= 16 and k >= 256


def tilings(runtime: Runtime, dtype: DType) -> list[str]:
    """The names of the ways to tile a product of this type, for a tuner to try."""
    schedule = gpu_tiling if runtime.schedule == "gpu" else cpu_blocking
    return list(schedule.tilings(runtime, compute_type(dtype)))


def panel_format(runtime: Runtime, columns: int, dtype: DType) -> tuple[int, DType]:
    """The width and the type of the panels in which a right operand is best stored ahead of time."""
    if runtime.schedule == "gpu":
        return gpu_tiling.panel_width(columns), dtype
    stored = dtype if Steps.of(runtime, dtype).are_pairs else compute_type(dtype)
    return cpu_blocking.choose_tile(runtime, dtype, columns).width, stored
