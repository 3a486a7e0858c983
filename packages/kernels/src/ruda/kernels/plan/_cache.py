"""The one cache of plans."""

import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any

from ruda.kernels._runtime.pool import Storage
from ruda.kernels.plan._data import Plan

MOST_PLANS = 2**13
MOST_CONSTANT_BYTES = 2**28


class PlanCache:
    """Whatever a caller keeps beside a plan, by a key. It is bounded in number, and in the memory of the constants.

    The oldest entry goes first, however often it is used: planning it again is cheap, and `get` is a bare look-up.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        self.get = self._entries.get
        self._constants: dict[Hashable, set[Storage]] = {}
        self._users: Counter[Storage] = Counter()
        self._lock = threading.RLock()

    def add(self, key: Hashable, entry: Any, plan: Plan) -> None:
        """Keep `entry`, which holds `plan`."""
        with self._lock:
            self._drop(key)
            constants = self._constants[key] = {
                array.data._storage for array in plan.arrays() if array.data is not None
            }
            self._entries[key] = entry
            self._users.update(constants)
            while len(self) > MOST_PLANS or (
                constants and len(self) > 1 and self.constant_bytes() > MOST_CONSTANT_BYTES
            ):
                is_full = len(self) > MOST_PLANS
                oldest = next(each for each, held in self._constants.items() if is_full or held)
                if oldest is key:
                    break
                self._drop(oldest)

    def _drop(self, key: Hashable) -> None:
        self._entries.pop(key, None)
        if held := self._constants.pop(key, None):
            self._users -= Counter(held)

    def constant_bytes(self) -> int:
        """The memory that the plans' tables take."""
        return sum(storage.nbytes for storage in self._users)

    def clear(self) -> None:
        """Forget every plan. Compiled kernels stay."""
        with self._lock:
            for each in (self._entries, self._constants, self._users):
                each.clear()

    def __len__(self) -> int:
        return len(self._entries)


plans = PlanCache()
