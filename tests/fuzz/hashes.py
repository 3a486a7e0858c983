"""Runs a graph on the host, with a hash in place of each formula and operator. It compiles nothing, and never rounds.

So two graphs give the same bits only if the same values flow through the same steps. An operator's hash has just the
identities that its traits promise.
"""

import itertools
import zlib

import numpy as np

from ruda.kernels.graph._formulas import POSITIONS, Term
from ruda.kernels.graph._nodes import Apply, Launch, Map, Piecewise
from ruda.kernels.graph._passes.parts import imaginary_part, real_part
from ruda.kernels.graph._planning import opened
from ruda.kernels.graph._views import nbytes
from ruda.kernels.plan import Ref, Scalar
from ruda.kernels.skeletons.map import unchanged


def _mix(*parts):
    """Position by position."""
    state = np.uint64(1)
    for part in parts:
        state = (state ^ np.asarray(part).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        state = state ^ (state >> np.uint64(29))
    return state


def _digest(*parts):
    texts = (repr(x.shape).encode() + x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in parts)
    return zlib.crc32(b"".join(texts))


def _positions(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def _without_zero_borders(x):
    return x[tuple(slice(min(at, default=0), max(at, default=-1) + 1) for at in np.nonzero(x))]


def _without_repeats(x, axis):
    return np.array([next(run) for _, run in itertools.groupby(np.moveaxis(x, axis, 0), np.ndarray.tobytes)])


class Machine:
    """The memory of a graph's arrays. Only that of its inputs starts out the same in every machine."""

    def __init__(self, graph):
        self._graph, self._rng = graph, np.random.default_rng(len(graph.nodes))
        self.memory = {x: self._noise(x, np.random.default_rng(at)) for at, x in enumerate(graph.inputs)}
        run = {Map: self._map, Piecewise: self._piecewise, Apply: self._apply, Launch: self._launch}
        with np.errstate(over="ignore"):
            for node in graph.nodes:
                run[type(node)](node)

    @staticmethod
    def _noise(array, rng):
        return rng.integers(1, 256, nbytes(array.layout), np.uint8)

    def view(self, x):
        size = x.dtype.itemsize
        if x.array is POSITIONS:
            return sum((at * step for at, step in zip(np.indices(x.shape), x.strides, strict=True)), np.int64(x.offset))
        if x.array not in self.memory:
            self.memory[x.array] = self._noise(x.array, self._rng if x.array.data is None else np.random.default_rng(0))
        if not x.size:
            return np.empty(x.shape, f"u{size}")
        return np.ndarray(x.shape, f"u{size}", self.memory[x.array], x.offset * size, [n * size for n in x.strides])

    def _value(self, x, done):
        if isinstance(x, Ref):
            return np.array(self.view(x)).astype(f"u{x.dtype.itemsize}")
        if isinstance(x, Scalar):
            number = x.value if x.source is None else x.convert(self._graph.numbers[x.source])
            is_varying = x.source in self._graph.varying
            # Zero has the bits that an operator's own padding has, and keeps them through a cast.
            return (_mix(_digest(number, is_varying)) * (is_varying or number != 0)).astype(f"u{x.dtype.itemsize}")
        assert isinstance(x, Term)
        if x.formula in (real_part, imaginary_part):
            bits = self._value(x.operands[0], done) >> np.uint64(32 * (x.formula is imaginary_part))
            return bits.astype(np.uint32)
        if x not in done:
            operands = [self._value(each, done) for each in x.operands]
            name = getattr(getattr(x.formula, "signature", x), "formula", x.formula)
            is_hashed = x.formula is not unchanged or operands[0] != 0
            done[x] = (_mix(id(name), x.result, *operands) * is_hashed).astype(f"u{x.dtype.itemsize}")
        return done[x]

    def _check_overlaps(self, reads, writes):
        for a, b in (*itertools.product(reads, writes), *itertools.combinations(writes, 2)):
            assert a == b or not np.shares_memory(self.view(a), self.view(b)), "a launch would race with itself"

    def _map(self, node):
        self._check_overlaps(node.reads, node.writes)
        assert all(x.shape == node.shape for x in (*node.reads, *node.writes))
        done = {}
        for x, value in zip(node.writes, [self._value(each, done) for each in node.values], strict=True):
            self.view(x)[...] = value

    def _piecewise(self, node):
        """The pieces run at once, so none may touch what another writes."""
        for a, b in itertools.permutations(node.maps, 2):
            for x, y in itertools.product(a.writes, (*b.reads, *b.writes)):
                assert x.array is not y.array or not np.shares_memory(self.view(x), self.view(y)), "pieces would race"
        for each in node.maps:
            self._map(each)

    def _launch(self, node):
        """A kernel has been compiled for its operands' strides."""
        digest = _digest(node.names, *(part for x in node.call.refs for part in (x.strides, self.view(x))))
        for x in node.call.writes:
            self.view(x)[...] = _mix(digest, _positions(x.shape))

    def _apply(self, node):
        self._check_overlaps([x for x in node.reads if x not in node.updated], {*node.writes} - {*node.spoiled})
        if node.prologue:
            self._map(node.prologue)
        traits, runtime = node.operator.traits, self._graph.runtime
        given = node.arguments_with(lambda x: self._value(x, {}))
        if node.operator.name == "join":
            self.view(node.results[0])[...] = np.concatenate(given["parts"], given["axis"])
        elif pieces := opened(runtime, node):
            self._piecewise(pieces)
        else:
            for name, axis in (traits.repeats(node.arguments) if traits.repeats else {}).items():
                given[name] = _without_repeats(given[name], axis)
            joins = traits.joins(runtime, node.arguments) if traits.joins else {}
            columns = [[*map(_digest, np.moveaxis(given.pop(name), axis, 0))] for name, axis in joins.items()]
            operands = [x for value in given.values() for x in (value if isinstance(value, list) else [value])]
            arrays = [x for x in operands if isinstance(x, np.ndarray | np.generic)]
            arrays = map(_without_zero_borders, arrays) if traits.with_padding else arrays
            options = [] if traits.with_padding or traits.options else [x for x in operands if isinstance(x, int | str)]
            digest = _digest(node.operator.name, options, *arrays)
            for at, x in enumerate(node.updated + node.made):
                self.view(x)[...] = _mix(digest, at, _positions((*x.shape[:-1], 1) if joins else x.shape), *columns)
        if node.epilogue:
            self._map(node.epilogue)
        for unstored in (*(node.prologue.writes if node.prologue else ()), *(node.results if node.epilogue else ())):
            del self.memory[unstored.array]


def sharing(owners):
    return [owners.index(each) for each in owners]


def assert_equivalent(graph, other):
    before, after = Machine(graph), Machine(other)
    for array in graph.inputs:
        np.testing.assert_array_equal(after.memory[array], before.memory[array])
    for old, new in zip(graph.results, other.results, strict=True):
        np.testing.assert_array_equal(after.view(new), before.view(old))
        assert new[:] == old[:]
    assert sharing([*other.inputs, *(x.array for x in other.results)]) == sharing(
        [*graph.inputs, *(x.array for x in graph.results)]
    )
