"""Keeps the sums of a scatter on a CPU from stalling where very many samples fall on one pixel.

After about one sample in a thousand, the sums that it touched are *carried* to a hash table, and only what that
addition rounds off stays behind. So no running sum grows long, however the samples fall.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ruda.core.dtypes import DType, int32, int64, uint32, uint64
from ruda.core.metadata import dense
from ruda.kernels.dsl import Pointer, Value, constant, device, where
from ruda.kernels.dsl.arguments import pointer, size
from ruda.kernels.dsl.intrinsics import as_value
from ruda.kernels.plan import Builder
from ruda.kernels.skeletons.axes import Index

# Near 2^32 over the golden ratio, so that its multiples fall evenly even if only every n-th is taken.
_GOLDEN = 0x9E3779B1
_PERIOD = 1024
# Multiples that fall in some n-th of their range are at least n over this apart.
_UNEVENNESS = 3
_EMPTY = -1


def chosen(batch: Index) -> Value:
    """The sample to carry after, in the batch with this number. Most batches are too short to have it."""
    return (as_value(batch + 1).astype(uint32) * constant(_GOLDEN, uint32) // (2**32 // _PERIOD)).astype(int32)


@dataclass(frozen=True)
class Carries:
    """A row of each array is one work-group's. A key is the offset of a pixel's `channels` sums."""

    keys: Pointer
    totals: Pointer
    capacity: Value
    channels: Value

    @staticmethod
    def of(plan: Builder, groups: int, samples: int, corners: int, channels: int, dtype: DType) -> Carries:
        """Scratch tables for `groups` work-groups, whose samples touch `corners` pixels each.

        A work-group's batches have consecutive numbers and one size, and room for `samples` in all.
        """
        capacity = (samples * _UNEVENNESS // _PERIOD + 1) * corners
        keys = plan.empty(dense((groups, capacity), int64))
        totals = plan.empty(dense((groups, capacity, channels), dtype))
        return Carries(pointer(keys), pointer(totals), size(capacity), size(channels))

    @device
    def cleared(self, group: Index) -> Carries:
        """Those of one work-group, with nothing carried yet."""
        keys = self.keys + group * self.capacity
        for slot in range(self.capacity):
            keys[slot] = _EMPTY
        return replace(self, keys=keys, totals=self.totals + group * self.capacity * self.channels)

    @device
    def carry(self, sums: Pointer, offset: Value, step: Index, count: Index) -> None:
        """`count` sums, which are `step` apart from `offset` on."""
        slot = ((offset.astype(uint64) * _GOLDEN >> 16) % self.capacity.astype(uint64)).astype(self.capacity.dtype)
        while (self.keys[slot] != offset) & (self.keys[slot] != _EMPTY):
            slot = where(slot + 1 < self.capacity, slot + 1, 0)
        totals, is_new = self.totals + slot * self.channels, self.keys[slot] == _EMPTY
        self.keys[slot] = offset
        for channel in range(count):
            before, more = where(is_new, 0, totals[channel]), sums[offset + channel * step]
            after = before + more
            totals[channel] = after
            sums[offset + channel * step] = where(abs(after) < math.inf, more - (after - before), 0)

    @device
    def finish(self, sums: Pointer, step: Index, count: Index) -> None:
        """Add back all that was carried."""
        for slot in range(self.capacity):
            if self.keys[slot] != _EMPTY:
                for channel in range(count):
                    sums[self.keys[slot] + channel * step] += self.totals[slot * self.channels + channel]
