from .faults import report
from .fold import Reducer, State, emit_fold, emit_sum, pairwise
from .gemm import Epilogue, Placement, Product, Strided, emit_gemm
from .indexing import Selection, Selector, emit_counts, emit_gather, emit_listing, emit_scatter, emit_search
from .map import FusedMap, Position, emit_copy, emit_fill, emit_map, reshaped
from .multi import emit_multi_map
from .rows import Elements, Row, emit_rows
from .scan import Monoid, emit_scan
from .slicing import boxes, scratch_allowance
from .sort import emit_sort
from .window import Fold, Sliding, emit_window

__all__ = [
    "Elements",
    "Epilogue",
    "Fold",
    "FusedMap",
    "Monoid",
    "Placement",
    "Position",
    "Product",
    "Reducer",
    "Row",
    "Selection",
    "Selector",
    "Sliding",
    "State",
    "Strided",
    "boxes",
    "emit_copy",
    "emit_counts",
    "emit_fill",
    "emit_fold",
    "emit_gather",
    "emit_gemm",
    "emit_listing",
    "emit_map",
    "emit_multi_map",
    "emit_rows",
    "emit_scan",
    "emit_scatter",
    "emit_search",
    "emit_sort",
    "emit_sum",
    "emit_window",
    "pairwise",
    "report",
    "reshaped",
    "scratch_allowance",
]
