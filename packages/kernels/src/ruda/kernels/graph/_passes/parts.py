"""Reads whole complex numbers where a map reads their real or imaginary parts.

Such a read can be fused with what computes the numbers, and is one of neighbouring elements where a part's is not.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ruda.core.dtypes import COMPLEX_PART
from ruda.core.metadata import extent
from ruda.kernels.dsl import Value
from ruda.kernels.dsl.complex import Complex
from ruda.kernels.graph._formulas import Expression, Term, substituted
from ruda.kernels.graph._nodes import Graph, Map, Node
from ruda.kernels.plan import Array, Ref


def real_part(z: Complex) -> Value:
    return z.real


def imaginary_part(z: Complex) -> Value:
    return z.imag


def _of_whole(x: Ref, within: Ref) -> Expression:
    """`x` as a formula of complex numbers, if it is a part of some that lie `within` a view."""
    if COMPLEX_PART[within.dtype] != x.dtype or any(stride % 2 for stride in x.strides):
        return x
    whole = x._replace(strides=tuple(stride // 2 for stride in x.strides), offset=x.offset // 2, dtype=within.dtype)
    (low, high), (least, most) = extent(whole), extent(within)
    part = imaginary_part if x.offset % 2 else real_part
    return Term(part, (whole,), (x.dtype,)) if least <= low and high <= most else x


def _reading_wholes(graph: Graph, is_chosen: Callable[[Array], bool]) -> Graph:
    views = (*graph.arguments, *(x for node in graph.nodes for x in node.writes))
    wholes = {x.array: x for x in views if x.dtype in COMPLEX_PART and is_chosen(x.array)}

    def changed(node: Node) -> Node:
        if not isinstance(node, Map):
            return node
        written = {x.array for x in node.writes}
        found = {x: _of_whole(x, wholes[x.array]) for x in node.reads if x.array in wholes and x.array not in written}
        return dataclasses.replace(node, values=substituted(node.values, lambda x: found.get(x, x))) if found else node

    return graph.with_nodes([*map(changed, graph.nodes)]) if wholes else graph


def read_computed_wholes(graph: Graph) -> Graph:
    """Only those that a map writes. Other parts stay as they are for now, since a prologue can read nothing complex."""
    return _reading_wholes(graph, lambda array: any(isinstance(graph.nodes[at], Map) for at in graph.writers[array]))


def read_wholes(graph: Graph) -> Graph:
    return _reading_wholes(graph, lambda _: True)
