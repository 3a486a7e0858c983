"""The skeletons that move elements by index: gathering, scattering, finding what is set, and searching."""

from ruda.kernels.skeletons.indexing.compaction import emit_counts, emit_listing
from ruda.kernels.skeletons.indexing.gather import emit_gather, emit_offsets
from ruda.kernels.skeletons.indexing.scatter import Reduction, emit_scatter, wants_wider_copy
from ruda.kernels.skeletons.indexing.search import emit_search
from ruda.kernels.skeletons.indexing.selection import Selection, Selector

__all__ = [
    "Reduction",
    "Selection",
    "Selector",
    "emit_counts",
    "emit_gather",
    "emit_listing",
    "emit_offsets",
    "emit_scatter",
    "emit_search",
    "wants_wider_copy",
]
