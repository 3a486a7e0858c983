"""Lists on a GPU: 16 bytes for each thread, with neighbouring threads at neighbouring addresses."""

from collections.abc import Sequence
from typing import Any

from ruda.core.dtypes import bool_
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Value, group_size, kernel, local_id, where
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.multi.problem import MultiProblem

# So many elements repay a thread's search for its row, and leave a small model enough work-groups to fill the device.
_THREAD_ELEMENTS = 16


@kernel
def multi_map_gpu(problem: MultiProblem, aligned: Value, lanes: int) -> None:
    chunk = problem.own_chunk()
    whole, of_vectors, of_singles = where(aligned, chunk.count & -lanes, 0), chunk.zeros(lanes), chunk.zeros(1)
    for i in range(local_id() * lanes, whole, group_size() * lanes):
        operands = chunk.load(i, lanes, aligned=True)
        of_vectors = chunk.apply(operands, of_vectors, lambda out, x: out.store(i, x, aligned=True), lanes)
    for i in range(whole + local_id(), chunk.count, group_size()):
        of_singles = chunk.apply(chunk.load(i, 1), of_singles, lambda out, x: out.store(i, x), 1)
    chunk.store_totals(of_vectors, of_singles)


KERNEL = multi_map_gpu


def group_and_chunk(runtime: Runtime) -> tuple[int, int]:
    group = axes.gpu_group(runtime)
    return group, group * _THREAD_ELEMENTS


def _lanes(arrays: Sequence[Ref]) -> int:
    return min(max(axes.GPU_ACCESS_BYTES // max(x.dtype.itemsize for x in arrays), 2), _THREAD_ELEMENTS)


def is_aligned(arrays: Sequence[Ref]) -> bool:
    """Rows that are not get launches of their own, of the same kernel."""
    return not any(x.offset % _lanes(arrays) for x in arrays)


def options(runtime: Runtime, arrays: Sequence[Ref], is_aligned: bool, is_in_place: bool) -> dict[str, Any]:
    return {"aligned": fixed(is_aligned, bool_), "lanes": _lanes(arrays)}
