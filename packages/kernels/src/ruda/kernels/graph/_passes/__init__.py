"""The passes, each a function from a graph to one that gives the same results. None knows any particular operator."""

from ruda.kernels.graph._nodes import Graph
from ruda.kernels.graph._passes.epilogues import fuse_epilogues
from ruda.kernels.graph._passes.in_place import update_in_place
from ruda.kernels.graph._passes.joins import join_calls
from ruda.kernels.graph._passes.layouts import choose_layouts
from ruda.kernels.graph._passes.maps import fuse_maps, merge_maps
from ruda.kernels.graph._passes.padding import fold_padding
from ruda.kernels.graph._passes.parts import read_computed_wholes, read_wholes
from ruda.kernels.graph._passes.pieces import fuse_pieces, walk_in_rows
from ruda.kernels.graph._passes.prologues import fuse_prologues
from ruda.kernels.graph._passes.redundancy import drop_dead_work, forward_copies, merge_common_work
from ruda.kernels.graph._passes.repeats import share_repeats

_PASSES = (
    share_repeats,
    drop_dead_work,
    fold_padding,
    update_in_place,
    choose_layouts,
    forward_copies,
    merge_common_work,
    read_computed_wholes,
    fuse_maps,
    drop_dead_work,
    fuse_epilogues,
    join_calls,
    fuse_pieces,
    fuse_prologues,
    merge_maps,
    read_wholes,
    walk_in_rows,
)


def optimized(graph: Graph) -> Graph:
    for each in _PASSES:
        graph = each(graph)
    return graph
