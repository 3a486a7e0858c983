"""Fills the lattice. A work-group has one sample, and walks its frames forward for alpha or backward for beta."""

import operator
from dataclasses import dataclass

from ruda.core.dtypes import compute_type, int64
from ruda.dnn._ctc.lattice import NEVER, Lattice, Record, Strided, log_add, only_blanks, only_labels
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    ceil,
    constant,
    device,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_id,
    maximum,
    minimum,
    where,
)
from ruda.kernels.skeletons import report
from ruda.kernels.skeletons.axes import lane_numbers
from ruda.kernels.skeletons.scaling import larger


@dataclass(frozen=True)
class Transcripts:
    """`targets` has a row for each sample, or else `is_joined` and one row for all. A row has `room` for labels."""

    targets: Strided
    input_lengths: Strided
    target_lengths: Strided
    is_joined: Value
    room: Value
    frames: Value
    classes: Value
    blank: Value
    bad_frames: Pointer
    bad_length: Pointer
    bad_label: Pointer


@dataclass(frozen=True)
class Walk:
    """The frames from `begin` to `end`, in the first `ways` directions. It goes on from rows that the lattice holds."""

    begin: Value
    end: Value
    ways: Value


@device
def _checked(given: Value, most: Value, instead: Value | int, reports: Value, fault: Pointer, bound: Value) -> Value:
    wide = given.astype(int64)
    is_valid = (wide >= 0) & (wide <= most)
    if reports and not is_valid:
        report(fault, wide, bound)
    return where(is_valid, wide, instead).astype(most.dtype)


@device
def _read_transcript(given: Transcripts, sample: Value, way: Value, lattice: Lattice) -> tuple[Value, Value]:
    """The numbers of frames and of labels. A bad number becomes 0, and a bad label the blank."""
    record, before, leads = lattice.record(sample, way), constant(0, int64), (way == 0) & (local_id() == 0)
    for other in range(local_id(), where(given.is_joined, sample, 0), group_size()):
        before += minimum(maximum(given.target_lengths[other].astype(int64), 0), given.room)
    start = minimum(group_reduce(before, operator.add), given.room).astype(given.room.dtype)
    room = minimum(given.room - start, lattice.width - lattice.lanes - 2)
    frames = _checked(given.input_lengths[sample], given.frames, 0, leads, given.bad_frames, given.frames)
    labels = _checked(given.target_lengths[sample], room, 0, leads, given.bad_length, given.room - start)
    for slot in range(local_id(), lattice.width, group_size()):
        label = given.blank
        if slot >= 1 and slot <= labels:
            found = given.targets.at(sample, start + slot - 1)[0]
            label = _checked(found, given.classes - 1, given.blank, way == 0, given.bad_label, given.classes)
        record.classes[slot] = label
    if local_id() == 0:
        record.counts[0], record.counts[1] = frames, labels
    barrier()
    return frames, labels


@device
def _link_classes(record: Record, labels: Value) -> None:
    """Slot 0 stands for the blanks. Each class's slots are chained in order, so that its gradient has one owner."""
    for slot in range(local_id(), labels + 1, group_size()):
        own, earlier, later = record.classes[slot], slot - 1, slot + 1
        while earlier >= 0 and record.classes[earlier] != own:
            earlier -= 1
        while later <= labels and record.classes[later] != own:
            later += 1
        link = where(later <= labels, later, 0)
        record.links[slot] = where(earlier < 0, link, ~link)


@kernel(distinct_buffers=True)
def ctc_recursion(
    log_probs: Strided, given: Transcripts, lattice: Lattice, walk: Walk, losses: Pointer, impossible: Value
) -> None:
    """`impossible` is the loss of a target that no path gives. Only a walk over all the frames writes the losses."""
    (sample, way), lanes = divmod(group_id(), walk.ways), lattice.lanes
    record, dtype = lattice.record(sample, way), compute_type(log_probs.data.dtype)
    frames, labels = _read_transcript(given, sample, way, lattice)
    if way == 1:
        _link_classes(record, labels)
    row, nothing = lattice.row(sample, way, 0), constant(NEVER, dtype, lanes)
    for j in range(lattice.first, labels + 1, lattice.pace):
        row.blanks.store(j, where(j + lane_numbers(lanes) == way * labels, 0, nothing))
        row.slots.store(j + 1 - way, nothing)
    shift = taken_out = constant(0, dtype)
    begin, end = minimum(walk.begin, frames), minimum(walk.end, frames)
    for taken in range(where(way == 0, begin, frames - end), where(way == 0, end, frames - begin)):
        barrier()
        frame = where(way == 0, taken, frames - 1 - taken)
        old, new, top = lattice.row(sample, way, taken), lattice.row(sample, way, taken + 1), nothing
        of_blank = log_probs.picked(frame, sample, given.blank)
        for j in range(lattice.first, labels + 1, lattice.pace):
            # Paths come from the label `behind` blank j, and go on to the one `ahead`.
            behind, ahead = j + way, j + 1 - way
            classes = record.classes.load(ahead, lanes)
            at_blank = old.blanks.load(j, lanes)
            to_blank = log_add(at_blank, only_labels(old.slots.load(behind, lanes), behind, labels))
            may_skip = classes != record.classes.load(behind, lanes)
            to_label = log_add(old.slots.load(ahead, lanes), where(may_skip, to_blank, at_blank))
            blanks = only_blanks(to_blank - shift + of_blank, j, labels)
            slots = only_labels(to_label - shift + log_probs.picked(frame, sample, classes), ahead, labels)
            new.blanks.store(j, blanks)
            new.slots.store(ahead, slots)
            top = larger(top, larger(blanks, slots))
        taken_out += shift
        if local_id() == 0:
            new.shift[0] = taken_out
        # Small numbers round less, and whole ones add up exactly.
        highest = group_reduce(top, larger)
        shift = where(abs(highest) < -NEVER, ceil(highest), 0)
    barrier()
    if local_id() == 0 and way == 0 and walk.end - walk.begin == given.frames:
        row = lattice.row(sample, way, frames)
        likelihood = log_add(row.blanks[labels], where(labels > 0, row.slots[labels], NEVER))
        losses[sample] = where(likelihood == NEVER, impossible, 0 - likelihood - taken_out)


@kernel(distinct_buffers=True)
def ctc_unpack(lattice: Lattice, alpha: Pointer, beta: Pointer, samples: Value, states: Value) -> None:
    """A work-group has one frame of one sample, and writes its states in the order of the path."""
    frame, sample = divmod(group_id(), samples)
    counts = lattice.record(sample, 0).counts
    frames, labels = counts[0], counts[1]
    for way, out in enumerate((alpha, beta)):
        row = lattice.row(sample, way, where(frame < frames, frames - frame if way else frame + 1, 0))
        for state in range(local_id(), states, group_size()):
            value = constant(NEVER, row.shift.dtype)
            if frame < frames and state <= 2 * labels:
                value = where(state & 1 == 0, row.blanks, row.slots)[(state + 1) >> 1] + row.shift[0]
            out[group_id() * states + state] = value
