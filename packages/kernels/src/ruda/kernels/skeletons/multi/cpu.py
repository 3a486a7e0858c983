"""Lists on a CPU: a work-group walks its chunk in vectors."""

from collections.abc import Sequence
from typing import Any

from ruda.core.dtypes import bool_
from ruda.kernels._runtime.interface import Runtime
from ruda.kernels.dsl import Value, kernel
from ruda.kernels.dsl.arguments import fixed
from ruda.kernels.plan import Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.multi.problem import MultiProblem
from ruda.kernels.skeletons.streams import is_worth_streaming

_CHUNK = 2**14


@kernel
def multi_map_cpu(problem: MultiProblem, streaming: Value, lanes: int) -> None:
    chunk = problem.own_chunk()
    whole, of_vectors, of_singles = chunk.count & -lanes, chunk.zeros(lanes), chunk.zeros(1)
    for i in range(0, whole, lanes):
        of_vectors = chunk.apply(chunk.load(i, lanes), of_vectors, lambda out, x: out.stream(i, x, streaming), lanes)
    for i in range(whole, chunk.count):
        of_singles = chunk.apply(chunk.load(i, 1), of_singles, lambda out, x: out.store(i, x), 1)
    chunk.store_totals(of_vectors, of_singles)


KERNEL = multi_map_cpu


def group_and_chunk(runtime: Runtime) -> tuple[int, int]:
    return 1, _CHUNK


def is_aligned(arrays: Sequence[Ref]) -> bool:
    """A CPU's vectors may start anywhere."""
    return True


def options(runtime: Runtime, arrays: Sequence[Ref], is_aligned: bool, is_in_place: bool) -> dict[str, Any]:
    # Two vectors at a time overlap the latencies of a long formula. In place, the lines are in the cache already.
    lanes = min(2 * axes.cpu_lanes(runtime, *{x.dtype for x in arrays}), 16)
    return {"streaming": fixed(not is_in_place and is_worth_streaming(arrays), bool_), "lanes": lanes}
