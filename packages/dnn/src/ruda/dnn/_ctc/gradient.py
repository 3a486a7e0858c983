"""The gradient, from a filled lattice. A work-group has one frame of one sample."""

import operator
from dataclasses import dataclass

from ruda.dnn._ctc.lattice import NEVER, Lattice, Record, Strided, only_blanks, only_labels
from ruda.dnn._floats import exp_beside_one
from ruda.kernels.dsl import (
    Pointer,
    Value,
    barrier,
    constant,
    device,
    exp,
    group_id,
    group_reduce,
    group_size,
    kernel,
    local_id,
    minimum,
    where,
)
from ruda.kernels.skeletons import axes
from ruda.kernels.skeletons.axes import Divisor, Index
from ruda.kernels.skeletons.scaling import larger


@dataclass(frozen=True)
class Gradient:
    """`out` is like the log-probabilities, and is written `lanes` classes at a time. The others are `[N]`."""

    losses: Pointer
    grad: Strided
    out: Strided
    classes: Value
    lanes: int


def _through(alpha: Value, beta: Value, emission: Value) -> Value:
    """The paths through a state. Alpha and beta both count its own emission."""
    return where(emission == NEVER, NEVER, alpha - emission + beta)


@device
def _weigh(log_probs: Strided, lattice: Lattice, record: Record, frame: Value, sample: Value) -> tuple[Pointer, Value]:
    """Each slot's weight, in place of its alpha, and the total. Slot 0 gets that of all the blanks.

    Every path passes through one state of the frame. So their total makes the weights a distribution, and it has
    the same rounding errors as they do, which the loss has not.
    """
    frames, labels, lanes = record.counts[0], record.counts[1], lattice.lanes
    alpha, beta = lattice.row(sample, 0, frame + 1), lattice.row(sample, 1, frames - frame)
    of_blank, tops = log_probs.picked(frame, sample, record.classes[0]), constant(NEVER, alpha.shift.dtype, lanes)
    for j in range(lattice.first, labels + 1, lattice.pace):
        emissions = log_probs.picked(frame, sample, record.classes.load(j + 1, lanes))
        blanks = only_blanks(_through(alpha.blanks.load(j, lanes), beta.blanks.load(j, lanes), of_blank), j, labels)
        slots = _through(alpha.slots.load(j + 1, lanes), beta.slots.load(j + 1, lanes), emissions)
        slots = only_labels(slots, j + 1, labels)
        alpha.blanks.store(j, blanks)
        alpha.slots.store(j + 1, slots)
        tops = larger(tops, larger(blanks, slots))
    top = group_reduce(tops, larger)
    of_blanks = of_labels = constant(0, top.dtype, lanes)
    for j in range(lattice.first, labels + 1, lattice.pace):
        weights = exp_beside_one(alpha.slots.load(j + 1, lanes) - top)
        alpha.slots.store(j + 1, weights)
        of_blanks, of_labels = of_blanks + exp_beside_one(alpha.blanks.load(j, lanes) - top), of_labels + weights
    all_blanks = group_reduce(of_blanks, operator.add)
    if local_id() == 0:
        alpha.slots[0] = all_blanks
    return alpha.slots, all_blanks + group_reduce(of_labels, operator.add)


@kernel(distinct_buffers=True)
def ctc_gradient(log_probs: Strided, lattice: Lattice, gradient: Gradient, samples: Divisor, begin: Value) -> None:
    """For the frames from `begin` on. It overwrites their rows of alpha."""
    out, classes, lanes = gradient.out, gradient.classes, gradient.lanes
    frame, sample = samples.divmod(group_id())
    frame += begin
    record, line, result = lattice.record(sample, 1), log_probs.at(frame, sample), out.at(frame, sample)
    (_, _, step), (_, _, out_step), scale = log_probs.strides, out.strides, gradient.grad[sample]
    counts = (frame < record.counts[0]) & (gradient.losses[sample] != -NEVER)
    for first in range(local_id() * lanes, classes, group_size() * lanes):
        at = minimum(first, classes - lanes)
        values = where(counts, exp(axes.load_lanes(line, at * step, step, lanes)) * scale, 0)
        axes.store_lanes(result, at * out_step, out_step, values, lanes)
    if not counts:
        return
    weights, total = _weigh(log_probs, lattice, record, frame, sample)
    barrier()
    for slot in range(local_id(), record.counts[1] + 1, group_size()):
        link: Index = record.links[slot]
        if link >= 0:
            weight, own = weights[slot], record.classes[slot]
            while link != 0:
                weight += weights[link]
                link = ~record.links[link]
            result[own * out_step] = (exp(line[own * step]) - weight / total) * scale
