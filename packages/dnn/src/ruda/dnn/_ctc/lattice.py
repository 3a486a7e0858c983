"""The lattice of one sample: its frames by its states, which are a blank before, between and after its labels.

A row of the lattice holds the blanks and then the labels, so that a vector of either is one access. Label `i` has
slot `i + 1`. Blank `j` then lies between the slots `j` and `j + 1`, whichever way the frames are walked.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ruda.core.dtypes import DType, int32
from ruda.core.metadata import dense
from ruda.dnn._floats import exp_beside_one
from ruda.kernels.dsl import Pointer, Value, group_size, local_id, log1p, maximum, minimum, vector, where
from ruda.kernels.dsl.arguments import index, pointer, size
from ruda.kernels.plan import Builder, Ref
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Index

NEVER = -math.inf


def log_add(a: Value, b: Value) -> Value:
    """`log(exp(a) + exp(b))`."""
    top = maximum(a, b)
    return where(top == NEVER, top, top + log1p(exp_beside_one(-abs(a - b))))


@dataclass(frozen=True)
class Strided:
    """An array with its strides. If a vector's lanes lie along the last, that is compiled in where it is 0 or 1."""

    data: Pointer
    strides: tuple[Index, ...]

    @staticmethod
    def of(x: Ref, lanes_along_last: bool = False) -> Strided:
        *outer, last = x.strides
        return Strided(pointer(x), (*map(index, outer), (axes.stride_of if lanes_along_last else index)(last)))

    def at(self, *coordinates: Index) -> Pointer:
        return self.data + axes.dot(coordinates, self.strides[: len(coordinates)])

    def __getitem__(self, position: Index) -> Value:
        """An element of an array of one axis."""
        return self.at(position)[0]

    def picked(self, frame: Index, sample: Index, classes: Value) -> Value:
        """The elements of these classes, a lane for each, in an array `[T, N, C]`."""
        line = self.at(frame, sample)
        return vector([line[classes[lane] * self.strides[2]] for lane in range(classes.lanes)])


def lanes_and_width(plan: Builder, labels: int, dtype: DType) -> tuple[int, int]:
    """The states that a work-item takes at a time, and the room that a row has for its blanks, and again for labels."""
    lanes = axes.cpu_lanes(plan.runtime, dtype) if plan.runtime.schedule == "cpu" else 1
    return lanes, axes.round_up(labels + 2, lanes) + lanes


class History(NamedTuple):
    """Which rows a `Lattice` keeps."""

    rows: int
    bits: int
    checkpoints: int = 1

    @staticmethod
    def within(frames: int, most_rows: int) -> History:
        """All the rows if they fit, and else stretches of at least the root of their number, with checkpoints."""
        if frames < max(most_rows, 4):
            return History(frames + 1, frames.bit_length())
        bits = max(most_rows.bit_length() - 2, frames.bit_length() // 2)
        checkpoints = (frames >> bits) + 1
        return History(checkpoints + 2**bits - 1, bits, checkpoints)


@dataclass(frozen=True)
class Lattice:
    """For each sample and each of `ways` directions: `rows` rows of log-probabilities, and a record of integers.

    Row 0 is the start, and row `k` has taken `k` frames. The latest `2 ** bits` rows are kept and, as far as there is
    room for `checkpoints`, the multiples of that. A row's last element is the whole number that was taken out of the
    others. A record has the class in each slot; for each slot the next of the same class, or 0, with its bits inverted
    if an earlier one has that class too; and the numbers of frames and labels.
    """

    values: Pointer
    records: Pointer
    ways: Value
    rows: Value
    bits: Value
    checkpoints: Value
    width: Value
    lanes: int

    @staticmethod
    def of(plan: Builder, samples: int, ways: int, history: History, labels: int, dtype: DType) -> Lattice:
        """Scratch memory for targets of up to so many `labels`."""
        lanes, width = lanes_and_width(plan, labels, dtype)
        values = plan.empty(dense((samples, ways, history.rows, 2 * width + 1), dtype))
        records = plan.empty(dense((samples, ways, 2 * width + 2), int32))
        kept = size(history.rows), size(history.bits), size(history.checkpoints)
        return Lattice(pointer(values), pointer(records), size(ways), *kept, size(width), lanes)

    def row(self, sample: Index, way: Index, taken: Index) -> Row:
        lap = taken >> self.bits
        since = taken - (lap << self.bits)
        own = where(since == 0, minimum(lap, self.checkpoints - 1), self.checkpoints - 1 + since)
        number = (sample * self.ways + way) * self.rows + own
        start = self.values + number * (2 * self.width + 1)
        return Row(start, start + self.width, start + 2 * self.width)

    def record(self, sample: Index, way: Index) -> Record:
        start = self.records + (sample * self.ways + way) * (2 * self.width + 2)
        return Record(start, start + self.width, start + 2 * self.width)

    @property
    def first(self) -> Value:
        """The first blank of this work-item, whose next is a `pace` further on."""
        return local_id() * self.lanes

    @property
    def pace(self) -> int:
        return group_size() * self.lanes


@dataclass(frozen=True)
class Row:
    blanks: Pointer
    slots: Pointer
    shift: Pointer


@dataclass(frozen=True)
class Record:
    classes: Pointer
    links: Pointer
    counts: Pointer


def only_labels(values: Value, first_slot: Index, labels: Value) -> Value:
    """`values` in the slots that hold one of the sample's `labels`."""
    slots = first_slot + axes.lane_numbers(values.lanes)
    return where((slots >= 1) & (slots <= labels), values, NEVER)


def only_blanks(values: Value, first: Index, labels: Value) -> Value:
    return where(first + axes.lane_numbers(values.lanes) <= labels, values, NEVER)
